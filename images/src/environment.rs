//! The variables that name proxies and certificates, which pulls and the broker read alike.

/// Its value in upper case, or else in lower case. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let names = [name.to_owned(), name.to_ascii_lowercase()];
    names.into_iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}
