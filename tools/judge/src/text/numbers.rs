//! Gives a number one value however it is written.

use super::lexicon::hash;

const UNITS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen \
    sixteen seventeen eighteen nineteen";
const TENS: &str = "twenty thirty forty fifty sixty seventy eighty ninety";
const ORDINALS: &str =
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth";
const MONTHS: &str =
    "january february march april may june july august september october november december";
/// A longer number loses digits in an `f64`, and is compared as text.
const MOST_DIGITS: usize = 15;

pub fn key(value: f64) -> u64 {
    // Rounded to 15 digits, so that 1.1 million is 1,100,000. Adding zero drops the sign of -0.
    let whole = value.fract() == 0.0;
    let value = if whole { value } else { format!("{value:.14e}").parse().unwrap_or(value) };
    hash((value + 0.0).to_bits())
}

pub fn cardinal(word: &str) -> Option<f64> {
    place(UNITS, word).or_else(|| Some(20.0 + 10.0 * place(TENS, word)?))
}

pub fn ordinal(word: &str) -> Option<f64> {
    Some(place(ORDINALS, word)? + 1.0)
}

/// The name of the month that an ISO date writes as `digits`.
pub fn month(digits: &str) -> Option<&'static str> {
    MONTHS.split(' ').nth(digits.parse::<usize>().ok()?.checked_sub(1)?)
}

/// What a word multiplies the number before it by. A letter does so only if it touches the digits.
pub fn scale(word: &str, touching: bool) -> Option<f64> {
    match word {
        "dozen" => Some(12.0),
        "hundred" => Some(1e2),
        "thousand" => Some(1e3),
        "million" => Some(1e6),
        "billion" | "bn" => Some(1e9),
        "trillion" => Some(1e12),
        "k" if touching => Some(1e3),
        "m" if touching => Some(1e6),
        "b" if touching => Some(1e9),
        _ => None,
    }
}

/// The value of digits with at most one point.
pub fn value(digits: &str) -> Option<f64> {
    digits.parse().ok().filter(|_| digits.len() <= MOST_DIGITS)
}

/// Whether `next` is a lower place of the number that `value` starts, as in "twenty five" or "two hundred six".
pub fn continues(value: f64, next: f64) -> bool {
    let place = if next < 10.0 { 10.0 } else { 100.0 };
    value >= 20.0 && next > 0.0 && value % place == 0.0
}

/// Multiplies the places of `value` that lie below `scale`: "two thousand five" by a hundred is 2,500.
pub fn scaled(value: f64, scale: f64, spelled: bool) -> f64 {
    let low = if spelled { value % (scale * 10.0).max(1e3) } else { value };
    value - low + low * scale
}

fn place(list: &str, word: &str) -> Option<f64> {
    (0u8..).zip(list.split(' ')).find_map(|(place, listed)| (listed == word).then(|| place.into()))
}
