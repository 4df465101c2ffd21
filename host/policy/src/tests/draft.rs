//! Random policies, from so few words that their rules often overlap.

use std::collections::BTreeMap;

use casemate_policy::Policy;

/// SplitMix64, so that a seed means the same with any version of any library.
pub struct Rng(pub u64);

/// What most of a policy is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Theme {
    Routes,
    Paths,
    Queries,
    Bodies,
    Shares,
}

/// A policy that can be edited: each table's name, and the TOML of its keys.
#[derive(Clone)]
pub struct Draft(pub Vec<(&'static str, Table)>);

pub type Table = BTreeMap<&'static str, Field>;

#[derive(Clone)]
pub enum Field {
    One(String),
    Many(Vec<String>),
}

impl Rng {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ (mixed >> 31)) % count as u64).unwrap()
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// One of the choices that bars divide.
    pub fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        choices.split('|').nth(self.below(choices.split('|').count())).unwrap()
    }

    fn text(&mut self, choices: &str) -> Field {
        Field::One(format!("'{}'", self.pick(choices)))
    }

    fn texts(&mut self, most: usize, choices: &str) -> Field {
        self.list(most, |rng| rng.pick(choices).into())
    }

    fn list(&mut self, most: usize, make: impl Fn(&mut Self) -> String) -> Field {
        Field::Many((0..=self.below(most)).map(|_| format!("'{}'", make(self))).collect())
    }
}

impl Draft {
    pub fn new(rng: &mut Rng, theme: Theme) -> Self {
        loop {
            let mut tables = Vec::from_iter((0..=rng.below(3)).map(|_| table(rng, theme)));
            for name in ["credentials.j", "credentials.k"] {
                tables.push((name, credential(rng)));
            }
            if Self(tables.clone()).policy().is_some() {
                return Self(tables);
            }
        }
    }

    /// With one small change, so that a difference which is overlooked is the only one.
    pub fn edited(&self, rng: &mut Rng, theme: Theme) -> Self {
        loop {
            let mut tables = self.0.clone();
            let at = rng.below(self.0.len());
            let (name, fresh) = table(rng, theme);
            match rng.below(8) {
                0 => tables.insert(at, (name, fresh)),
                1 => drop(tables.remove(at)),
                2 if tables[at].0.starts_with("credentials") => tables[at].1 = credential(rng),
                _ if tables[at].0 == name => edit(rng, &mut tables[at].1, &fresh),
                _ => continue,
            }
            let draft = Self(tables);
            if !draft.0.is_empty() && draft.text() != self.text() && draft.policy().is_some() {
                return draft;
            }
        }
    }

    pub fn text(&self) -> String {
        let table = |(name, table): &(&str, Table)| {
            let line = |(key, field): (_, &Field)| match field {
                Field::One(value) => format!("{key} = {value}\n"),
                Field::Many(all) => format!("{key} = [{}]\n", all.join(", ")),
            };
            let is_single = name.contains('.') || *name == "limits";
            let head = if is_single { format!("[{name}]") } else { format!("[[{name}]]") };
            format!("{head}\n{}", String::from_iter(table.iter().map(line)))
        };
        format!("version = 1\n{}", String::from_iter(self.0.iter().map(table)))
    }

    /// The source of one table.
    pub fn source(&self, at: usize) -> String {
        format!("p:{}", 2 + self.0[..at].iter().map(|(_, own)| 1 + own.len()).sum::<usize>())
    }

    pub fn policy(&self) -> Option<Policy> {
        Policy::parse("p", self.text().as_bytes()).ok()
    }

    /// All the values of these keys, without their quotes.
    pub fn values(&self, keys: &[&str]) -> Vec<&str> {
        let fields =
            self.0.iter().flat_map(|(_, own)| own.iter().filter(|own| keys.contains(own.0)));
        let values = fields.flat_map(|(_, field)| match field {
            Field::One(value) => std::slice::from_ref(value),
            Field::Many(all) => all,
        });
        values.map(|value| value.trim_matches('\'')).collect()
    }
}

fn edit(rng: &mut Rng, table: &mut Table, fresh: &Table) {
    let keys = Vec::from_iter(table.keys().chain(fresh.keys()).copied());
    let key = keys[rng.below(keys.len())];
    match (table.get_mut(key), fresh.get(key)) {
        (Some(Field::Many(own)), Some(Field::Many(more))) if !own.is_empty() => {
            if !rng.one_in(3) {
                own.remove(rng.below(own.len()));
            }
            own.extend((!rng.one_in(3)).then(|| more[0].clone()));
        }
        (_, Some(field)) => drop(table.insert(key, field.clone())),
        (_, None) => drop(table.remove(key)),
    }
}

fn credential(rng: &mut Rng) -> Table {
    let from = rng.pick(
        "{ env = 'A' }|{ env = 'A' }|{ env = 'B' }|{ file = 'a' }|{ file = './a' }|{ command = ['a'] }",
    );
    Table::from([("from", Field::One(from.into()))])
}

fn table(rng: &mut Rng, theme: Theme) -> (&'static str, Table) {
    match theme {
        Theme::Shares => ("shares", share(rng)),
        Theme::Routes if rng.one_in(10) => ("canaries", [("host", rng.text(HOSTS))].into()),
        Theme::Routes if rng.one_in(12) => {
            let key = rng.pick("connections|requests_per_second|bytes_out");
            ("limits", [(key, Field::One(rng.pick("1|2").into()))].into())
        }
        Theme::Routes => ("egress", route(rng)),
        _ => ("egress", requests(rng, theme)),
    }
}

const HOSTS: &str =
    "a.test|b.a.test|x.a.test|*.a.test|*.a.test|**.a.test|**.a.test|*.b.a.test|**.test|10.0.0.1";

