//! A request as a policy is asked about it. It is kept while the request runs, for later policies.

use casemate_policy::{AMBIGUOUS_PATH, Content, Denial, Grant, Host, Policy, Request, Route};

use crate::refusal::Refusal;

pub struct PolicyRequest {
    pub host: Host,
    pub port: u16,
    pub has_tls: bool,
    pub method: String,
    /// The methods that its headers or its body ask a server to take in place of that one.
    pub overrides: Vec<String>,
    pub target: String,
    /// Whether a header asks a server to take another path.
    pub overrides_path: bool,
    pub content: Option<Content>,
}

impl PolicyRequest {
    pub fn request(&self) -> Request<'_> {
        let Self { host, port, method, target, content, .. } = self;
        Request { host, port: *port, method, target, content: content.as_ref() }
    }

    /// It must be allowed as each request that a server could take it for.
    pub fn decide<'a>(&self, policy: &'a Policy) -> Result<Grant<'a>, Refusal> {
        let anywhere = Request { target: AMBIGUOUS_PATH, ..self.request() };
        let anywhere = self.overrides_path.then(|| policy.decide_request(anywhere));
        let anywhere = anywhere.transpose().map_err(|denial| match denial {
            Denial::Ambiguous(_) => {
                Refusal::new("ambiguous", "the request has a header that overrides its path")
            }
            other => other.into(),
        })?;
        let mut grant = policy.decide_overridden(self.request(), &self.overrides)?;
        anywhere.inspect(|other| grant.narrow(other));
        Ok(grant)
    }

    /// The rule by which it may carry a credential, or why it may not.
    pub fn credential_rule<'a>(
        &self,
        policy: &Policy,
        grant: &Grant<'a>,
        name: &str,
    ) -> Result<&'a str, Refusal> {
        let route = policy.decide_connect(&self.host, self.port);
        let endpoint = self.host.with_port(self.port);
        let is_safe = self.has_tls || matches!(route, Ok(Route::Direct(to)) if to.is_redirected());
        let reason = match grant.binds(name) {
            Some(rule) if is_safe => return Ok(rule),
            Some(_) => format!("the credential {name} does not go to {endpoint} without TLS"),
            None => {
                format!(
                    "no rule that allows this request to {endpoint} names the credential {name}"
                )
            }
        };
        Err(Refusal::new("credential", reason))
    }

    /// A server that has ever had a secret may give it back in any answer.
    pub fn may_reflect_secret(&self, policy: &Policy) -> bool {
        policy.has_credential(&self.host, self.port)
    }

    /// Says why a later policy would not let it go on. It carries the credentials in `injected`, and
    /// `is_clean` if its answer is searched as that of a server which is given secrets.
    pub fn recheck(
        &self,
        policy: &Policy,
        injected: &[String],
        is_clean: bool,
    ) -> Result<(), Refusal> {
        let grant = self.decide(policy)?;
        for name in injected {
            self.credential_rule(policy, &grant, name)?;
        }
        if self.may_reflect_secret(policy) && !is_clean {
            return Err(Refusal::new("credential", "its server may be given a credential now"));
        }
        Ok(())
    }
}
