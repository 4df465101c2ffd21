//! Who a process runs as, by Docker's rules.

use std::fs;
use std::io;

/// A user of one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// Looks `USER[:GROUP]` up in the files of the container that this thread is in.
    pub fn find(spec: &str) -> io::Result<Self> {
        // Opening a FIFO would never end.
        let read = |path| match fs::metadata(path) {
            Ok(file) if file.is_file() => fs::read(path).unwrap_or_default(),
            _ => Vec::new(),
        };
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(read);
        Self::resolve(spec, &String::from_utf8_lossy(&passwd), &String::from_utf8_lossy(&group))
    }

    /// A number needs no entry. A group that is named replaces all of the user's own.
    fn resolve(spec: &str, passwd: &str, groups: &str) -> io::Result<Self> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let (uid, account) = look_up("user", if user.is_empty() { "0" } else { user }, passwd)?;
        let field = |index| account.get(index).copied().filter(|text: &&str| !text.is_empty());
        let home = field(5).unwrap_or("/").into();
        if !group.is_empty() {
            let (gid, _) = look_up("group", group, groups)?;
            return Ok(Self { uid, gid, groups: vec![gid], home });
        }
        let gid = field(3).and_then(number).unwrap_or(0);
        let is_member = |list: &str| list.split(',').any(|member| Some(member) == field(0));
        let others = entries(groups)
            .filter(|(id, entry)| *id != gid && entry.get(3).is_some_and(|list| is_member(list)));
        let groups = [gid].into_iter().chain(others.map(|(id, _)| id)).collect();
        Ok(Self { uid, gid, groups, home })
    }
}

/// The id, and the fields of its entry if it has one.
fn look_up<'a>(kind: &str, wanted: &str, file: &'a str) -> io::Result<(u32, Vec<&'a str>)> {
    match number(wanted) {
        Some(id) => Ok(entries(file).find(|entry| entry.0 == id).unwrap_or((id, Vec::new()))),
        None => entries(file)
            .find(|(_, entry)| entry[0] == wanted)
            .ok_or_else(|| io::Error::other(format!("the image has no {kind} {wanted:?}"))),
    }
}

fn entries(file: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    let entries = file.lines().map(|line| line.trim().split(':').collect::<Vec<_>>());
    entries.filter_map(|entry| Some((number(entry.get(2)?)?, entry)))
}

/// To the kernel the highest number means "leave it as it is", which would be root.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> Option<(u32, u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\n# note\napp:x:1000:100::/home/app:\n";
        let user = User::resolve(spec, passwd, "users:x:100:app\nvideo:x:44:x,app\nadm:x:4:\n");
        user.ok().map(|user| (user.uid, user.gid, user.groups, user.home))
    }

    #[test]
    fn names_and_numbers_mean_what_they_do_to_docker() {
        assert_eq!(resolve(""), Some((0, 0, vec![0], "/root".into())));
        assert_eq!(resolve("app"), Some((1000, 100, vec![100, 44], "/home/app".into())));
        assert_eq!(resolve("1000"), resolve("app"));
        assert_eq!(resolve("app:adm"), Some((1000, 4, vec![4], "/home/app".into())));
        assert_eq!(resolve("7"), Some((7, 0, vec![0], "/".into())));
        assert_eq!(resolve("7:8"), Some((7, 8, vec![8], "/".into())));
    }

    #[test]
    fn an_unknown_user_never_becomes_root() {
        for spec in ["nobody", "app:nogroup", "4294967295", "-1", "4294967296"] {
            assert_eq!(resolve(spec), None, "{spec}");
        }
    }
}
