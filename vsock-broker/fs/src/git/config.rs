//! Git's configuration: what the guest may see of the host's, and what the host takes of the guest's.

use std::collections::{BTreeMap, BTreeSet};

use gix_config::File;
use gix_config::file::{Metadata, init::Options};

/// The longest file, in bytes.
pub const SIZE_LIMIT: usize = 1 << 20;
/// The most values in one section. Finding each takes a pass over the others.
const SECTION_LIMIT: usize = 1000;

/// The name of a setting. The section and the key are in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// As `remote`.
    pub section: String,
    /// As `origin`.
    pub subsection: Option<Vec<u8>>,
    /// As `url`.
    pub key: String,
}

/// Each setting of a file in order, with a value.
pub type Settings = Vec<(Name, Vec<u8>)>;
/// The new values of each setting. One with none is removed.
pub type Edits = BTreeMap<Name, Vec<Vec<u8>>>;

impl Name {
    /// As `git config` takes it, but for any credentials.
    pub fn display(&self) -> String {
        let subsection =
            self.subsection.as_deref().map(|own| crate::text(&strip_userinfo(own)) + ".");
        format!("{}.{:.200}{:.100}", self.section, subsection.unwrap_or_default(), self.key)
    }
}

/// Follows no include.
pub fn parse(text: &[u8]) -> Option<Settings> {
    let mut all = Vec::new();
    for section in open(text)?.sections() {
        if section.body().num_values() > SECTION_LIMIT {
            return None;
        }
        let header = section.header();
        let mut seen = BTreeSet::new();
        let keys = section.value_names().map(|key| key.to_ascii_lowercase());
        for key in keys.filter(|key| seen.insert(key.clone())) {
            let is_implicit = section.value_implicit(&key) == Some(None);
            let values = if is_implicit { vec!["true".into()] } else { section.values(&key) };
            let name = Name {
                section: header.name().to_string().to_ascii_lowercase(),
                subsection: header.subsection_name().map(|own| own.to_vec()),
                key,
            };
            all.extend(values.into_iter().map(|value| (name.clone(), value.into())));
        }
    }
    Some(all)
}

/// The same settings, without their credentials.
pub fn without_credentials(settings: &Settings) -> Settings {
    const WORDS: [&str; 7] =
        ["token", "password", "smtppass", "secret", "apikey", "api-key", "extraheader"];
    let is_credential = |name: &Name| {
        (name.section == "credential" && name.key == "helper")
            || (name.section == "imap" && name.key == "pass")
            || WORDS.iter().any(|word| name.key.contains(word))
    };
    let strip = |(name, value): &(Name, Vec<u8>)| {
        let subsection = name.subsection.as_deref().map(strip_userinfo);
        (Name { subsection, ..name.clone() }, strip_userinfo(value))
    };
    settings.iter().filter(|(name, _)| !is_credential(name)).map(strip).collect()
}

/// A file that has these settings.
pub fn render(settings: &Settings) -> Option<Vec<u8>> {
    let mut file = File::new(Metadata::api());
    let is_same_section = |(a, _): &(Name, _), (b, _): &(Name, _)| {
        (&a.section, &a.subsection) == (&b.section, &b.subsection)
    };
    for run in settings.chunk_by(is_same_section) {
        let Name { section, subsection, .. } = &run[0].0;
        let subsection = subsection.clone().map(bstr::BString::from);
        let mut section = file.new_section(section, subsection).ok()?;
        for (name, value) in run {
            section.push(&name.key, Some(bstr::BStr::new(value))).ok()?;
        }
    }
    Some(file.to_bstring().into())
}

/// What turns `old` into `new`.
pub fn edits(old: &Settings, new: &Settings) -> Edits {
    let by_name = |settings: &Settings| {
        let mut all = Edits::new();
        settings.iter().cloned().for_each(|(name, value)| all.entry(name).or_default().push(value));
        all
    };
    let old = by_name(old);
    let mut new = by_name(new);
    for name in old.keys() {
        new.entry(name.clone()).or_default();
    }
    new.retain(|name, values| old.get(name) != Some(values));
    new
}

/// The file with these edits. Its other lines stay as they are.
pub fn edit(text: &[u8], edits: &Edits) -> Option<Vec<u8>> {
    let mut file = open(text)?;
    for (Name { section, subsection, key }, values) in edits {
        let subsection = subsection.as_deref().map(bstr::BStr::new);
        let sections = file.sections_and_ids_by_name(section).into_iter().flatten();
        let sections = sections.filter(|(own, _)| own.header().subsection_name() == subsection);
        for id in Vec::from_iter(sections.map(|(_, id)| id)) {
            let mut own = file.section_mut_by_id(id)?;
            while own.remove(key).is_some() {}
            if own.num_values() == 0 && values.is_empty() {
                file.remove_section_by_id(id);
            }
        }
        for value in values {
            let mut own = file.section_mut_or_create_new(section, subsection).ok()?;
            own.push(key, Some(bstr::BStr::new(value))).ok()?;
        }
    }
    Some(file.to_bstring().into())
}

/// Whether one of the host's repositories, which has `settings`, may take an edit. It gains no
/// remote, since an editor's periodic fetch would carry the guest's words past the broker.
pub fn is_safe_for_host(settings: &Settings, name: &Name, values: &[Vec<u8>]) -> bool {
    let is_remote = |value: &Vec<u8>| {
        let is_it = |own: &Name| own.section == "remote" && own.subsection.as_ref() == Some(value);
        value == b"." || settings.iter().any(|(own, _)| is_it(own))
    };
    // The index and the work tree are sparse for the host too.
    let is_sparse = matches!(
        (&*name.section, &*name.key),
        ("core", "sparsecheckout" | "sparsecheckoutcone")
            | ("index", "sparse")
            | ("extensions", "worktreeconfig")
    );
    is_sparse
        && name.subsection.is_none()
        && values.iter().all(|own| own == b"true" || own == b"false")
        || name.section == "branch"
            && is_safe_for_new_repository(name, values)
            && (name.key != "remote" || values.iter().all(is_remote))
}

