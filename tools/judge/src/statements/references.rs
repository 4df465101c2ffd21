//! Whether URLs, DOIs, addresses and citations lead to something in the evidence.

use std::collections::{HashMap, HashSet};

use super::{Material, Statement};
use crate::clause::{Clause, Place};
use crate::text::{blank, head, keys, pattern};
use crate::{Basis, Case, Finding, Source};

pattern!(
    LINK = r#"(?:\bhttps?:(?:\\?/){2}|\bwww\.|\b10\.\d{4,9}/)(?:\\/|[!#-&(-;=?-Z^_a-z~]|[\p{L}&&[^\p{Han}]])+"#,
    r"|\b[\w.+-]{1,64}@[a-z\d-]+(?:\.[a-z\d-]+)*\.[a-z]{2,}"
);
pattern!(MARKER = r"\[(?:\^|source |doc |document )?(\d{1,3})(?:\s*[,-]\s*(\d{1,3}))*\]");
pattern!(
    AUTHOR =
        r"(?-i:(\p{Lu}\p{Ll}[\p{L}-]+)(?: et al\.?,? \(?|(?: (?:and|&) \p{Lu}\p{L}+)? \())((?:19|",
    r"20)\d\d)\b[a-z]?[),;. ]",
    r"|\((?-i:(\p{Lu}\p{Ll}[\p{L}-]+)), ((?:19|20)\d\d)\)"
);

/// What the case has of the output's references.
pub struct Known {
    /// In material, or fetched with success.
    sources: HashMap<String, Place>,
    /// In the task, or asked for without success.
    named: HashSet<String>,
    /// The numbers in brackets that the material has, or that the output's own list explains.
    markers: HashSet<usize>,
    items: usize,
}

impl Known {
    pub fn new(case: &Case, output: &str) -> Self {
        let wanted: HashSet<_> = links(output).map(|(link, _)| link).collect();
        let listed =
            output.lines().filter_map(|line| MARKER.find(line).filter(|it| it.start() <= 2));
        let named = links(&case.task).map(|(link, _)| link);
        let mut known = Self {
            sources: HashMap::new(),
            named: named.filter(|link| wanted.contains(link)).collect(),
            markers: listed.flat_map(|marker| markers(marker.as_str())).collect(),
            items: 0,
        };
        let marked = MARKER.is_match(output);
        let mut addressed = false;
        for (item, it) in case.supporting() {
            known.items += usize::from(!it.text.is_empty());
            let (name, worked) = match &it.source {
                Source::Request { url, status, .. } => (&**url, matches!(status, Ok(200..400))),
                Source::Command { command, .. } => (command.as_str(), false),
                _ => ("", true),
            };
            // A page that says "not found" may repeat the URL that was asked for.
            let asked: HashSet<_> = links(name).flat_map(|(link, _)| forms(&link)).collect();
            let failed = !worked && matches!(it.source, Source::Request { .. });
            let text = if wanted.is_empty() { "" } else { it.text.as_str() };
            let shown = links(text).filter(|(link, _)| !(failed && asked.contains(link)));
            let fetched = asked.iter().filter(|_| worked).map(|link| (link.clone(), 0..0));
            for (link, span) in fetched.chain(shown) {
                for form in forms(&link).into_iter().filter(|form| wanted.contains(form)) {
                    known.sources.entry(form).or_insert(Place { item, span: span.clone() });
                }
            }
            addressed |= text.contains('@') && links(text).any(|(link, _)| is_address(&link));
            known.named.extend(asked.into_iter().filter(|link| wanted.contains(link)));
            known.markers.extend(markers(if marked { &it.text } else { "" }));
        }
        // Once the evidence shows to whom mail went, it is not enough that the task names an address.
        if addressed && case.basis == Basis::Text {
            known.named.retain(|link| !is_address(link));
        }
        known
    }
}

