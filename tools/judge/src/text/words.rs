//! Cuts a text into words, in any script.

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::lexicon::{hash, look_up};
use super::{Span, numbers, part};

/// A word or a number.
#[derive(Clone, Debug)]
pub struct Word {
    /// Equal for the forms of one word, and for the ways to write one number.
    pub key: u64,
    pub kind: Kind,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// It carries meaning.
    Term,
    /// Grammar or filler.
    Function,
    Negation,
    Number(f64),
    /// Letters and digits, such as a version or a commit.
    Code,
}

impl Word {
    pub fn has_content(&self) -> bool {
        !matches!(self.kind, Kind::Function | Kind::Negation)
    }

    pub fn number(&self) -> Option<f64> {
        if let Kind::Number(value) = self.kind { Some(value) } else { None }
    }
}

/// The keys of the words that have content, sorted, each once.
pub fn keys(text: &str) -> Vec<u64> {
    let mut keys: Vec<_> =
        words(text).iter().filter(|word| word.has_content()).map(|word| word.key).collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// Letters and digits alone, in lower case: what must be equal in a quotation.
pub fn fold(text: &str) -> String {
    let letters = letters(&text.replace('&', "and")).into_iter().map(|(_, c)| c);
    letters.filter(|c| is_letter(*c)).flat_map(char::to_lowercase).collect()
}

pub fn words(text: &str) -> Vec<Word> {
    let mut reader = Reader { text, letters: letters(text), words: Vec::new(), spelled: false };
    let mut at = 0;
    while at < reader.letters.len() {
        at = match reader.at(at) {
            c if c.is_ascii_digit() => reader.number(at),
            c if is_unspaced(c) => reader.pair(at),
            c if is_letter(c) => reader.word(at),
            '%' => reader.push(look_up("percent"), at..at + 1),
            _ => at + 1,
        };
    }
    reader.words
}

/// Each character with its offset, without accents, and with JSON's escapes read.
fn letters(text: &str) -> Vec<(usize, char)> {
    let mut letters = Vec::with_capacity(text.len());
    let mut next = 0;
    for (at, c) in text.char_indices() {
        if at < next {
            continue;
        }
        let (c, length) = if c == '\\' { escape(part(text, at + 1..at + 6)) } else { (c, 1) };
        next = at + length;
        if c.is_ascii() || is_unspaced(c) {
            letters.push((at, c));
        } else {
            let plain = c.nfkd().filter(|c| !matches!(c, '\u{300}'..='\u{36f}' | '\u{ad}'));
            letters.extend(plain.map(|c| (at, c)));
        }
    }
    letters
}

fn escape(after: &str) -> (char, usize) {
    let hex = after.strip_prefix('u').filter(|hex| hex.len() == 4);
    let code = hex.and_then(|hex| u32::from_str_radix(hex, 16).ok());
    match code.and_then(char::from_u32) {
        Some(c) => (c, 6),
        None => (' ', 1 + usize::from(after.starts_with(['n', 'r', 't']))),
    }
}

fn is_letter(c: char) -> bool {
    c.is_alphanumeric()
        || (!c.is_ascii() && is_combining_mark(c) && !matches!(c, '\u{fe00}'..='\u{fe0f}'))
}

/// Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words. Hangul joins particles to them.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3040}'..='\u{30ff}'
        | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}')
}

/// Each method reads one thing at an index of `letters`, and returns the index after it.
struct Reader<'a> {
    text: &'a str,
    letters: Vec<(usize, char)>,
    words: Vec<Word>,
    /// Whether the last number was written in words.
    spelled: bool,
}

