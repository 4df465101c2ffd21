//! What is known of English words. A word of another language is a term, and is compared as it is.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use rust_stemmers::{Algorithm, Stemmer};

use super::{Kind, numbers};

/// Words that say nothing by themselves: grammar, fillers, and ways to introduce a source.
const FUNCTION: &str = "a about above absolutely according across actually additionally after again against ah al \
    along already also although am among an and another any approximately are around as at based be because been \
    before being below besides between both but by called can could currently d definitely did do does doing done \
    during e each eg either else et etc even for from further furthermore g get had has have having he hence her \
    here hers herself him himself his how however i ie if in include included includes including indeed indicates \
    inside into is it its itself just like ll m may me meanwhile mentions might moreover my myself nearly now of \
    off oh ok okay on onto or other our ours out over per please re really roughly s said say says shall she should \
    shows since so some still such than that the their theirs them themselves then there therefore these they this \
    those though through throughout thus to too toward towards under until up upon us ve very via was we well were \
    what when where whereas whether which while who whom whose why will with within would yea yeah yep yes yet you \
    your yours";
const NEGATIONS: &str = "not no never none neither nor cannot without nobody nothing";
/// Forms that the stemmer does not join, each group after its plain form.
const IRREGULAR: &str = "write wrote written,send sent,run ran,build built,make made,win won,lose lost,buy bought,\
    begin began begun,take took taken,give gave given,grow grew grown,rise rose risen,fall fell fallen,sell sold,\
    hold held,lead led,pay paid,know knew known,become became,come came,go went gone,see saw seen,meet met,\
    keep kept,teach taught,speak spoke spoken,choose chose chosen,bring brought,tell told,eat ate eaten,add added,\
    find found,employ employee employees,\
    die died dies death,child children,man men,woman women,person people,percent pct,january jan,february feb,\
    april apr,august aug,september sep sept,october oct,november nov,december dec,dollar usd,euro eur,\
    temperature temp,quantity qty,message msg,repository repo,configuration config,database db,email mail,\
    meter meters metre metres,kilometer km kilometre kilometres,center centre,color colour,license licence";
const OPPOSITES: &str = "increase decrease,increase reduce,increase fall,rise fall,grow fall,grow shrink,rise drop,\
    rise decline,increase decline,increase drop,grow decline,rise decrease,gain lose,pass fail,\
    win lose,higher lower,highest lowest,more less,more fewer,most least,largest smallest,larger smaller,\
    first last,north south,east west,buy sell,open close,enable disable,accept reject,approve reject,allow deny,\
    true false,safe unsafe,legal illegal,valid invalid,active inactive,available unavailable,public private,\
    profit loss,positive negative,minimum maximum,oldest youngest,faster slower,better worse,guilty innocent";
/// How many words a thread remembers, so that it stems the common ones once.
const CACHE_LIMIT: usize = 1 << 16;
/// A longer run of letters is data, and has no stem.
const LONGEST_WORD: usize = 40;

/// The key and kind of a word in lower case. The forms of a word share a key.
pub fn look_up(word: &str) -> (u64, Kind) {
    thread_local!(static CACHE: RefCell<HashMap<String, (u64, Kind)>> = RefCell::default());
    if word.len() > LONGEST_WORD {
        return (hash(word), Kind::Term);
    }
    CACHE.with_borrow_mut(|cache| {
        if let Some(known) = cache.get(word) {
            return *known;
        }
        if cache.len() == CACHE_LIMIT {
            cache.clear();
        }
        *cache.entry(word.to_owned()).or_insert(classify(word))
    })
}

/// The key of a word in lower case.
pub fn key(word: &str) -> u64 {
    look_up(word).0
}

/// Whether two keys are of words with opposite meanings.
pub fn opposite(one: u64, other: u64) -> bool {
    static PAIRS: LazyLock<HashSet<(u64, u64)>> = LazyLock::new(|| {
        let pairs = OPPOSITES.split(',').filter_map(|pair| pair.split_once(' '));
        pairs.map(|(a, b)| (key(a), key(b))).collect()
    });
    PAIRS.contains(&(one, other)) || PAIRS.contains(&(other, one))
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn classify(word: &str) -> (u64, Kind) {
    static KINDS: LazyLock<HashMap<&str, Kind>> = LazyLock::new(|| {
        let function = FUNCTION.split(' ').map(|word| (word, Kind::Function));
        function.chain(NEGATIONS.split(' ').map(|word| (word, Kind::Negation))).collect()
    });
    static PLAIN: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
        let groups = IRREGULAR.split(',').filter_map(|group| group.split_once(' '));
        groups.flat_map(|(plain, forms)| forms.split(' ').map(move |form| (form, plain))).collect()
    });
    if let Some(kind) = KINDS.get(word) {
        (hash(word), *kind)
    } else if let Some(value) = numbers::cardinal(word) {
        (numbers::key(value), Kind::Number(value))
    } else if let Some(value) = numbers::ordinal(word) {
        (numbers::key(value), Kind::Term)
    } else if word.bytes().any(|byte| byte.is_ascii_digit()) {
        (hash(word), Kind::Code)
    } else {
        let plain = PLAIN.get(word).unwrap_or(&word);
        (hash(Stemmer::create(Algorithm::English).stem(plain)), Kind::Term)
    }
}