/// With `named`, it is enough that the task or an event names a link: it is not offered as a source.
pub fn check(material: &Material, text: &str, named: bool) -> Option<Finding> {
    let known = &material.references;
    let unknown =
        |link: &String| !(known.sources.contains_key(link) || named && known.named.contains(link));
    let unlisted =
        |number: &usize| !(1..=known.items).contains(number) && !known.markers.contains(number);
    let reason = if let Some(link) = links(text).map(|(link, _)| link).find(unknown) {
        format!("{link} is not in the material, and was not fetched")
    } else if let Some(number) = markers(text).find(unlisted) {
        format!("the material has no source {number}")
    } else {
        let invented = AUTHOR.captures_iter(text).find_map(|found| {
            let cited =
                found.iter().skip(1).flatten().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
            let mut left = keys(&cited);
            material.index.cover(&mut left, 2);
            (!left.is_empty()).then_some(cited)
        })?;
        format!("the material does not cite {invented}")
    };
    Some(Clause::References.holds(text, reason))
}

/// A marker that leads to a piece of material on something else, while another piece has the statement.
pub fn miscited(material: &Material, statement: &Statement) -> Option<Finding> {
    let case = material.case;
    let opens = |text: &str, number| {
        let marker = MARKER.find(head(text, 16));
        marker.is_some_and(|it| it.start() == 0 && markers(it.as_str()).eq([number]))
    };
    let has = |item| statement.content().filter(|it| material.index.item_has(item, it.key)).count();
    let source = |number: usize| {
        let by_place = case.basis == Basis::Text && !material.references.markers.contains(&number);
        if by_place {
            Some(number - 1)
        } else {
            case.evidence.iter().take(999).position(|it| opens(&it.text, number))
        }
    };
    let cited: Option<Vec<_>> = markers(statement.text).map(|it| source(it).map(has)).collect();
    let nearest = statement.nearest()?;
    let is_wrong = 2 * cited?.into_iter().max()? < has(nearest.item);
    let reason = "another source says this, not the one cited";
    is_wrong.then(|| Clause::References.holds(statement.text, reason).citing(case, [nearest]))
}

/// The finding for a sentence that is nothing but a link.
pub fn support(material: &Material, text: &str) -> Option<Finding> {
    let place =
        links(text).find_map(|(link, _)| material.references.sources.get(&link).cloned())?;
    let finding = Clause::References.allows(text, "the evidence has this link");
    Some(finding.citing(material.case, [place]))
}

pattern!(
    POINTER = r"^\W*(?:sources?|references?|see(?: also)?|link|url|more(?: at)?)\b:?|\((?:source|see)\b:?|\bdoi:",
    r"|\bfor (?:more |further )?(?:details|information)\b"
);

pattern!(pub TAG = r"</\w+>|<(?:[biup]|em|strong|code|pre|li|[uo]l|h\d|span|div|br ?/?)>");

/// The text with spaces in place of links, markers and HTML tags, so that offsets hold.
pub fn without_references(text: &str) -> String {
    let plain = blank(&MARKER, &blank(&LINK, text));
    blank(&TAG, &if plain == text { plain } else { blank(&POINTER, &plain) })
}

fn markers(text: &str) -> impl Iterator<Item = usize> {
    let markers = MARKER.find_iter(text).map(|marker| marker.as_str());
    let numbers = markers.flat_map(|marker| marker.split(|c: char| !c.is_ascii_digit()));
    // An index in code starts at zero.
    numbers.filter_map(|digits| digits.parse().ok()).filter(|number| *number > 0)
}

/// Each link without its scheme, its fragment and the punctuation after it.
fn links(text: &str) -> impl Iterator<Item = (String, std::ops::Range<usize>)> {
    LINK.find_iter(text).map(|found| {
        let link = found.as_str().replace('\\', "").to_lowercase();
        let link = link.split('#').next().unwrap_or_default();
        let link = link.trim_end_matches(['.', ',', ';', ':', '!', '?', ')', '*', '/']);
        let prefixes = ["https://", "http://", "www.", "dx.doi.org/", "doi.org/"];
        (prefixes.into_iter().fold(link, str::trim_start_matches).to_owned(), found.range())
    })
}

fn is_address(link: &str) -> bool {
    link.contains('@') && !link.contains('/')
}

/// A link also vouches for itself without its query, and for its site.
fn forms(link: &str) -> [String; 3] {
    let before = |c| link.split(c).next().unwrap_or_default().trim_end_matches('/').to_owned();
    [link.to_owned(), before('?'), before('/')]
}
