//! A result as one page of charts, which loads nothing and runs no script.

use crate::compare::Change;
use crate::report::{Figure, Report, Row};
use crate::runtimes;
use crate::table::{self, COLUMNS, TARGET_COLUMNS};

const HEAD: &str = concat!(
    "<!doctype html>\n<html lang=en><meta charset=utf-8>",
    "<meta name=viewport content='width=device-width'>",
    "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">",
    "<title>The price of isolation</title><style>\n",
    include_str!("page.css"),
    "</style><h1>The price of isolation</h1>\n"
);

/// The whole of a result, and its changes if it was compared.
pub fn page(report: &Report, changes: Option<&[Change]>) -> String {
    let [timing, machine, guests] = report.heading().map(|line| escape(&line));
    let mut page =
        format!("{HEAD}<header><strong>{timing}</strong><p>{machine}<p>{guests}</header>\n");
    if !report.targets.is_empty() {
        page += &format!("<h2>Targets</h2><table><tr>{}", cells("th", &TARGET_COLUMNS));
        for target in &report.targets {
            let class = target.met.map_or("note", |met| if met { "met" } else { "bad" });
            let row = cells("td", &table::target_cells(report, target));
            page += &format!("<tr class={class}>{row}\n");
        }
        page += "</table>\n";
    }
    if let Some(changes) = changes {
        page += if changes.is_empty() { "<h2>No changes</h2>" } else { "<h2>Changes</h2>" };
        for change in changes {
            let class = if change.regression { "bad" } else { "note" };
            page += &format!("<p class={class}>{}</p>\n", escape(&change.to_string()));
        }
    }
    page += "<h2>Runtimes</h2><table>";
    for runtime in &report.runtimes {
        page += &format!("<tr>{}\n", cells("td", &table::runtime_cells(runtime)));
    }
    page += "</table><p class=note>A bar is a median, its line the 95% interval, and each dot a sample.</p>\n";
    page.extend(report.figures.iter().map(|figure| chart(report, figure)));
    page
}

fn chart(report: &Report, figure: &Figure) -> String {
    let mut chart = format!("<h2>{}</h2>\n", escape(&table::caption(figure)));
    if figure.tried().next().is_some() {
        let largest = figure.tried().flat_map(Row::values).fold(f64::MIN_POSITIVE, f64::max);
        let (name, rest) = COLUMNS.split_at(1);
        chart += &format!("<table class=chart><tr>{}<th>{}", cells("th", name), cells("th", rest));
        for row in figure.tried() {
            let all = table::cells(row);
            let bar = bar(row, largest);
            let class = if runtimes::is_ours(&row.runtime) { "ours" } else { "peer" };
            let name = cells("td", &all[..1]);
            let rest = cells("td", &all[1..]);
            chart += &format!("<tr class={class}>{name}<td>{bar}{rest}\n");
        }
        chart += "</table>";
    }
    let notes = table::notes(report, figure);
    chart.extend(notes.iter().map(|note| format!("<p class=note>{}</p>\n", escape(note))));
    chart
}

/// On a scale from 0.
fn bar(row: &Row, largest: f64) -> String {
    let Some(median) = row.median else { return String::new() };
    let x = |value: f64| format!("{:.2}%", (value / largest).clamp(0.0, 1.0) * 98.0);
    let mut shapes = format!("<rect width='{}' height='100%'/>", x(median.value));
    if let Some([low, high]) = median.interval {
        shapes += &format!("<line x1='{}' x2='{}' y1='30%' y2='30%'/>", x(low), x(high));
    }
    shapes.extend(
        row.values().iter().map(|value| format!("<circle cx='{}' cy='70%' r='2'/>", x(*value))),
    );
    format!("<svg aria-hidden=true>{shapes}</svg>")
}

fn cells(tag: &str, texts: &[impl AsRef<str>]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}", escape(text.as_ref()))).collect()
}

/// Markup becomes text, and what would hide or reorder text is spelled out.
fn escape(text: &str) -> String {
    let safe = |c: char| match c {
        '<' | '>' | '&' | '"' | '\'' => format!("&#{};", u32::from(c)),
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_default().collect(),
        _ if c.is_control() => c.escape_default().collect(),
        _ => c.into(),
    };
    text.chars().map(safe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::compare::compare;
    use crate::report::tests::{fixture, set};

    const MARKUP: &str = "<script>'\"&\u{1b}\u{202e}";

    /// Adds markup to all text that is free.
    fn add_markup(value: &mut Value) {
        match value {
            Value::String(text) => *text += MARKUP,
            Value::Array(items) => items.iter_mut().for_each(add_markup),
            Value::Object(fields) => {
                let free =
                    fields.iter_mut().filter(|(name, _)| *name != "timing" && *name != "better");
                free.for_each(|(_, field)| add_markup(field));
            }
            _ => {}
        }
    }

    #[test]
    fn no_text_of_a_result_becomes_markup() {
        let spoiled = |report| {
            let mut json = serde_json::to_value(&report).unwrap();
            add_markup(&mut json);
            Report::parse(json.to_string().as_bytes()).unwrap()
        };
        let mut slower = fixture();
        set(&mut slower, "start", "native", &[9.0; 3]);
        let old = spoiled(fixture());
        let new = spoiled(slower);
        let changes = compare(&old, &new).unwrap();
        assert_eq!(changes.len(), 1);
        let page = page(&new, Some(&changes));
        assert!(page.contains(r"native&#60;script&#62;&#39;&#34;&#38;\u{1b}\u{202e}"));
        assert!(!page.contains("<script") && !page.contains(['\u{1b}', '\u{202e}']));
    }

    #[test]
    fn bars_are_to_scale_and_stay_inside_their_chart() {
        let mut report = fixture();
        set(&mut report, "vsock.out", "firecracker", &[-5.0, 100.0, 200.0]);
        let bar = bar(report.figures[1].row("firecracker").unwrap(), 200.0);
        for part in ["<rect width='49.00%'", "cx='0.00%'", "cx='98.00%'"] {
            assert!(bar.contains(part), "{bar}");
        }
    }
}