/// Whether a repository of the guest's own may take an edit: what `init` and `clone` set.
pub fn is_safe_for_new_repository(name: &Name, values: &[Vec<u8>]) -> bool {
    let is_plain = |text: &[u8]| {
        let is_safe = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-./:@_*~^%".contains(byte);
        // With `::`, an address names a program.
        text.iter().all(is_safe)
            && !text.starts_with(b"-")
            && !text.windows(2).any(|own| own == b"::")
    };
    let is_address = |value: &Vec<u8>| {
        let scheme = str::from_utf8(value).ok().and_then(|own| Some(own.split_once("://")?.0));
        matches!(scheme, None | Some("https" | "http" | "ssh" | "git" | "file"))
    };
    let is_known = match (&*name.section, name.subsection.is_some(), &*name.key) {
        ("core", false, "repositoryformatversion" | "filemode" | "bare" | "logallrefupdates")
        | ("core", false, "symlinks" | "ignorecase" | "precomposeunicode")
        | ("extensions", false, "objectformat" | "refstorage")
        | ("remote", true, "fetch" | "tagopt" | "mirror")
        | ("branch", true, "merge" | "rebase")
        | ("submodule", _, "active") => true,
        ("remote" | "submodule", true, "url") | ("branch", true, "remote") => {
            values.iter().all(is_address)
        }
        _ => false,
    };
    is_known && name.subsection.iter().chain(values).all(|text| is_plain(text))
}

/// Whether a whole file [is safe](is_safe_for_new_repository) for a new repository. It must be as git writes it, so that
/// git cannot read it otherwise than we do.
pub fn is_harmless(text: &[u8]) -> bool {
    let Some(settings) = parse(text) else { return false };
    settings
        .iter()
        .all(|(name, value)| is_safe_for_new_repository(name, std::slice::from_ref(value)))
        && render(&settings).is_some_and(|own| own.eq_ignore_ascii_case(text))
}

fn open(text: &[u8]) -> Option<File> {
    let text = Some(text).filter(|text| text.len() <= SIZE_LIMIT)?;
    File::from_bytes_no_includes(text, Metadata::api(), Options::default()).ok()
}

/// Text without the user and password of each URL in it. SSH keeps its user, which is no secret.
pub fn strip_userinfo(text: &[u8]) -> Vec<u8> {
    let mut clean = Vec::new();
    let mut rest = text;
    while let Some(at) = rest.windows(3).position(|own| own == b"://") {
        clean.extend(&rest[..at + 3]);
        rest = &rest[at + 3..];
        let authority = rest.split(|byte| b"/ \t\n".contains(byte)).next().unwrap_or_default();
        if let Some(end) = authority.iter().rposition(|byte| *byte == b'@')
            && (!clean.ends_with(b"ssh://") || authority[..end].contains(&b':'))
        {
            rest = &rest[end + 1..];
        }
    }
    [&clean, rest].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(text: &str) -> String {
        let settings = without_credentials(&parse(text.as_bytes()).unwrap());
        String::from_utf8(render(&settings).unwrap()).unwrap()
    }

    #[test]
    fn the_guests_view_has_no_credentials() {
        let text = "\u{feff}# was https://SECRET@a.test\r\n[Remote \"o\"]\r\nURL = https://x:SECRET@a.test/r\r\n\
            pushurl = ssh://git@a.test/r\n[url \"https://SECRET@b.test/\"]\ninsteadOf = b:\n\
            [http \"https://a.test/\"]\nextraheader = AUTHORIZATION: basic SECRET\n[github]\ntoken = SECRET\n\
            [credential]\nhelper = \"!f() { echo password=SECRET; }; f\"\n[core]\nfilemode\n";
        let expected = "[remote \"o\"]\n\turl = https://a.test/r\n\tpushurl = ssh://git@a.test/r\n\
            [url \"https://b.test/\"]\n\tinsteadof = b:\n[core]\n\tfilemode = true\n";
        assert_eq!(view(text), expected);
    }

    #[test]
    fn an_edit_leaves_the_other_lines_alone() {
        let old = "# mine\n[core]\n\tbare = false\n[branch \"a\"]\n\tremote = o\n";
        let new = "[core]\nbare = false\n[branch \"b\"]\nremote = o\n";
        let edits = edits(&parse(old.as_bytes()).unwrap(), &parse(new.as_bytes()).unwrap());
        let edited = String::from_utf8(edit(old.as_bytes(), &edits).unwrap()).unwrap();
        assert_eq!(edited, old.replace("\"a\"", "\"b\""));
    }

    #[test]
    fn only_what_init_and_clone_set_is_harmless() {
        let core = "[core]\n\trepositoryformatversion = 0\n\tbare = true\n";
        assert!(is_harmless(format!("{core}[remote \"o\"]\n\turl = git@a.test:r\n").as_bytes()));
        for more in [
            "\tfsmonitor = x\n",
            "\tworktree = /home\n",
            "[include]\n\tpath = x\n",
            "[remote \"o\"]\n\turl = ext::sh\n",
            "[remote \"o\"]\n\turl = evil://a\n",
            "[remote \"o\"]\n\turl = -oProxyCommand\n",
            "[remote \"o\"]\n\tuploadpack = x\n",
            "# \\\n",
        ] {
            assert!(!is_harmless(format!("{core}{more}").as_bytes()), "{more}");
        }
    }
}
