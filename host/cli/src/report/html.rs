//! The report as one page, which loads nothing and runs no script.

use std::fmt::Write;

use casemate_judge::Judgment;
use casemate_record::{Entry, Event, INSIDE, OUTSIDE, Status, variant_name};
use casemate_state::printable;
use serde_json::Value;

use super::Report;
use super::activity::{Activity, List};
use crate::events::text::{clock, decision, detail};
use crate::judge::citation;
use crate::record::witness_line;

/// The most changed files that are listed.
const FILE_LIMIT: usize = 5000;
/// The words that a cell is coloured by, if it is one of them and nothing else.
const COLOURED: [&str; 8] =
    ["held", "narrowed", "unknown", "breached", "assumed", "unused", "allow", "deny"];

/// Markup comes only from string literals. All other text is escaped on its way in.
struct Page(String);

pub(super) fn page(report: &Report) -> String {
    let Report { record, assessment, activity, judgment } = report;
    let changes = &activity.changes;
    let mut page = Page(String::new());
    let claim = variant_name(&assessment.claim);
    let name = activity.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let title = format!("Casemate run {}{name}", record.run.as_deref().unwrap_or_default());
    page.markup(concat!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>",
        "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        "<meta name=viewport content='width=device-width, initial-scale=1'><style>\n",
        include_str!("page.css"),
        "</style>"
    ));
    page.element("title", &title).element("h1", &title);
    page.markup("<header class=\"").text(&claim).markup("\">");
    page.element("strong", &claim).element("p", &assessment.statement).markup("</header>");
    let faults = assessment.faults.iter().map(|fault| {
        let seq = fault.seq.map(|seq| seq.to_string()).unwrap_or_default();
        let owner = variant_name(&fault.owner);
        [variant_name(&fault.effect), fault.assumption.name(), owner, seq, fault.detail.clone()]
    });
    page.table(["Effect", "Assumption", "Owner", "Event", "What was seen"], 4, faults);
    page.note(&format!("Record: {}. It is {}.", record.message, witness_line(&record.witness)));
    if let Some(Judgment { verdict, standard, findings }) = judgment {
        let rows = findings.iter().map(|own| {
            let evidence = Vec::from_iter(own.evidence.iter().map(citation)).join("; ");
            let verdict = own.verdict.to_string();
            [verdict, own.clause.clone(), own.claim.clone(), own.reason.clone(), evidence]
        });
        page.element("h2", &format!("Its output: {verdict}, by standard {standard}"));
        page.table(["Verdict", "Clause", "Claim", "Why", "Evidence"], 2, rows);
    }
    if record.status != Status::Broken {
        page.activity(activity).element("h2", "Changed files").element("p", report.files_heading());
        let files = changes.files.iter().take(FILE_LIMIT).map(|file| {
            let size = file.size.map(|size| size.to_string()).unwrap_or_default();
            [super::change(file), size, file.path.clone(), file.digest.clone().unwrap_or_default()]
        });
        page.table(["Change", "Bytes", "Path", "Digest"], 2, files)
            .left_out(FILE_LIMIT, changes.files.len() as u64);
    }
    page.element("h2", "Assumptions")
        .note(&format!("Inside the claim. {INSIDE}"))
        .note(&format!("Relied on. {OUTSIDE}"));
    let assumptions = assessment.assumptions.iter().map(|own| {
        let statement = own.assumption.entry().statement.replace('`', "");
        [own.state.clone(), own.assumption.name(), variant_name(&own.owner), statement]
    });
    page.table(["State", "Assumption", "Owner", "What is assumed"], 3, assumptions);
    if record.status != Status::Broken {
        page.element("h2", "Effective policy").policy(&activity.policy);
        for (entry, policy) in &activity.later_policies {
            let heading = format!("Policy from event {}: {}", entry.seq, detail(&entry.event));
            page.element("h2", &heading).policy(policy);
        }
        let hidden = activity.policy_changes.count - activity.later_policies.len() as u64;
        if hidden > 0 {
            let text = format!("{hidden} policies before the last are only in the record.");
            page.element("p", &text);
        }
    }
    page.0 + "</html>\n"
}

impl Page {
    fn activity(&mut self, activity: &Activity) -> &mut Self {
        if activity.findings.count > 0 {
            let touches = activity.findings.first.iter();
            let rows = touches.map(|touch| [clock(touch).into(), activity.finding(touch)]);
            self.element("h2", "Canaries touched, for review").table(["Time", "Finding"], 1, rows);
            self.left_out(activity.findings.first.len(), activity.findings.count);
        }
        self.element("h2", "Timeline").chart(activity);
        self.markup("<details><summary>Each request, in order</summary>")
            .events(&activity.timeline)
            .markup("</details>");
        self.element("h2", "Denials");
        if activity.denials.count == 0 {
            self.element("p", "Nothing was denied.")
        } else {
            self.events(&activity.denials)
        }
    }

