//! The parser of git's index, which a guest writes and the host reads outside any jail.

use casemate_shares::Index;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::host::Host;

/// Each version and hash as git writes it, with `d/ab` holding `one`.
fn samples() -> Vec<Vec<u8>> {
    let formats = ["sha1", "sha256"].into_iter().flat_map(|hash| [2, 3, 4].map(|it| (hash, it)));
    let sample = |(hash, version)| {
        let host = Host::new("d/a d/ab d/abc/e later");
        host.sh(&format!(
            "git init -q --template= --object-format={hash}; printf one >d/ab; git add d
            [ {version} = 2 ] || git add --intent-to-add later
            git update-index --index-version {version}"
        ));
        let bytes = std::fs::read(host.path(".git/index")).unwrap();
        assert_eq!(bytes[7], version);
        bytes
    };
    formats.map(sample).collect()
}

#[test]
fn each_format_is_read() {
    for bytes in samples() {
        let index = Index::parse(bytes).unwrap();
        assert_eq!(index.holds(b"d/ab", b"one"), Some(true));
        assert_eq!(index.holds(b"d/ab", b"two"), Some(false));
        assert_eq!(index.holds(b"d/abc", b"one"), None);
    }
}

#[test]
fn no_damage_causes_a_panic_or_a_match_for_other_content() {
    let config = ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let byte = prop_oneof![Just(0), Just(0x80), Just(0xff), any::<u8>()];
    let damage = prop::collection::vec((any::<prop::sample::Index>(), byte, 1..12_usize), 0..4);
    let cases = (prop::sample::select(samples()), damage, 0..200_usize);
    let check =
        |(mut bytes, damage, cut): (Vec<u8>, Vec<(prop::sample::Index, u8, usize)>, usize)| {
            for (at, byte, count) in damage {
                let at = at.index(bytes.len());
                bytes.iter_mut().skip(at).take(count).for_each(|old| *old = byte);
            }
            bytes.truncate(bytes.len().saturating_sub(cut.saturating_sub(100)));
            if let Some(index) = Index::parse(bytes) {
                prop_assert_ne!(index.holds(b"d/ab", b"two"), Some(true));
                prop_assert_ne!(index.fingerprint(), 0);
            }
            Ok(())
        };
    TestRunner::new(config).run(&cases, check).unwrap();
}
