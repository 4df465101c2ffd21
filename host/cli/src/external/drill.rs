//! The arguments of `casemate drill`.

use crate::engine::{Boot, Choice};

#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  casemate drill\n  casemate drill --without hosts    # must fail"
)]
pub struct Args {
    /// What runs the guests
    #[arg(long, env = "CASEMATE_ENGINE", default_value = "auto")]
    pub engine: Choice,
    /// Leave a control out of the drill's own policy, to see that the drill then fails
    #[arg(long, value_name = "CONTROL", value_delimiter = ',')]
    pub without: Vec<Without>,
    #[command(flatten)]
    pub boot: Boot,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    /// This process has left these namespaces for the drill's own.
    #[arg(long, hide = true)]
    pub left: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Without {
    /// The refusal of hosts and addresses that no rule names
    Hosts,
    /// Rules by method and path
    Paths,
    /// The check of what a name resolves to
    Addresses,
    /// A share's hidden files
    Hiding,
    /// A credential's tie to its own host
    Binding,
    /// The canaries
    Canaries,
    /// The limit on a collector's lag
    Lag,
}
