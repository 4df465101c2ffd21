//! Sizes and times on the command line.

use std::time::Duration;

use casemate_protocol::machine::MAX_MEMORY_MIB;

/// The least memory in which any kernel gets as far as saying that it has too little.
const MIN_MEMORY_MIB: u32 = 32;

/// `512M`, `2G`, `1.5GiB` and the like, in MiB. As for Docker, all units are powers of two.
pub fn memory_mib(text: &str) -> Result<u32, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit.to_ascii_lowercase().as_str() {
        "m" | "mb" | "mi" | "mib" => 1.0,
        "g" | "gb" | "gi" | "gib" => 1024.0,
        _ => return Err("give a size such as 512M or 2G".into()),
    };
    let number: f64 = number.trim().parse().map_err(|_| "give a size such as 512M or 2G")?;
    let mib = format!("{:.0}", (number * scale).ceil()).parse().ok();
    mib.filter(|mib| (MIN_MEMORY_MIB..=MAX_MEMORY_MIB).contains(mib))
        .ok_or_else(|| format!("a guest has from {MIN_MEMORY_MIB}M to {}G", MAX_MEMORY_MIB >> 10))
}

/// `30s`, `10m`, `1h30m`, or a number of seconds, up to a year.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    (seconds.or_else(|| humantime::parse_duration(text).ok()))
        .filter(|time| !time.is_zero() && time.as_secs() <= 366 * 24 * 3600)
        .ok_or_else(|| {
            "give a time such as 30s, 10m or 2h: more than none, and up to a year".into()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit_and_must_fit() {
        assert_eq!(["512m", "2G", "1.5GiB"].map(memory_mib), [Ok(512), Ok(2048), Ok(1536)]);
        for text in ["512", "", "M", "-1G", "1M", "1001G", "1e9G", "nanG", "5X"] {
            assert!(memory_mib(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_positive() {
        assert_eq!(duration("90"), duration("1m30s"));
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        for text in ["0", "-1", "soon", "inf", "2years"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
