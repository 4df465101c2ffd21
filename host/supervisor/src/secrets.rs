//! Holds a run's credentials, renews them, and makes the placeholders that stand for them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use casemate_policy::Policy;
use casemate_protocol::broker::{BrokeredSecret, Secret};
use casemate_protocol::control::Command;
use casemate_record::Event;
use casemate_state::{Home, SecretReader, random_hex};

use crate::lock;
use crate::recorder::{Recorder, first_line};

const SHORTEST_PLACEHOLDER: usize = 16;

/// The credentials of one run that are bound to a source.
#[derive(Clone)]
pub(crate) struct Secrets {
    held: Vec<Credential>,
    /// The latest secret of each credential that has been renewed.
    renewed: Arc<Mutex<HashMap<String, Secret>>>,
}

#[derive(Clone)]
struct Credential {
    brokered: BrokeredSecret,
    source: SecretReader,
    guest_env: Vec<String>,
}

impl Secrets {
    pub(crate) fn read(home: &Home, policy: &Policy) -> Result<Self> {
        let mut held = Vec::new();
        for (name, credential) in &policy.credentials {
            let Some(source) = &credential.from else { continue };
            ensure!(
                policy.uses(name),
                "no rule names the credential {name}: give one credential = \"{name}\""
            );
            let source = SecretReader::new(home, policy, source);
            let secret =
                source.read().with_context(|| format!("cannot get the credential {name}"))?;
            let placeholder = placeholder(secret.expose().len())?;
            let brokered = BrokeredSecret {
                name: name.clone(),
                placeholder,
                secret,
                lifetime: credential.lifetime,
            };
            held.push(Credential { brokered, source, guest_env: credential.guest_env.clone() });
        }
        Ok(Self { held, renewed: Arc::default() })
    }

    pub(crate) fn brokered(&self) -> Vec<BrokeredSecret> {
        self.held.iter().map(|held| held.brokered.clone()).collect()
    }

    /// Each secret, first and latest, as it is and encoded.
    pub(crate) fn forms(&self) -> Vec<String> {
        let renewed = lock(&self.renewed);
        let secrets = self.held.iter().map(|held| &held.brokered.secret).chain(renewed.values());
        let forms = |secret: &Secret| {
            let encoded = casemate_record::encodings(secret.expose(), "");
            encoded.into_iter().map(|[form, _]| form).chain([secret.expose().into()])
        };
        secrets.flat_map(forms).collect()
    }

    /// Gives a command its placeholders, also in place of any secret that the user put in it.
    pub(crate) fn substitute(&self, command: &mut Command) {
        for Credential { brokered, guest_env, .. } in &self.held {
            for secret in
                lock(&self.renewed).get(&brokered.name).into_iter().chain([&brokered.secret])
            {
                let texts =
                    command.args.iter_mut().chain(command.env.iter_mut().map(|(_, value)| value));
                for text in texts {
                    let clean = text.as_bytes().replace(secret.expose(), &brokered.placeholder);
                    *text = OsString::from_vec(clean);
                }
            }
            command.env.extend(
                guest_env.iter().map(|name| (name.into(), brokered.placeholder.clone().into())),
            );
        }
    }

    /// Reads a credential's source again, if it has a lifetime.
    pub(crate) fn renew(&self, name: &str, recorder: &Recorder, note: fn(&str)) -> Option<Secret> {
        let held = self
            .held
            .iter()
            .find(|own| own.brokered.name == name && own.brokered.lifetime.is_some())?;
        let explain = |error| note(&format!("cannot renew the credential {name}: {error:#}"));
        let secret = held.renew(recorder).map_err(explain).ok()?;
        lock(&self.renewed).insert(name.into(), secret.clone());
        Some(secret)
    }
}

impl Credential {
    fn renew(&self, recorder: &Recorder) -> Result<Secret> {
        let credential = self.brokered.name.clone();
        let from = self.source.kind();
        recorder.record(&Event::CredentialRenew { credential: credential.clone(), from })?;
        self.source.read().map_err(anyhow::Error::from).or_else(|error| {
            let reason = first_line(&error);
            recorder.record(&Event::CredentialFail { credential, reason }).and(Err(error))
        })
    }
}

/// As long as the secret if that is long enough, so that an answer which holds it keeps its length.
fn placeholder(length: usize) -> Result<String> {
    let length = length.max(SHORTEST_PLACEHOLDER);
    Ok(format!("casemate{}", random_hex(length)?)[..length].into())
}