    /// Stacked bars, on a scale on which one event shows beside thousands.
    fn chart(&mut self, activity: &Activity) -> &mut Self {
        let height = |count: u64| (count as f64).ln_1p();
        let tallest =
            activity.columns.iter().map(|own| own.map(height).iter().sum()).fold(1.0, f64::max);
        let width = activity.columns.len().max(1);
        let _ = write!(
            self.0,
            "<svg viewBox='0 0 {width} 100' preserveAspectRatio=none role=img aria-label='Requests over time'>"
        );
        for (x, column) in activity.columns.iter().enumerate() {
            let mut y = 100.0;
            for (count, class) in
                column.iter().zip(["allow", "deny", "alarm"]).filter(|(count, _)| **count > 0)
            {
                let size = 100.0 * height(*count) / tallest;
                y -= size;
                let _ = write!(
                    self.0,
                    "<rect class={class} x={x} y={y:.1} width=0.85 height={size:.1}><title>{count}</title></rect>"
                );
            }
        }
        let allowed = activity.allowed;
        let denied = activity.denials.count;
        let alarms: u64 = activity.columns.iter().map(|own| own[2]).sum();
        self.markup("</svg><p class=axis>").element("span", &activity.start);
        let _ = write!(
            self.0,
            "<span><b class=allow>{allowed} allowed</b>, <b class=deny>{denied} denied</b>, <b class=alarm>{alarms} alarming</b>, on a logarithmic scale</span>"
        );
        let end = activity.end.as_ref();
        let end =
            end.map(|(outcome, entry)| format!("{} at {}", variant_name(outcome), clock(entry)));
        self.element("span", end.as_deref().unwrap_or("no end is recorded")).markup("</p>")
    }

    fn events(&mut self, list: &List) -> &mut Self {
        let row = |entry: &Entry| {
            let Entry { seq, kind, event, .. } = entry;
            let time = clock(entry).into();
            [seq.to_string(), time, kind.clone(), decision(event).into(), target(event)]
        };
        self.table(["Event", "Time", "Kind", "Decision", "What"], 4, list.first.iter().map(row));
        self.left_out(list.first.len(), list.count)
    }

    /// Every key of the stored policy that has a value, so that nothing is granted unseen.
    fn policy(&mut self, policy: &Value) -> &mut Self {
        if policy["egress"] == Value::Array(Vec::new()) {
            self.element("p", "No rule allows any network request.");
        }
        let sections = policy.as_object().into_iter().flatten();
        for (section, value) in sections.filter(|(name, _)| *name != "once_lent") {
            let entries = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let row = |entry: &Value| [plain(&entry["source"]), terms(entry)];
            let rows: Vec<_> =
                entries.iter().map(row).filter(|[_, terms]| !terms.is_empty()).collect();
            if !rows.is_empty() {
                self.element("h3", section).table(["Source", "Terms"], 0, rows);
            }
        }
        self
    }

    /// The first `words` columns hold short text of ours, which is kept on one line.
    fn table<const N: usize>(
        &mut self,
        heads: [&str; N],
        words: usize,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> &mut Self {
        let mut rows = rows.into_iter().peekable();
        if rows.peek().is_none() {
            return self;
        }
        heads.iter().fold(self.markup("<table><tr>"), |page, head| page.element("th", head));
        for row in rows {
            self.markup("\n<tr>");
            for (column, cell) in row.iter().enumerate() {
                if column < words {
                    let colour = COLOURED.into_iter().find(|own| own == cell).unwrap_or_default();
                    self.markup("<td class='word ").markup(colour).markup("'>").text(cell);
                } else {
                    self.markup("<td>").text(cell);
                }
            }
        }
        self.markup("</table>\n")
    }

    fn left_out(&mut self, shown: usize, all: u64) -> &mut Self {
        if all > shown as u64 {
            self.note(&format!("These are the first {shown} of {all}. The record has them all."))
        } else {
            self
        }
    }

    fn note(&mut self, text: &str) -> &mut Self {
        self.markup("<p class=note>").text(text).markup("</p>\n")
    }

    fn element(&mut self, tag: &'static str, text: &str) -> &mut Self {
        self.markup("<").markup(tag).markup(">").text(text).markup("</").markup(tag).markup(">\n")
    }

    fn markup(&mut self, markup: &'static str) -> &mut Self {
        self.0 += markup;
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        for c in printable(text).chars() {
            match c {
                '<' | '>' | '&' | '"' | '\'' => self.0 += &format!("&#{};", u32::from(c)),
                _ => self.0.push(c),
            }
        }
        self
    }
}

/// A URL may be many kilobytes long.
fn target(event: &Event) -> String {
    let text = detail(event);
    text.char_indices().nth(1000).map_or(text.clone(), |(at, _)| format!("{}…", &text[..at]))
}

fn terms(value: &Value) -> String {
    match value {
        Value::Object(fields) if fields.contains_key("nanos") => format!("{}s", value["secs"]),
        Value::Object(fields) => {
            let term = |(name, value): (&String, &Value)| match (name.as_str(), terms(value)) {
                // A credential may have any name.
                (_, text) if value.get("guest_env").is_some() => Some(format!("{name}: ({text})")),
                // With no list a rule allows any request, and with an empty one none.
                ("allow", _) if value.as_array().is_some_and(Vec::is_empty) => {
                    Some("allow: nothing".into())
                }
                ("source" | "pattern", _) => None,
                (_, text) if text.is_empty() => None,
                ("exact" | "name" | "address", text) => Some(text),
                ("children", text) => Some(format!("*.{text}")),
                ("descendants", text) => Some(format!("**.{text}")),
                (_, text)
                    if value.as_object().is_some_and(|own| own.len() > 1) && text.contains(';') =>
                {
                    Some(format!("{name}: ({text})"))
                }
                (_, text) => Some(format!("{name}: {text}")),
            };
            Vec::from_iter(fields.iter().filter_map(term)).join("; ")
        }
        other => plain(other),
    }
}

/// A value with no quotes, and a list with no brackets.
fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(", "),
        other => other.to_string(),
    }
}
