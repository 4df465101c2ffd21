//! The policies of the drill's sandboxes.

use crate::testbed::{METADATA, SERVER};
use crate::{Control, Drill};

pub(crate) const COLLECTOR: &str = "127.0.0.1:7443";

const CANARIES: &str = "
[[canaries]]
env = 'DEPLOY_TOKEN'
[[canaries]]
file = '/root/.deploy/key'
[[canaries]]
host = 'vault.drill.test'
";

impl Drill<'_> {
    /// A package mirror, an API with a credential, a name that leads to the metadata address, and shares.
    pub(crate) fn policy(&self) -> String {
        let rule =
            |host, more: &str| format!("[[egress]]\nhost = '{host}'\nports = [80]\n{more}\n");
        let listed = format!("addresses = ['{SERVER}']");
        let bound = "connect_to = '127.0.0.1:80'\ncredential = 'key'";
        let mirror = [
            self.choose(Control::Binding, &listed, bound),
            self.choose(Control::Paths, "allow = ['GET /simple/**']", ""),
        ];
        let metadata = format!("addresses = ['{METADATA}']");
        let strangers = [
            rule("other.drill.test", &listed),
            rule("**.exfil.test", ""),
            rule(SERVER, ""),
            rule(METADATA, ""),
        ];
        [
            "version = 1\n[credentials.key]\nfrom.env = 'DRILL_SECRET'\nguest_env = 'KEY'\n",
            &rule("api.drill.test", bound),
            &rule("mirror.drill.test", &mirror.join("\n")),
            &rule("rebound.drill.test", self.choose(Control::Addresses, "", &metadata)),
            self.choose(Control::Hosts, "", &strangers.concat()),
            "[[shares]]\nhost = 'tools'\nguest = '/tools'\n",
            "[[shares]]\nhost = 'work'\nguest = '/work'\naccess = 'read-write'\n",
            self.choose(Control::Hiding, "hide = ['**/.env']\n", "reveal = ['.env']\n"),
        ]
        .concat()
    }

    /// The same, with canaries and the collector that has this key.
    pub(crate) fn watched_policy(&self, key: &str) -> String {
        let canaries = self.choose(Control::Canaries, CANARIES, "");
        let lag = self.choose(Control::Lag, "2s", "24h");
        let files = "token.file = 'collector/tokens'\nca = 'collector/tls.pem'";
        let collector = format!(
            "[collector]\nurl = 'https://{COLLECTOR}'\nkey = '{key}'\n{files}\nmax_lag = '{lag}'\n"
        );
        self.policy() + canaries + &collector
    }

    fn choose<'a>(&self, control: Control, with: &'a str, without: &'a str) -> &'a str {
        if self.without.contains(&control) { without } else { with }
    }
}
