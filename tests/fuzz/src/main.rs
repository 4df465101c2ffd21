//! Runs under libFuzzer the target that `CASEMATE_FUZZ_TARGET` names.
#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("CASEMATE_FUZZ_TARGET").unwrap_or_default();
    casemate_fuzz::target(&name).expect("CASEMATE_FUZZ_TARGET must name a directory of inputs/")
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| TARGET(data));
