//! What a connection to a server rests on, so that a later policy can be asked about it.

use std::net::{IpAddr, SocketAddr};

use casemate_policy::{Endpoint, Host, Policy, Route};

use crate::refusal::Refusal;

/// Where a connection leads.
#[derive(PartialEq)]
pub enum Destination {
    /// To the address that the policy gave, and whether it did so with `connect_to`.
    Fixed(SocketAddr, bool),
    /// To one of the name's addresses.
    Resolved(Vec<IpAddr>),
    /// To whichever address the host's proxy picked.
    ChosenByProxy,
}

impl Destination {
    pub fn fixed(endpoint: &Endpoint) -> Self {
        Self::Fixed(endpoint.address(), endpoint.is_redirected())
    }

    pub fn resolved(endpoints: &[Endpoint]) -> Self {
        Self::Resolved(endpoints.iter().map(|own| own.address().ip()).collect())
    }

    pub fn is_unchecked(&self) -> bool {
        *self == Self::ChosenByProxy || *self == Self::Resolved(Vec::new())
    }

    /// Says of any policy why it would not have made the connection that `decided_by` makes.
    pub fn check(
        self,
        decided_by: &Policy,
        host: &Host,
        port: u16,
    ) -> impl Fn(&Policy) -> Result<(), Refusal> + use<> {
        let was_opaque = decided_by.is_opaque(host, port);
        let host = host.clone();
        let trusted =
            Vec::from_iter(decided_by.authorities_for(&host, port).into_iter().map(String::from));
        move |policy| {
            let refuse =
                |what| Err(Refusal::new("changed", format!("{} {what}", host.with_port(port))));
            match (policy.decide_connect(&host, port)?, &self) {
                (Route::Direct(endpoint), own) if Self::fixed(&endpoint) == *own => {}
                (Route::Resolve(lookup), Self::Resolved(all)) => {
                    all.iter().try_for_each(|ip| lookup.admit(*ip).map(drop))?;
                }
                (Route::Resolve(lookup), Self::ChosenByProxy) if lookup.admits_all() => {}
                _ => return refuse("leads elsewhere now"),
            }
            let authorities = policy.authorities_for(&host, port);
            if !trusted.iter().all(|file| authorities.contains(&file.as_str())) {
                return refuse("has lost a CA");
            }
            if was_opaque && !policy.is_opaque(&host, port) {
                return refuse("takes only HTTP now");
            }
            Ok(())
        }
    }
}
