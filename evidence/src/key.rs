//! Ed25519 keys, in the text forms of C2SP's signed-note and Go's `sumdb/note`.

use std::fmt;
use std::io;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ed25519_dalek::{Signature, Signer, VerifyingKey};
use sha2::{Digest, Sha256};

/// The signature type that stands for Ed25519.
const ED25519: u8 = 1;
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
    key: VerifyingKey,
}

/// Some text is not a key.
#[derive(Debug, thiserror::Error)]
#[error("it is not an Ed25519 key in the form name+id+key")]
pub struct KeyError;

impl SigningKey {
    /// A new random key.
    pub fn generate() -> io::Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(io::Error::other)?;
        Ok(Self::from_seed("casemate", &seed))
    }

    fn from_seed(name: &str, seed: &[u8; 32]) -> Self {
        let secret = ed25519_dalek::SigningKey::from_bytes(seed);
        Self { public: PublicKey { name: name.into(), key: secret.verifying_key() }, secret }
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
        let signature = self.secret.sign(text.as_bytes()).to_bytes();
        let signature = BASE64.encode([&self.public.id()[..], &signature].concat());
        format!("\u{2014} {} {signature}\n", self.public.name)
    }
}

impl PublicKey {
    /// Whether `line` is this key's signature of `text`.
    pub(crate) fn signed(&self, text: &str, line: &str) -> bool {
        let check = || {
            let encoded = line.strip_prefix(&format!("\u{2014} {} ", self.name))?;
            let bytes = BASE64.decode(encoded).ok()?;
            let signature = Signature::from_slice(bytes.strip_prefix(&self.id())?).ok()?;
            self.key.verify_strict(text.as_bytes(), &signature).ok()
        };
        check().is_some()
    }

    fn id(&self) -> [u8; 4] {
        let hash = Sha256::new().chain_update(&self.name).chain_update([b'\n', ED25519]);
        let hash = hash.chain_update(self.key.as_bytes()).finalize();
        [hash[0], hash[1], hash[2], hash[3]]
    }

    fn encode(&self, material: &[u8; 32]) -> String {
        let material = BASE64.encode([&[ED25519][..], material].concat());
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
        let (name, material) = decode(text).ok_or(KeyError)?;
        let key = VerifyingKey::from_bytes(&material).map_err(|_| KeyError)?;
        Some(Self { name: name.into(), key }).filter(|key| key.to_string() == text).ok_or(KeyError)
    }
}

impl FromStr for SigningKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim();
        let (name, seed) = text.strip_prefix(PRIVATE_PREFIX).and_then(decode).ok_or(KeyError)?;
        Some(Self::from_seed(name, &seed)).filter(|key| key.expose() == text).ok_or(KeyError)
    }
}

fn decode(text: &str) -> Option<(&str, [u8; 32])> {
    let (name, rest) = text.split_once('+')?;
    let material = BASE64.decode(rest.split_once('+')?.1).ok()?;
    let plain = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
    plain.then_some((name, material.strip_prefix(&[ED25519])?.try_into().ok()?))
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
