//! Compares where two policies let a connection go, and on what terms.

use std::net::IpAddr;

use casemate_policy::{Denial, Endpoint, Host, Policy, Route, address};

use super::budget::Limit;
use super::{Prover, Widening, Witness};

impl Prover<'_> {
    pub(super) fn endpoint(&mut self, host: &Host, port: u16) -> Result<(), Limit> {
        self.solver.budget.spend(self.route_steps(host, port))?;
        let Ok(route) = self.new.decide_connect(host, port) else { return Ok(()) };
        let rule = match &route {
            Route::Direct(endpoint) => endpoint.rule(),
            Route::Resolve(lookup) => lookup.rule(),
        };
        let name = host.to_string();
        let count = self.result.widenings.len();
        let earlier = self.old.decide_connect(host, port);
        if !self.new.is_opaque(host, port) {
            self.requests(host, port)?;
        } else if !self.old.is_opaque(host, port) {
            let before =
                earlier.as_ref().map_or_else(Denial::to_string, |_| "only HTTP passes".into());
            self.add(rule, Witness::Stream { host: name.clone(), port }, before);
        }
        match earlier {
            Ok(earlier) => self.result.widenings.extend(self.address(host, port, &earlier, &route)),
            Err(denial) => {
                // A new endpoint's first witness leaves out an address that is not public.
                let private_address =
                    self.private_address(host, port, &route, |_| Some(denial.to_string()));
                let is_shown = self.result.widenings.len() > count;
                let plain = Witness::Connection { host: name.clone(), port, address: None };
                let plain = (!is_shown).then(|| Widening::new(rule, plain, denial));
                self.result.widenings.extend(private_address.or(plain));
            }
        }
        let files = |policy: &Policy| {
            let named = policy.authorities_for(host, port).into_iter();
            Vec::from_iter(named.map(|file| (self.locate)(&policy.directory, file)))
        };
        let trusted = files(self.old);
        for file in files(self.new).iter().filter(|file| !trusted.contains(file)) {
            let file = file.display().to_string();
            let witness = Witness::Authority { host: name.clone(), port, file };
            self.add(rule, witness, "it is not trusted there");
        }
        Ok(())
    }

    /// The edges of each range are held against all ranges, and each CA is located.
    fn route_steps(&self, host: &Host, port: u16) -> usize {
        let rules = [self.old, self.new].map(|own| own.trusting(&own.groups(host, port))).concat();
        let ranges = rules.iter().map(|rule| rule.addresses.len()).sum::<usize>();
        let files = rules.iter().filter_map(|rule| rule.ca.as_ref());
        let files = files.map(|file| (1024 + file.len()) * (1 + rules.len() / 64)).sum::<usize>();
        1024 + 2 * ranges * (ranges + 256) + files
    }

    fn address(&self, host: &Host, port: u16, earlier: &Route, route: &Route) -> Option<Widening> {
        let before = |own: &Endpoint| format!("it leads only to {}", own.address());
        match (earlier, route) {
            (Route::Direct(old), Route::Direct(new)) if old.address() == new.address() => {
                let with = if old.is_redirected() { "with" } else { "without" };
                let before = format!("it leads there only {with} `connect_to`");
                (old.is_redirected() != new.is_redirected()).then(|| reach(host, port, new, before))
            }
            (Route::Direct(old), Route::Resolve(new)) => {
                let samples = address::samples([].into_iter());
                let mut public = samples.into_iter().filter_map(|ip| new.admit(ip).ok());
                let other = public.find(|own| own.address() != old.address())?;
                Some(reach(host, port, &other, before(old)))
            }
            (Route::Direct(old), Route::Direct(new)) => Some(reach(host, port, new, before(old))),
            (Route::Resolve(_), Route::Direct(new)) => {
                Some(reach(host, port, new, "it leads only to what the name resolves to".into()))
            }
            (Route::Resolve(old), Route::Resolve(_)) => {
                self.private_address(host, port, route, |ip| {
                    old.admit(ip).err().map(|why| why.to_string())
                })
            }
        }
    }

    /// An address that only the policy's word lets a name lead to, and that `refusal` refuses.
    fn private_address(
        &self,
        host: &Host,
        port: u16,
        route: &Route,
        refusal: impl Fn(IpAddr) -> Option<String>,
    ) -> Option<Widening> {
        let refuse = |own: &Endpoint| Some(reach(host, port, own, refusal(own.address().ip())?));
        let lookup = match route {
            Route::Direct(own) => return refuse(own).filter(|_| own.is_redirected()),
            Route::Resolve(lookup) => lookup,
        };
        let ranges = |policy: &Policy| {
            let rules = policy.trusting(&policy.groups(host, port));
            Vec::from_iter(rules.iter().flat_map(|rule| rule.addresses.clone()))
        };
        let own = Some(ranges(self.new)).filter(|own| !own.is_empty())?;
        let samples = address::samples(own.into_iter().chain(ranges(self.old))).into_iter();
        samples
            .filter(|ip| address::special(*ip).is_some())
            .find_map(|ip| refuse(&lookup.admit(ip).ok()?))
    }
}

fn reach(host: &Host, port: u16, endpoint: &Endpoint, before: String) -> Widening {
    let address = Some(endpoint.address());
    let witness = Witness::Connection { host: host.to_string(), port, address };
    Widening::new(endpoint.rule(), witness, before)
}
