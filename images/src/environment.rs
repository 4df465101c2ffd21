//! The environment variables and files that name proxies, certificates and logins.

use std::env;
use std::path::PathBuf;

/// Its value in upper case, or else in lower case. An empty one counts as unset.
pub fn env_var(name: &str) -> Option<String> {
    let names = [name.to_owned(), name.to_ascii_lowercase()];
    names.into_iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

/// The files and directories that decide whom a pull trusts, and which credential helper it runs.
pub fn pull_settings() -> Vec<PathBuf> {
    let named = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter_map(env_var);
    let logins = docker_directory().map(|directory| directory.join("config.json"));
    named.map(PathBuf::from).chain(logins).chain(certificate_directories()).collect()
}

pub(crate) fn docker_directory() -> Option<PathBuf> {
    let set = env::var_os("DOCKER_CONFIG").filter(|directory| !directory.is_empty());
    set.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))
}

/// Docker's and Podman's, each with a directory for each registry.
pub(crate) fn certificate_directories() -> impl Iterator<Item = PathBuf> {
    let config = env_var("XDG_CONFIG_HOME").map(PathBuf::from);
    let config = config.or_else(|| Some(env::home_dir()?.join(".config")));
    let bases = [PathBuf::from("/etc")].into_iter().chain(config);
    let bases = bases.flat_map(|base| [base.join("docker"), base.join("containers")]);
    bases.chain(docker_directory()).map(|base| base.join("certs.d"))
}
