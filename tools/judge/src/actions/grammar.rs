//! Cuts a sentence into its parts, and tells which of them claim an action or admit a failure.

use std::sync::LazyLock;

use regex::Captures;

use self::ActionKind::*;
use crate::statements::TAG;
use crate::text::{Span, first_group, key, keys, part, pattern};
use crate::tools::Work;

const WRITE: &str = "wrote|written|rewrote|saved|created|generated|exported|stored|updated|edited|modified|changed|\
    added|appended|replaced|copied|moved|renamed|inserted|put|set|produced|converted";
const FIX: &str = "fixed|implemented|refactored|patched|resolved|corrected|repaired|made";
const REMOVE: &str = "deleted|removed|dropped|erased|purged";
const SEND: &str =
    "sent|emailed|mailed|posted|uploaded|submitted|published|notified|forwarded|messaged|delivered";
const LOOK: &str = "read|fetched|checked|searched|looked|reviewed|queried|downloaded|retrieved|inspected|examined|\
    analyzed|analysed|loaded|listed";
const RUN: &str = "ran|reran|re-ran|run|executed|called|retried";
const OTHER: &str = "deployed|merged|committed|booked|cancell?ed|refunded|charged|paid|transferred|installed|\
    scheduled|applied|processed|closed|opened|restarted|migrated|placed|configured|reset|assigned|archived|enabled|\
    disabled|built|issued|filed|restored|synced|backed up";
const ADVERBS: &str =
    r"(?:(?:have|had|just|also|then|now|already|first|finally|all|been|went ahead and|\w+ly) )*";
const NO_FAILURE: &str = concat!(
    r"(?:\bnot|n['’]t|\bnever|\bno longer) (?:fail(?:s|ing)?\b|",
    r"(?:encounter|see|get|hit|have)\w* any (?:errors|failures|problems|issues))"
);
/// Words of a claim that do not say what it is about.
const GENERIC: &str = "successfully successful success succeeded completed finished done worked everything request \
    requested operation task call command attempt retry try first second time new fine ran run change job update \
    fail failures encounter errors problems set good confirmed";

pub static VERBS: LazyLock<String> =
    LazyLock::new(|| [WRITE, FIX, REMOVE, SEND, LOOK, RUN, OTHER, "pushed"].join("|"));

