//! [`casemate_fuzz::protocol`] under libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| casemate_fuzz::protocol(data));
