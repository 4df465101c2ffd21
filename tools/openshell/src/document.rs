//! Finds the endpoints in a whole file or a fragment, and names the sections that are left out.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::endpoint::{self, ANY_BINARY, Endpoint, Entry};
use crate::report::{Report, quote};
use crate::yaml::Node;
use crate::{ImportError, settings};

/// Each endpoint is held against every other.
const ENDPOINT_LIMIT: usize = 2000;
const SECTIONS: [&str; 7] = [
    "version",
    // The name and description of a preset, which say nothing of what is allowed.
    "preset",
    "network_policies",
    "network_middlewares",
    "filesystem_policy",
    "landlock",
    "process",
];
const LEFT_OUT: [(&str, &str); 3] = [
    (
        "filesystem_policy",
        "the guest may use all of its own files, and has none of the host's without [[shares]]",
    ),
    ("landlock", "the virtual machine is what confines the guest"),
    ("process", "a policy does not choose the guest's user"),
];

pub(crate) fn read(root: &Node, report: &mut Report) -> Result<Vec<Endpoint>, ImportError> {
    let mut reader = Reader { report, endpoints: Vec::new() };
    match root.list() {
        Some(items) if !items.is_empty() => items.iter().try_for_each(|item| reader.part(item))?,
        _ if root.has_any(&SECTIONS) => reader.sections(root)?,
        _ => reader.part(root)?,
    }
    Ok(reader.endpoints)
}

struct Reader<'a> {
    report: &'a mut Report,
    endpoints: Vec<Endpoint>,
}

impl Reader<'_> {
    fn sections(&mut self, root: &Node) -> Result<(), ImportError> {
        if let Some(version) = root.get("version").filter(|own| own.text() != Some("1")) {
            return Err(self.report.error(version.line, "only `version: 1` can be converted"));
        }
        if let Some((key, value)) = root.unknown(&SECTIONS) {
            let key = quote(key);
            let known = SECTIONS.join(", ");
            let message = format!("the unknown key {key} could limit any rule: expected {known}");
            return Err(self.report.error(value.line, &message));
        }
        for (key, why) in LEFT_OUT {
            if let Some(section) = root.get(key) {
                self.report.note(section.line, format!("`{key}` is left out: {why}"));
            }
        }
        for (name, middleware) in self.pairs(root.get("network_middlewares"))? {
            let why = "requests pass without its checks and changes";
            let message = format!("the middleware {} is left out: {why}", quote(name));
            self.report.note(middleware.line, message);
        }
        self.entries(root.get("network_policies"))
    }

    /// A fragment from within `network_policies`.
    fn part(&mut self, node: &Node) -> Result<(), ImportError> {
        let is_entry = |node: &Node| node.has_any(&["endpoints", "binaries"]);
        if is_entry(node) {
            self.entry(node.text_of("name"), node)
        } else if node.map().is_some_and(|all| all.iter().any(|(_, own)| is_entry(own))) {
            self.entries(Some(node))
        } else if node.has_any(&endpoint::keys()) {
            self.bare(node.line);
            self.endpoint(node, &Rc::new(Entry::for_any_binary()))
        } else {
            let message = "this is neither an OpenShell policy, nor its entries or endpoints";
            Err(self.report.error(node.line, message))
        }
    }

    fn entries(&mut self, node: Option<&Node>) -> Result<(), ImportError> {
        self.pairs(node)?.iter().try_for_each(|(name, entry)| self.entry(Some(name), entry))
    }

    fn entry(&mut self, name: Option<&str>, node: &Node) -> Result<(), ImportError> {
        self.pairs(Some(node))?;
        let mut entry = match node.get("binaries") {
            None => {
                self.bare(node.line);
                Entry::for_any_binary()
            }
            Some(list) => Entry { binaries: self.binaries(list)?, ..Entry::default() },
        };
        entry.name = name.map(quote);
        if let Some((key, value)) = node.unknown(&["name", "endpoints", "binaries"]) {
            let why = format!("the unknown key {} could limit them", quote(key));
            self.report.note(value.line, format!("the entry's endpoints are left out: {why}"));
            entry.is_doubtful = true;
        }
        let entry = Rc::new(entry);
        self.items(node.get("endpoints"))?.iter().try_for_each(|own| self.endpoint(own, &entry))
    }

    fn binaries(&mut self, list: &Node) -> Result<BTreeSet<String>, ImportError> {
        let path = |item: &Node| {
            let path = item.text_of("path").or(item.text()).filter(|path| !path.is_empty());
            path.map(String::from).ok_or_else(|| self.report.error(item.line, "expected a `path`"))
        };
        let paths = self.items(Some(list))?.iter().map(path).collect::<Result<BTreeSet<_>, _>>()?;
        let message = match paths.first() {
            _ if paths.contains(ANY_BINARY) => return Ok(paths),
            None => "the entry lists no binaries, so it allows no program anything: its rules are \
                     written as comments, and would cover the whole sandbox"
                .into(),
            Some(first) => {
                let more = (paths.len() > 1).then(|| format!(" and {} more", paths.len() - 1));
                let only = quote(first) + &more.unwrap_or_default();
                format!("the rule now covers the whole sandbox, not only {only}")
            }
        };
        self.report.note(list.line, message);
        Ok(paths)
    }

    fn bare(&mut self, line: usize) {
        let message = "no `binaries` are given, which OpenShell may take to match no program: \
                       here the rules cover the whole sandbox";
        self.report.note_once(line, message);
    }

    fn endpoint(&mut self, node: &Node, entry: &Rc<Entry>) -> Result<(), ImportError> {
        if node.map().is_none() {
            return Err(self.report.error(node.line, "expected an endpoint, with a host and port"));
        }
        if self.endpoints.len() >= ENDPOINT_LIMIT {
            let message = format!("at most {ENDPOINT_LIMIT} endpoints can be converted");
            return Err(self.report.error(node.line, &message));
        }
        let mut endpoint = Endpoint::read(node, entry, self.report)?;
        settings::note(node, &endpoint, self.report);
        self.endpoints.extend(endpoint.split_blocked(self.report));
        self.endpoints.push(endpoint);
        Ok(())
    }

    fn pairs<'n>(&self, node: Option<&'n Node>) -> Result<&'n [(String, Node)], ImportError> {
        let Some(node) = node.filter(|node| !node.is_null()) else { return Ok(&[]) };
        node.map().ok_or_else(|| self.report.error(node.line, "expected keys and values"))
    }

    fn items<'n>(&self, node: Option<&'n Node>) -> Result<&'n [Node], ImportError> {
        let Some(node) = node.filter(|node| !node.is_null()) else { return Ok(&[]) };
        node.list().ok_or_else(|| self.report.error(node.line, "expected a list"))
    }
}
