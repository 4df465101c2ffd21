//! What a connection to a server rests on, so that a later policy can be asked about it.

use std::net::{IpAddr, SocketAddr};

use casemate_policy::{Endpoint, Host, Policy, Route};

/// Where a connection leads.
#[derive(PartialEq)]
pub enum Course {
    /// To the address that the policy gave, and whether it did so with `connect_to`.
    Given(SocketAddr, bool),
    /// To one of the name's addresses.
    Resolved(Vec<IpAddr>),
    /// To whichever address the host's proxy picked.
    Anywhere,
}

impl Course {
    pub fn given(endpoint: &Endpoint) -> Self {
        Self::Given(endpoint.address(), endpoint.is_redirected())
    }

    pub fn resolved(endpoints: &[Endpoint]) -> Self {
        Self::Resolved(endpoints.iter().map(|own| own.address().ip()).collect())
    }

    pub fn is_unchecked(&self) -> bool {
        *self == Self::Anywhere || *self == Self::Resolved(Vec::new())
    }

    /// Says of any policy why it would not have made the connection that `basis` makes.
    pub fn check(
        self,
        basis: &Policy,
        host: &Host,
        port: u16,
    ) -> impl Fn(&Policy) -> Result<(), String> + use<> {
        let (host, was_opaque) = (host.clone(), basis.is_opaque(host, port));
        let trusted =
            Vec::from_iter(basis.authorities_for(&host, port).into_iter().map(String::from));
        move |policy| {
            let refuse = |what| Err(format!("{} {what}", host.with_port(port)));
            match (policy.decide_connect(&host, port).map_err(|why| why.to_string())?, &self) {
                (Route::Direct(endpoint), own) if Self::given(&endpoint) == *own => {}
                (Route::Resolve(lookup), Self::Resolved(all)) => {
                    let admitted = all.iter().try_for_each(|ip| lookup.admit(*ip).map(drop));
                    admitted.map_err(|why| why.to_string())?;
                }
                (Route::Resolve(lookup), Self::Anywhere) if lookup.admits_all() => {}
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
