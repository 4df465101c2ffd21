//! A checkpoint: C2SP's tlog-checkpoint, in a signed note.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};

use crate::merkle::Hash;
use crate::{PublicKey, SigningKey};

const ORIGIN_PREFIX: &str = "casemate/run/";
const FORMAT_PREFIX: &str = "casemate-record ";
/// The version of the record's format.
pub(crate) const FORMAT: u32 = 1;

#[derive(PartialEq)]
pub(crate) struct Checkpoint {
    pub(crate) run: String,
    pub(crate) size: u64,
    pub(crate) root: Hash,
    pub(crate) sealed: bool,
}

impl Checkpoint {
    pub(crate) fn sign(&self, key: &SigningKey) -> String {
        let Self { run, size, root, sealed } = self;
        let root = BASE64.encode(root);
        let state = if *sealed { "sealed" } else { "open" };
        let text =
            format!("{ORIGIN_PREFIX}{run}\n{size}\n{root}\n{FORMAT_PREFIX}{FORMAT}\n{state}\n");
        format!("{text}\n{}", key.sign(&text))
    }
}

/// A signed note whose signatures have not been checked.
pub(crate) struct Note<'a> {
    text: &'a str,
    signatures: &'a str,
}

impl<'a> Note<'a> {
    pub(crate) fn parse(note: &'a str) -> Option<Self> {
        let blank = note.rfind("\n\n")?;
        Some(Self { text: &note[..=blank], signatures: &note[blank + 2..] })
    }

    /// Other signatures, such as a witness's, are passed over.
    pub(crate) fn signed_by(&self, key: &PublicKey) -> bool {
        self.signatures.lines().any(|line| key.signed(self.text, line))
    }

    /// When this witness cosigned it, if it did.
    pub(crate) fn cosigned_by(&self, key: &PublicKey) -> Option<u64> {
        self.signatures.lines().find_map(|line| key.cosigned(self.text, line))
    }

    /// The note with the runner's signature and a witness's, and no other.
    pub(crate) fn cosign(&self, runner: &PublicKey, witness: &SigningKey, time: u64) -> String {
        let own = self.signatures.lines().find(|line| runner.signed(self.text, line));
        format!("{}\n{}\n{}", self.text, own.unwrap_or_default(), witness.cosign(self.text, time))
    }

    pub(crate) fn format(&self) -> Option<u32> {
        self.text.lines().nth(3)?.strip_prefix(FORMAT_PREFIX)?.parse().ok()
    }

    pub(crate) fn checkpoint(&self) -> Option<Checkpoint> {
        let mut lines = self.text.lines();
        Some(Checkpoint {
            run: lines.next()?.strip_prefix(ORIGIN_PREFIX)?.into(),
            size: lines.next()?.parse().ok()?,
            root: BASE64.decode(lines.next()?).ok()?.try_into().ok()?,
            sealed: lines.nth(1)? == "sealed",
        })
    }
}