fn route(rng: &mut Rng) -> Table {
    let ports = Field::Many(rng.pick("443|443|80|80 443").split(' ').map(String::from).collect());
    let mut table = Table::from([("host", rng.text(HOSTS)), ("ports", ports)]);
    if rng.one_in(3) {
        let ranges = "10.0.0.0/8|10.0.0.0/9|10.128.0.0/9|10.0.0.1|0.0.0.0/0|11.0.0.0/8|fd00::/8|::/0|64:ff9b::/96";
        table.insert("addresses", rng.texts(2, ranges));
    } else if rng.one_in(4) {
        table.insert("connect_to", rng.text("10.0.0.1:443|10.0.0.1:80|11.0.0.1:443"));
    }
    if rng.one_in(3) {
        table.insert("protocol", rng.text("tcp"));
        return table;
    }
    let all = [
        (2, "credential", rng.text("j|k")),
        (6, "ca", rng.text("a.pem|./a.pem|b.pem")),
        (4, "allow", rng.texts(1, "* /**|GET /**|GET /a")),
        (8, "deny", rng.texts(1, "* /**|GET /a")),
    ];
    table.extend(some(rng, all));
    table
}

fn requests(rng: &mut Rng, theme: Theme) -> Table {
    let mut table = Table::from([("host", rng.text("b.a.test|b.a.test|b.a.test|*.a.test"))]);
    let rarity = if theme == Theme::Bodies { 4 } else { 1 };
    let all = [
        (2, "credential", rng.text("j|k")),
        (rarity, "allow", rng.list(3, |rng| pattern(rng, theme))),
        (2 * rarity, "deny", rng.list(2, |rng| pattern(rng, theme))),
    ];
    table.extend(some(rng, all));
    if rng.one_in(8) {
        table.remove("allow");
    }
    if theme != Theme::Bodies || rng.one_in(6) {
        return table;
    }
    let path = rng.text("/a|/a|/a|/b|/*|/a/**|/a*");
    let names = "a|b|A|ab|a*|*b|*|a.b|[^.]*";
    let methods = "a|b|a*|*|tools/*|tools/call|ping";
    let fields = "query|mutation|query a|query b|query a*|query *1|mutation a|subscription";
    let more = match rng.below(4) {
        0 => vec![
            (1, "mcp.path", path),
            (1, "mcp.tools", rng.texts(2, names)),
            (4, "mcp.methods", rng.texts(1, methods)),
            (2, "mcp.deny_tools", rng.texts(2, names)),
        ],
        1 => vec![
            (1, "jsonrpc.path", path),
            (1, "jsonrpc.methods", rng.texts(2, methods)),
            (2, "jsonrpc.tools", rng.texts(2, names)),
            (2, "jsonrpc.deny_methods", rng.texts(1, methods)),
        ],
        2 => vec![
            (1, "graphql.path", path),
            (1, "graphql.allow", rng.texts(2, fields)),
            (2, "graphql.deny", rng.texts(2, fields)),
        ],
        _ => vec![
            (1, "git.repos", rng.texts(1, "/a|/a.git|/b|/*")),
            (1, "git.push", rng.texts(2, "a|b|a/*|*|a*|refs/tags/*|refs/*")),
        ],
    };
    table.extend(some(rng, more));
    table
}

fn pattern(rng: &mut Rng, theme: Theme) -> String {
    let method = rng.pick("GET|GET|POST|*|*|HEAD");
    if theme != Theme::Paths {
        let mut query = Vec::new();
        for names in ["q|q|q|Q", "r"].into_iter().filter(|_| theme == Theme::Queries) {
            let pair = format!("{}={}", rng.pick(names), rng.pick("a|b|A|*|a*|*b|[^.]*|a.b|*.*|"));
            query.extend((!rng.one_in(1 + names.len().min(2))).then_some(pair));
        }
        let mark = if query.is_empty() { "" } else { "?" };
        return format!("{method} {}{mark}{}", rng.pick("/a|/a|/**|/*"), query.join("&"));
    }
    let segment = |rng: &mut Rng| match rng.one_in(6) {
        true => rng.pick("A||a.|a%2Fb|*.b|a*b|*a*|ß|ss|%2561|a%20|.*|a%3Bb"),
        false => rng.pick("a|a|b|*|*|**|**|a*"),
    };
    let path = Vec::from_iter((0..=rng.below(3)).map(|_| segment(rng)));
    format!("{method} /{}", path.join("/"))
}

fn share(rng: &mut Rng) -> Table {
    let globs = "a|b|/a|/b|a/b|*|a*|?|??|*.b|**/a/b|a/**|/*/b|ß|A";
    let all = [
        (1, "host", rng.text("/r|/r|/r|/r/a|/r/a|/r/A|/r/a/b|/r/b|/ra|/")),
        (1, "guest", Field::One(format!("'/g{}'", rng.below(1000)))),
        (1, "access", rng.text("read-write|read-write|read-only")),
        (3, "hide", rng.texts(2, globs)),
        (3, "read_only", rng.texts(2, globs)),
        (6, "protect_git", Field::One("false".into())),
        (10, "limits.files", Field::One(rng.pick("1|2").into())),
        (10, "limits.bytes_written", Field::One(rng.pick("1|2").into())),
        (10, "limits.open_handles", Field::One(rng.pick("1|2").into())),
    ];
    some(rng, all)
}

/// Keeps each key once in so many times.
fn some(rng: &mut Rng, all: impl IntoIterator<Item = (usize, &'static str, Field)>) -> Table {
    all.into_iter().filter(|own| rng.one_in(own.0)).map(|(_, key, field)| (key, field)).collect()
}
