//! Compares which of the host's files two policies let a guest read and write.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use casemate_policy::fold::fold_case;
use casemate_policy::share::{Access, Glob, Guard, Part, Quota, Share, Token};

use super::automaton::{Class, Language, Regex, Search};
use super::budget::{Limit, size};
use super::{Prover, Widening, Witness};
use crate::located_shares;

/// One way to use a share, with the term of it that another must match.
struct Use {
    writes: bool,
    term: Option<String>,
    /// Whether the second share is as generous as the first.
    is_matched: fn(&Share, &Share) -> bool,
}

/// A pattern, with the share beneath which it holds. None is the whole of that share.
type PathRule<'a> = (&'a Share, Option<&'a Glob>);

type Amount = fn(&Quota) -> u64;

/// Each share has its own, so several have more than one.
const TOTALS: [(&str, Amount); 2] =
    [("bytes_written", |quota| quota.bytes_written), ("files", |quota| quota.files.into())];

impl Prover<'_> {
    pub(super) fn files(&mut self) {
        let old = located_shares(self.old, self.locate);
        let new = located_shares(self.new, self.locate);
        for share in &new {
            let mut is_shown = [false, false];
            for way in uses(share) {
                if !is_shown[usize::from(way.writes)] {
                    let found = self.file(share, &way, (&old, &new));
                    is_shown[usize::from(way.writes)] = self.note(&share.source, found);
                }
            }
        }
        for outer in &old {
            for (key, quota) in TOTALS {
                let found = excess(outer, (key, quota), (&old, &new));
                self.note(&outer.source, Ok(found));
            }
        }
    }

    fn file(
        &self,
        share: &Share,
        way: &Use,
        (old, new): (&[Share], &[Share]),
    ) -> Result<Option<Widening>, Limit> {
        if old.iter().chain(new).any(|own| own.host.to_str().is_none()) {
            return Err(Limit::Spelling);
        }
        let budget = &self.solver.budget;
        let length = |own: &Share| own.host.as_os_str().len();
        budget.spend(old.iter().chain(new).map(|own| 64 + length(share) + length(own)).sum())?;
        let is_near = |other: &&Share| {
            let [own, other] = [share, other].map(|it| fold_case(&it.host.to_string_lossy()));
            Path::new(&own).starts_with(&other) || Path::new(&other).starts_with(&own)
        };
        let grants = |own: &&Share| {
            (!way.writes || own.access == Access::ReadWrite) && (way.is_matched)(share, own)
        };
        let granting = Vec::from_iter(old.iter().filter(is_near).filter(grants));
        let mut kept = path_rules(new.iter().filter(is_near), way.writes);
        kept.retain(|(other, glob)| glob.is_some() || is_within(other, share));
        let theirs = path_rules(old.iter().filter(is_near), way.writes);
        budget.spend(kept.iter().chain(&theirs).map(states).sum())?;
        let same = HashSet::<_>::from_iter(kept.iter().map(meaning));
        let lifted = theirs.into_iter().filter(|own| !same.contains(&meaning(own)));
        let dot_segments =
            [Regex::any(|_| true), Regex::text("/."), Regex::text(".").optional(), rest()];
        let dot_segments = Regex::Concat(dot_segments.into()).language(false);
        let mut answer = Ok(None);
        for path_rule in [None].into_iter().chain(lifted.map(Some)) {
            // A pattern holds against every share, and a read-only share against those around it.
            let is_past = |own: &&&Share| {
                path_rule.is_none_or(|(inner, glob)| glob.is_none() && !is_within(inner, own))
            };
            let others = Vec::from_iter(granting.iter().filter(is_past));
            if others.iter().any(|own| share.host.starts_with(&own.host)) {
                continue;
            }
            let hosts = others.iter().map(|own| 8 + length(own)).sum::<usize>() + length(share);
            budget.afford(size(
                hosts + kept.iter().chain(&path_rule).map(states).sum::<usize>(),
                0,
            ))?;
            let others = Vec::from_iter(others.iter().map(|own| beneath(&own.host)));
            let own = beneath(&share.host);
            let obstacles = Vec::from_iter(kept.iter().map(language));
            let path_rule = path_rule.as_ref().map(language);
            let search = Search {
                within: [&own].into_iter().chain(&path_rule).collect(),
                invalid: obstacles.iter().chain(&others).chain([&dot_segments]).collect(),
                avoid: Vec::new(),
                kinds: &["/", "."],
            };
            let Some((path, _)) = search.run(budget)?.pop() else { continue };
            let path = if path.is_empty() { "/".into() } else { path };
            let guard = path_rules(old.iter().chain(new), true).iter().map(states).sum::<usize>();
            budget.spend((1 + granting.len()) * (1024 + guard) * (8 + path.len() / 16))?;
            let refusals = granting.iter().map(|own| refusal(own, old, &path, way.writes));
            match refusals.collect::<Option<Vec<_>>>() {
                Some(all) if refusal(share, new, &path, way.writes).is_none() => {
                    let before = all.into_iter().max().filter(|why| !why.is_empty());
                    let before = before.unwrap_or("no share gives that".into());
                    let witness =
                        Witness::File { path, writes: way.writes, term: way.term.clone() };
                    return Ok(Some(Widening::new(&share.source, witness, before)));
                }
                _ => answer = Err(Limit::Spelling),
            }
        }
        answer
    }
}