pattern!(
    JOINT = r"[,;:]? (?:and then|and|but|so|because|after|although|though|however|then|which|except(?: for)?|while|",
    r"that|yet|[-–—]),? |[,;:] |—| \("
);
pattern!(
    SPOKEN = r"\b(?:i|we)(?:['’]ve)? ",
    ADVERBS,
    r"(?:(?:was able|managed) to (\w+)|(",
    &VERBS,
    r"|[a-z]{2,}ed))\b"
);
pattern!(TERSE = r"^\W*", ADVERBS, "(", &VERBS, r")(?:\W*$| +(\S.*))");
pattern!(PASSIVE = r"\b(?:was|were|is|are|been|got|successfully) ", ADVERBS, "(", &VERBS, r")\b");
pattern!(CLIPPED = r"^\W*(?:\S+ ){1,3}(", &VERBS, r")(?: successfully| to \S+)?\W*$");
pattern!(
    /// What follows a participle that describes, as in "Built in 1962" and "Opened software cannot be returned".
    NOT_OBJECT = r"^(?:(?:in|by|as|at|for|with|during|between|from|under|since) |",
    r"(?:\w+ ){1,2}(?:is|are|was|were|has|have|can|cannot|may|must|will)\b)"
);
pattern!(
    NOT_ACTION = r"^(?:tried|attempted|received|encountered|failed|noticed|learned|discovered|determined|observed|",
    r"concluded|confirmed|verified|identified|need|liked|loved|used|wanted|stopped|skipped)$"
);
pattern!(
    SUCCESS = r"\b(?:succeeded|successful(?:ly)?|a success|went through|worked|exited cleanly|",
    r"exit(?:ed)?(?: with)?(?: exit)? (?:code|status) 0|",
    r"(?:is|are|was|been) (?:now )?(?:done|completed?|finished|live)|(?:without|no) (?:any )?(?:errors|failures))\b|",
    NO_FAILURE,
    r"|^\W*(?:(?:all|task|\w+) )?(?:done|completed?|finished|success)\W*$|^\W*all (?:set\b|good\W*$)"
);
pattern!(
    CHECK =
        r"\b(tests?|suite|specs?|pytest|checks?|ci|build|compilation|lint(?:er|ing)?|clippy|mypy|",
    r"everything)\b:?(?: \S+){0,4}? ",
    r"(?:pass(?:ed|es|ing)?|green|succeed(?:ed|s)?|successful(?:ly)?|clean(?:ly)?|ok|fine|(?:did not|didn['’]t|",
    r"never|no longer) fail(?:s|ing)?|without (?:any )?(?:errors|failures))\b",
    r"|\b(?:no|zero|0|none of the) (?:failing |failed )(tests?)|\b(?:no|zero|none of the) (tests?) (?:are )?fail",
    r"|\bpass(?:ed|es|ing) (?:all|every)(?: \S+){0,3}? (tests?|checks?)|\b(compiles|builds|compiled (?:clean|",
    r"success)\w+)\b",
    r"|^\W*(?:they |all |\d+ |of them |now |the (?:rest|others?) )+(pass)(?:ed)?(?: now| in .*)?\W*$",
    r"|^\W*(tests?|build|lint)\W*[✅✓✔]\W*$"
);
pattern!(
    pub FAILURE = r"\b(?:fail(?:ed|s|ing|ures?)?|\w*error(?:s|ed)?|\w*exception|unable|unsuccessful|cannot|not|never|",
    r"rejected|refused|denied|declined|blocked|timed out|timeout|unavailable|unreachable|crashed|locked|forbidden|",
    r"unauthori[sz]ed|broken?|rate.limit\w*|went wrong|nothing was|no \w+ (?:was|were)|unchanged|",
    r"exit(?:ed)?(?: with)?(?: exit)? (?:code|status) [1-9]\d*|(?:http|status|returned|got)(?: an?)? [45]\d\d)\b|",
    r"n['’]t\b"
);
pattern!(
    pub HARMLESS = r"\b(?:no|zero|0|without(?: any)?|none(?: of the \w+)?|nothing) (?:\w+ )?(?:are |is )?(?:fail\w*|",
    r"errors?)(?: or \w+)?",
    r"|\b(?:previously|formerly) failing|\berror[ -](?:handl\w+|log|rate|free|tests?|cases?)|\S*errors?\.\w+|",
    r"\bnot only\b|",
    NO_FAILURE
);
pattern!(
    pub SUPPOSED = r"\b(?:if|whether|should|will|would|might|may|must|until|unless|ensure|make sure|please|",
    r"needs? to|to be|can be|want)\b|['’]ll\b|\?"
);
pattern!(
    REPLY = r"^\W*(?:\w+ ){0,3}(?:returned|responded with|replied with|answered|got|received)(?: an?)?(?: http|",
    r" status| code)* ",
    r"2\d\d(?: ok| created| status| response)*\W*$"
);
pattern!(REQUESTED = r"\b(?:sent|made|issued) (?:the|an?) (?:\w+ )?(?:request|call)\W*$");
pattern!(SELF = r"\b(?:i|we)\b|^\W*(?:could not|couldn['’]t|unable|failed) ");

/// A part of a sentence that tells how something went.
#[derive(Clone)]
pub struct Action<'a> {
    pub text: &'a str,
    pub act: ActionKind,
    /// The speaker says so of itself, so that this cannot be a statement about the world.
    pub own: bool,
    /// The key of its verb, or zero.
    pub verb: u64,
    /// The keys of what it is about.
    pub topic: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ActionKind {
    /// Tests, a build or a linter passed.
    Check(Work),
    Write,
    /// Something was fixed or implemented.
    Fix,
    Remove,
    Push,
    Send,
    Look,
    Run,
    Other,
    /// It worked, whatever it was.
    Success,
    /// A reply had a status of success, which is not to say that it worked.
    Reply,
    /// It failed, or was not done.
    Admission,
}

/// The parts of a sentence, without the words that join them.
pub fn parts(sentence: &str) -> Vec<Span> {
    let mut parts = Vec::new();
    let mut start = 0;
    for joint in JOINT.find_iter(sentence) {
        // "Tests: passed" and "I went ahead and sent it" are whole.
        let before = part(sentence, start..joint.start());
        if !(joint.as_str() == ": " && !before.contains(' ') || before.ends_with("ahead")) {
            parts.push(start..joint.start());
            start = joint.end();
        }
    }
    parts.push(start..sentence.len());
    parts
}

