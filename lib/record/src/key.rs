//! Ed25519 keys, in the text forms of C2SP's signed-note and Go's `sumdb/note`.

use std::fmt;
use std::io;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ed25519_dalek::{Signature, Signer, VerifyingKey};
use sha2::{Digest, Sha256};

/// The signature type that stands for Ed25519.
const ED25519: u8 = 1;
/// The one that stands for a witness's timestamped Ed25519 (C2SP tlog-cosignature).
const COSIGNER: u8 = 4;
const PRIVATE_PREFIX: &str = "PRIVATE+KEY+";

/// Signs checkpoints. It cannot be printed by accident.
pub struct SigningKey {
    secret: ed25519_dalek::SigningKey,
    public: PublicKey,
}

/// Checks checkpoints. As text it is `name+id+key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    name: String,
    kind: u8,
    key: VerifyingKey,
}

/// Some text is not a key.
#[derive(Debug, thiserror::Error)]
#[error("it is not an Ed25519 key in the form name+id+key")]
pub struct KeyError;

impl SigningKey {
    /// A new random key.
    pub fn generate() -> io::Result<Self> {
        Self::random("casemate", ED25519)
    }

    /// A new random key for a collector, which only cosigns.
    pub fn generate_cosigner() -> io::Result<Self> {
        Self::random("casemate-collector", COSIGNER)
    }

    fn random(name: &str, kind: u8) -> io::Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(io::Error::other)?;
        Ok(Self::from_seed(name, kind, &seed))
    }

    fn from_seed(name: &str, kind: u8, seed: &[u8; 32]) -> Self {
        let secret = ed25519_dalek::SigningKey::from_bytes(seed);
        Self { public: PublicKey { name: name.into(), kind, key: secret.verifying_key() }, secret }
    }

    /// The key that checks this one's signatures.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// The secret, as it is stored.
    pub fn expose(&self) -> String {
        format!("{PRIVATE_PREFIX}{}", self.public.encode(self.secret.as_bytes()))
    }

    /// The signature line for a note's text.
    pub(crate) fn sign(&self, text: &str) -> String {
        self.line(&[], text)
    }

    /// The line by which a witness says that it saw the text at `time`, in seconds since 1970.
    pub(crate) fn cosign(&self, text: &str, time: u64) -> String {
        self.line(&time.to_be_bytes(), &cosigned_message(text, time))
    }

    fn line(&self, stamp: &[u8], message: &str) -> String {
        let signature = self.secret.sign(message.as_bytes()).to_bytes();
        let signature = BASE64.encode([&self.public.id()[..], stamp, &signature].concat());
        format!("\u{2014} {} {signature}\n", self.public.name)
    }
}

impl PublicKey {
    /// Whether `line` is this key's signature of `text`.
    pub(crate) fn signed(&self, text: &str, line: &str) -> bool {
        self.kind == ED25519 && self.own(line).is_some_and(|bytes| self.checks(text, &bytes))
    }

    /// If `line` is this key's cosignature of `text`, its time.
    pub(crate) fn cosigned(&self, text: &str, line: &str) -> Option<u64> {
        let bytes = self.own(line).filter(|_| self.is_cosigner())?;
        let (stamp, signature) = bytes.split_first_chunk()?;
        Some(u64::from_be_bytes(*stamp))
            .filter(|time| self.checks(&cosigned_message(text, *time), signature))
    }

    /// Whether it is a collector's.
    pub fn is_cosigner(&self) -> bool {
        self.kind == COSIGNER
    }

    /// What follows the key's name and id in a signature line.
    fn own(&self, line: &str) -> Option<Vec<u8>> {
        let bytes = BASE64.decode(line.strip_prefix(&format!("\u{2014} {} ", self.name))?).ok()?;
        bytes.strip_prefix(&self.id()).map(Vec::from)
    }

    fn checks(&self, message: &str, signature: &[u8]) -> bool {
        Signature::from_slice(signature)
            .is_ok_and(|signature| self.key.verify_strict(message.as_bytes(), &signature).is_ok())
    }

    fn id(&self) -> [u8; 4] {
        let hash = Sha256::new().chain_update(&self.name).chain_update([b'\n', self.kind]);
        let hash = hash.chain_update(self.key.as_bytes()).finalize();
        [hash[0], hash[1], hash[2], hash[3]]
    }

    fn encode(&self, material: &[u8; 32]) -> String {
        let material = BASE64.encode([&[self.kind][..], material].concat());
        format!("{}+{}+{material}", self.name, hex::encode(self.id()))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.encode(self.key.as_bytes()))
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let (name, kind, material) = decode(text).ok_or(KeyError)?;
        let key = VerifyingKey::from_bytes(&material).map_err(|_| KeyError)?;
        Some(Self { name: name.into(), kind, key })
            .filter(|key| key.to_string() == text)
            .ok_or(KeyError)
    }
}

impl FromStr for SigningKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim();
        let (name, kind, seed) =
            text.strip_prefix(PRIVATE_PREFIX).and_then(decode).ok_or(KeyError)?;
        Some(Self::from_seed(name, kind, &seed)).filter(|key| key.expose() == text).ok_or(KeyError)
    }
}

fn cosigned_message(text: &str, time: u64) -> String {
    format!("cosignature/v1\ntime {time}\n{text}")
}

fn decode(text: &str) -> Option<(&str, u8, [u8; 32])> {
    let (name, rest) = text.split_once('+')?;
    let material = BASE64.decode(rest.split_once('+')?.1).ok()?;
    let plain = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
    let (&kind @ (ED25519 | COSIGNER), material) = material.split_first()? else { return None };
    plain.then_some((name, kind, material.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_survive_being_stored() {
        let key = SigningKey::generate().unwrap();
        assert_eq!(key.expose().parse::<SigningKey>().unwrap().public(), key.public());
        assert_eq!(&format!("{}\r\n", key.public()).parse::<PublicKey>().unwrap(), key.public());
    }

    #[test]
    fn a_key_whose_id_does_not_fit_is_refused() {
        let key = SigningKey::generate().unwrap();
        assert!(format!("x{}", key.public()).parse::<PublicKey>().is_err());
        assert!(key.expose().parse::<PublicKey>().is_err());
    }
}