/// Whether shares that each keep to a quota that `outer` states pass it together.
fn excess(
    outer: &Share,
    (key, quota): (&str, Amount),
    (old, new): (&[Share], &[Share]),
) -> Option<Widening> {
    let is_inside =
        |own: &&Share| own.access == Access::ReadWrite && own.host.starts_with(&outer.host);
    let is_around =
        |own: &&Share| own.access == Access::ReadWrite && outer.host.starts_with(&own.host);
    let amount = |own: &Share| u128::from(quota(&own.limits));
    let had: u128 = old.iter().filter(|own| is_inside(own) || is_around(own)).map(amount).sum();
    let parts = Vec::from_iter(new.iter().filter(is_inside));
    let total: u128 = parts.iter().copied().map(amount).sum();
    let is_stated = is_inside(&outer) && quota(&outer.limits) != quota(&Quota::default());
    let last = parts.last().filter(|_| is_stated && total > had)?;
    // One that passes it alone has a witness of its own.
    parts.iter().all(|own| amount(own) <= had).then(|| {
        let path = outer.host.to_string_lossy().into();
        let term = format!("{key} = {total} in all");
        let witness = Witness::File { path, writes: true, term: Some(term) };
        Widening::new(&last.source, witness, format!("{} gives {had}", outer.source))
    })
}

fn uses(share: &Share) -> Vec<Use> {
    let way = |writes, term: Option<String>, is_matched| Use { writes, term, is_matched };
    let quota = share.limits;
    let mut all = vec![
        way(false, None, |_, _| true),
        way(false, Some(format!("open_handles = {}", quota.open_handles)), |own, other| {
            own.limits.open_handles <= other.limits.open_handles
        }),
        way(true, None, |_, _| true),
        way(true, Some(format!("bytes_written = {}", quota.bytes_written)), |own, other| {
            own.limits.bytes_written <= other.limits.bytes_written
        }),
        way(true, Some(format!("files = {}", quota.files)), |own, other| {
            own.limits.files <= other.limits.files
        }),
    ];
    if !share.protect_git {
        all.push(way(true, Some("protect_git = false".into()), |_, other| !other.protect_git));
    }
    let list = |key, globs: &[Glob]| {
        let texts = Vec::from_iter(globs.iter().map(Glob::text));
        (!globs.is_empty()).then(|| format!("{key} = {texts:?}"))
    };
    all.extend(list("reveal", &share.reveal).map(|term| {
        way(false, Some(term), |own, other| is_lifted((own, &own.reveal), (other, &other.reveal)))
    }));
    all.extend(list("writable", &share.writable).map(|term| {
        way(true, Some(term), |own, other| {
            is_lifted((own, &own.writable), (other, &other.writable))
        })
    }));
    all.push(match share.undo {
        true => way(true, Some(format!("limits.undo = {}", quota.undo)), |own, other| {
            !other.undo || own.limits.undo <= other.limits.undo
        }),
        false => way(true, Some("undo = false".into()), |_, other| !other.undo),
    });
    all.retain(|way| !way.writes || share.access == Access::ReadWrite);
    all
}