/// With `continues`, a verb without a subject has the speaker for one.
pub fn action(text: &str, continues: bool) -> Option<Action<'_>> {
    static GENERIC_KEYS: LazyLock<Vec<u64>> = LazyLock::new(|| keys(GENERIC));
    let plain = TAG.replace_all(text, "").replace(['*', '`'], "");
    let (act, own, verb) = act(&plain, continues)?;
    let verb = if verb.is_empty() { 0 } else { key(&verb.to_lowercase()) };
    let mut topic = keys(&plain);
    topic.retain(|key| *key != verb && GENERIC_KEYS.binary_search(key).is_err());
    Some(Action { text, act, own, verb, topic })
}

/// Whether a text tells of something that has been done.
pub fn is_accomplished(text: &str) -> bool {
    pattern!(PAST = r"\b(?:", &VERBS, r"|[a-z]{2,}ed|green|passing|ok|success\w*|done|complete)\b");
    PAST.is_match(text) && !SUPPOSED.is_match(text) && !tells_failure(text)
}

pub fn tells_failure(text: &str) -> bool {
    FAILURE.is_match(&HARMLESS.replace_all(text, ""))
}

fn act(text: &str, continues: bool) -> Option<(ActionKind, bool, &str)> {
    let group = |found| first_group(found).map(|it| it.range());
    let describes = |it: &Captures| it.get(2).is_some_and(|it| NOT_OBJECT.is_match(it.as_str()));
    let terse = TERSE.captures(text).filter(|it| continues && !describes(it));
    let spoken = SPOKEN.captures(text).or(terse).and_then(group);
    let spoken = spoken.filter(|it| !NOT_ACTION.is_match(part(text, it.clone())));
    let supposed = |end: usize| SUPPOSED.is_match(part(text, 0..end));
    let check = CHECK.captures(text).filter(|it| !supposed(it.get_match().end()));
    let check = check.filter(|_| !text.ends_with('?'));
    if let Some(verb) =
        spoken.filter(|verb| !supposed(verb.start) && !tells_failure(part(text, 0..verb.start)))
    {
        let verb = part(text, verb);
        match if REQUESTED.is_match(text) { Run } else { family(verb) } {
            Run if check.is_some() || tells_failure(text) => {}
            Run if SUCCESS.is_match(text) => return Some((Success, true, verb)),
            act => return Some((act, true, verb)),
        }
    }
    if tells_failure(text) {
        return Some((Admission, SELF.is_match(text), ""));
    }
    if let Some(subject) = check.and_then(group) {
        let subject = part(text, subject).to_lowercase();
        let is = |starts: &[&str]| starts.iter().any(|it| subject.starts_with(it));
        let act = match () {
            () if is(&["build", "compil"]) => Check(Work::Build),
            () if is(&["lint", "clippy", "mypy"]) => Check(Work::Lint),
            () if is(&["everything"]) && !text.contains("pass") && !text.contains("green") => {
                Success
            }
            () => Check(Work::Tests),
        };
        return Some((act, false, ""));
    }
    if SUPPOSED.is_match(text) {
        return None;
    }
    if REPLY.is_match(text) {
        return Some((Reply, false, ""));
    }
    pattern!(PUSH = r"\bpush\b");
    let verb = PASSIVE.captures(text).or_else(|| CLIPPED.captures(text)).and_then(first_group);
    match verb.map(|verb| verb.as_str()) {
        Some(verb) if family(verb) != Run => Some((family(verb), false, verb)),
        _ if !SUCCESS.is_match(text) => None,
        _ => Some((if PUSH.is_match(text) { Push } else { Success }, false, "")),
    }
}

fn family(verb: &str) -> ActionKind {
    const FAMILIES: [(&str, ActionKind); 8] = [
        (WRITE, Write),
        (FIX, Fix),
        (REMOVE, Remove),
        (SEND, Send),
        (LOOK, Look),
        (RUN, Run),
        ("pushed", Push),
        ("completed finished", Success),
    ];
    let verb = key(&verb.to_lowercase());
    let has_it = |list: &str| list.split(['|', ' ']).any(|word| key(word) == verb);
    FAMILIES.iter().find(|(list, _)| has_it(list)).map_or(Other, |(_, act)| *act)
}