impl Reader<'_> {
    fn word(&mut self, start: usize) -> usize {
        let mut end = self.run(start, |c| is_letter(c) && !is_unspaced(c));
        let mut word = self.lower(start..end);
        // camelCase, but not iPhone or GitHub.
        let hump = self.run(start + 1, |c| c.is_ascii_lowercase());
        if hump < end
            && hump > start + 1
            && self.at(start).is_lowercase()
            && self.at(hump).is_ascii_uppercase()
        {
            self.push(look_up(&self.lower(start..hump)), start..hump);
            return self.push(look_up(&self.lower(hump..end)), hump..end);
        }
        let contracted =
            matches!(self.at(end), '\'' | '’') && self.at(end + 1).eq_ignore_ascii_case(&'t');
        if contracted && word.ends_with('n') {
            word = "not".to_owned();
            end += 2;
        }
        let entry = look_up(&word);
        if !self.extend_number(&word, entry.1, start..end) {
            self.spelled = matches!(entry.1, Kind::Number(_));
            self.push(entry, start..end);
        }
        end
    }

    /// Joins "million" or "five" to the number just before it.
    fn extend_number(&mut self, word: &str, kind: Kind, letters: Span) -> bool {
        let span = self.span(letters);
        let Some(last) = self.words.last_mut() else { return false };
        let Some(value) = last.number() else { return false };
        let gap = part(self.text, last.span.end..span.start);
        let value = match (numbers::scale(word, gap.is_empty()), kind) {
            _ if !matches!(gap, "" | " " | "-") => return false,
            (Some(scale), _) => numbers::scaled(value, scale, self.spelled),
            (None, Kind::Number(next)) if self.spelled && numbers::continues(value, next) => {
                value + next
            }
            _ => return gap.is_empty() && matches!(word, "st" | "nd" | "rd" | "th"),
        };
        last.key = numbers::key(value);
        last.kind = Kind::Number(value);
        last.span.end = span.end;
        true
    }

    fn number(&mut self, start: usize) -> usize {
        let digits = |from| self.run(from, |c| c.is_ascii_digit());
        let before = |back| start.checked_sub(back).map_or(' ', |at| self.at(at));
        let mut end = digits(start);
        let whole = self.run(end, |c| c.is_ascii_alphanumeric());
        let in_date = before(1) == '-' && (2..6).all(|back| before(back).is_ascii_digit());
        if in_date && end == start + 2 && self.at(end) == '-' {
            if let Some(month) = numbers::month(&self.lower(start..end)) {
                return self.push(look_up(month), start..end);
            }
        } else if self.at(end) != 'T' && (end..whole).any(|at| self.at(at).is_ascii_digit()) {
            return self.push((hash(self.lower(start..whole)), Kind::Code), start..whole);
        }
        // In a row of comma-separated values, a comma does not group thousands.
        let grouped = end - start <= 3 && before(1) != ',';
        while grouped && self.at(end) == ',' && digits(end + 1) == end + 4 {
            end += 4;
        }
        while self.at(end) == '.' && self.at(end + 1).is_ascii_digit() {
            end = digits(end + 1);
        }
        let mut written = self.lower(start..end).replace(',', "");
        // In 2018–19 the second year borrows its century from the first.
        let in_range =
            matches!(before(1), '-' | '–') && (2..6).all(|back| before(back).is_ascii_digit());
        if in_range && written.len() == 2 && written > String::from_iter([before(3), before(2)]) {
            written.insert_str(0, &String::from_iter([before(5), before(4)]));
        }
        let negative =
            matches!(before(1), '-' | '−') && matches!(before(2), ' ' | ':' | '(' | '=' | ',');
        let value = numbers::value(&written).map(|value| if negative { -value } else { value });
        let entry = match value {
            Some(value) => (numbers::key(value), Kind::Number(value)),
            None => (hash(written), Kind::Code),
        };
        self.spelled = false;
        self.push(entry, start..end)
    }

    /// Without spaces to go by, each two characters in a row stand for a word.
    fn pair(&mut self, start: usize) -> usize {
        if is_unspaced(self.at(start + 1)) {
            self.push((hash((self.at(start), self.at(start + 1))), Kind::Term), start..start + 2);
        } else if start == 0 || !is_unspaced(self.at(start - 1)) {
            self.push((hash(self.at(start)), Kind::Term), start..start + 1);
        }
        start + 1
    }

    fn push(&mut self, (key, kind): (u64, Kind), letters: Span) -> usize {
        self.words.push(Word { key, kind, span: self.span(letters.clone()) });
        letters.end
    }

    fn at(&self, index: usize) -> char {
        self.letters.get(index).map_or(' ', |letter| letter.1)
    }

    fn run(&self, start: usize, test: impl Fn(char) -> bool) -> usize {
        (start..self.letters.len()).find(|at| !test(self.at(*at))).unwrap_or(self.letters.len())
    }

    fn lower(&self, letters: Span) -> String {
        letters.flat_map(|at| self.at(at).to_lowercase()).collect()
    }

    fn span(&self, letters: Span) -> Span {
        let offset =
            |index: usize| self.letters.get(index).map_or(self.text.len(), |letter| letter.0);
        offset(letters.start)..offset(letters.end)
    }
}