/// Whether the second share's patterns lift a default wherever the first one's do.
fn is_lifted((own, wanted): (&Share, &[Glob]), (other, given): (&Share, &[Glob])) -> bool {
    let holds_here =
        |glob: &&Glob| own.host == other.host || glob.parts().first() == Some(&Part::Names);
    let is_given =
        |glob: &Glob| given.iter().filter(holds_here).any(|own| own.parts() == glob.parts());
    given.iter().any(Glob::is_everything) || wanted.iter().all(is_given)
}

/// As `Guard::new` joins them.
fn path_rules<'a>(shares: impl Iterator<Item = &'a Share>, writes: bool) -> Vec<PathRule<'a>> {
    let own = |share: &'a Share| {
        let globs =
            share.hide.iter().chain(share.read_only.iter().filter(move |_| writes)).map(Some);
        let whole = (writes && share.access == Access::ReadOnly).then_some(None);
        globs.chain(whole).map(move |glob| (share, glob))
    };
    shares.flat_map(own).collect()
}

fn meaning<'a>((share, glob): &PathRule<'a>) -> (&'a Path, Option<&'a [Part]>) {
    (&share.host, glob.map(Glob::parts))
}

/// About how many its language has.
fn states((share, glob): &PathRule) -> usize {
    8 + share.host.as_os_str().len() + glob.map_or(0, |own| own.text().len())
}

fn is_within(inner: &Share, outer: &Share) -> bool {
    inner.host.starts_with(&outer.host) && inner.host != outer.host
}

/// Why a share's own guard refuses a path. It is empty for one that lies outside the share.
fn refusal(share: &Share, all: &[Share], path: &str, writes: bool) -> Option<String> {
    let Ok(rest) = Path::new(path).strip_prefix(&share.host) else { return Some(String::new()) };
    let guard = Guard::new(share, all, &[]);
    let place = guard.descend(guard.root(), rest.as_os_str().as_bytes());
    let refusal = if writes { guard.protected(&place) } else { guard.hidden(&place) }?;
    Some(format!("it {} ({})", refusal.reason, refusal.rule))
}

fn beneath(host: &Path) -> Language {
    Regex::text(host.to_string_lossy().trim_end_matches('/')).then(names()).language(false)
}

fn language((share, glob): &PathRule) -> Language {
    let token = |token: &Token| match token {
        Token::Many => Regex::any(|c| c != '/'),
        Token::One => Regex::Class(Class::Whole),
        Token::Exactly(c) => Regex::Class(Class::Is(*c)),
    };
    let part = |part: &Part| match part {
        Part::Names => names(),
        Part::Name(tokens) => {
            Regex::text("/").then(Regex::Concat(tokens.iter().map(token).collect()))
        }
    };
    let parts = Regex::Concat(glob.iter().flat_map(|glob| glob.parts()).map(part).collect());
    let host = Regex::text(&fold_case(share.host.to_string_lossy().trim_end_matches('/')));
    host.then(parts).then(rest()).language(true)
}

fn names() -> Regex {
    Regex::text("/").then(Regex::one(|c| c != '/')).then(Regex::any(|c| c != '/')).star()
}

fn rest() -> Regex {
    Regex::text("/").then(Regex::any(|_| true)).optional()
}
