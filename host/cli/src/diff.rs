//! `casemate diff`.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use casemate_record::{Change, CopyDirection, Event, Kind, variant_name};
use casemate_state::{Home, printable};
use casemate_undo::{Difference, History};
use serde_json::json;

use crate::{YES, note, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate diff work
  casemate diff work --stat")]
pub struct Args {
    /// A run's name or id [default: the newest run]
    run: Option<String>,
    /// Print only how many lines of each file changed
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Print the files, each with its patch, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let directory = home.find(args.run.as_deref())?;
    let history = History::read(&directory)?;
    let no_backup = paths_without_backup(&directory, &history)?;
    if args.json {
        let with_patch = |file: Difference| {
            let mut object = json!(file);
            object["patch"] = String::from_utf8_lossy(&file.hunks).into();
            object
        };
        let files = Vec::from_iter(history.differences().map(with_patch));
        say_json(&json!({ "files": files, "not_kept": no_backup }).to_string())?;
        return Ok(YES);
    }
    // A commit makes many, and its ref says what they are.
    let mut objects = 0;
    let shown = history.differences().filter(|file| {
        let is_object = is_object(&file.host_path);
        objects += usize::from(is_object && file.kind != Kind::Directory);
        !is_object
    });
    if args.stat { say_stat(shown) } else { say_patch(shown) }?;
    if objects > 0 {
        say(&format!("# and {objects} files in git's object store, which --json lists"))?;
    }
    no_backup.iter().for_each(|path| note(&no_backup_message(path)));
    Ok(YES)
}

/// The host's paths that the guest could write to, with nothing kept.
pub fn paths_without_backup(run: &Path, history: &History) -> io::Result<Vec<String>> {
    let mut paths = Vec::new();
    for entry in casemate_record::entries(run)? {
        let (path, share) = match entry?.event {
            Event::ShareAdd { writable: true, host_path, share, .. } => (host_path, Some(share)),
            Event::CopyStart { direction: CopyDirection::Out, host_path, share, .. } => {
                (host_path, share)
            }
            _ => continue,
        };
        if !share.is_some_and(|share| history.keeps(share.into())) {
            paths.push(path);
        }
    }
    Ok(paths)
}

pub fn no_backup_message(path: &str) -> String {
    format!("nothing was kept of {path}: `casemate report` lists what changed there")
}

/// Whether it is a loose object, a pack or a directory of those, by gitrepository-layout(5).
fn is_object(path: &str) -> bool {
    let Some((_, rest)) = path.rsplit_once(".git/objects/") else { return false };
    let pack = rest.strip_prefix("pack/pack-").and_then(|own| own.split_once('.'));
    let name = match pack {
        Some((name, "pack" | "idx" | "rev" | "bitmap" | "mtimes")) => name.into(),
        _ => rest.replacen('/', "", 1),
    };
    matches!(name.len(), 2 | 40 | 64) && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn say_patch(files: impl Iterator<Item = Difference>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut top = PathBuf::new();
    for file in files {
        if file.top != top {
            top.clone_from(&file.top);
            writeln!(out, "# in {}", quoted("", top.as_os_str().as_bytes()))?;
        }
        write_file(&mut out, &file)?;
    }
    out.flush()
}

/// As git-diff(1) has it, so that `git apply` and `patch` take it.
fn write_file(out: &mut impl Write, file: &Difference) -> io::Result<()> {
    let name = &file.name;
    let old_name = file.old_name.as_ref().unwrap_or(&file.name);
    if file.edited_on_host {
        writeln!(out, "# the host has edited {} too", quoted("", name))?;
    }
    let is_plain = |mode: &Option<String>| {
        mode.as_ref().is_none_or(|own| own.starts_with("10") || own.starts_with("12"))
    };
    let modes = [&file.old_mode, &file.new_mode];
    let has_new_mode = file.change == Change::Modified && modes[0] != modes[1];
    if !modes.into_iter().all(is_plain) || file.binary && has_new_mode {
        let [old, new] = modes.map(|mode| mode.as_deref().unwrap_or("none"));
        let is_directory = file.kind == Kind::Directory;
        let kind = if is_directory { "directory".into() } else { variant_name(&file.kind) };
        writeln!(out, "# {kind} {}: mode {old} to {new}", quoted("", name))?;
    }
    let [old, new] = modes.map(|mode| mode.as_ref().filter(|_| is_plain(mode)));
    if old.is_none() && new.is_none() {
        return Ok(());
    }
    let a = quoted("a/", old_name);
    let b = quoted("b/", name);
    let from = old.map_or("/dev/null", |_| &a);
    let to = new.map_or("/dev/null", |_| &b);
    // With no header, so that the rest of the patch still applies.
    if file.binary {
        return writeln!(out, "Binary files {from} and {to} differ");
    }
    writeln!(out, "diff --git {a} {b}")?;
    match (old, new) {
        (None, Some(new)) => writeln!(out, "new file mode {new}")?,
        (Some(old), None) => writeln!(out, "deleted file mode {old}")?,
        (Some(old), Some(new)) if old != new => writeln!(out, "old mode {old}\nnew mode {new}")?,
        _ => {}
    }
    if file.old_name.is_some() {
        writeln!(out, "rename from {}\nrename to {}", quoted("", old_name), quoted("", name))?;
    }
    if !file.hunks.is_empty() {
        let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
        writeln!(out, "--- {from}{}\n+++ {to}{}", end(from), end(to))?;
    }
    file.hunks.split_inclusive(|byte| *byte == b'\n').try_for_each(|line| write_line(out, line))
}

/// Tabs and the line's end stay. All else that a terminal would act on is spelled out.
fn write_line(out: &mut impl Write, line: &[u8]) -> io::Result<()> {
    let text = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
    for chunk in text.utf8_chunks() {
        let fields = Vec::from_iter(chunk.valid().split('\t').map(printable));
        out.write_all(fields.join("\t").as_bytes())?;
        for byte in chunk.invalid() {
            // The C1 controls, to a terminal that takes bytes.
            if (0x80..0xa0).contains(byte) {
                write!(out, "\\x{byte:02x}")
            } else {
                out.write_all(&[*byte])
            }?;
        }
    }
    out.write_all(&line[text.len()..])
}

fn say_stat(files: impl Iterator<Item = Difference>) -> io::Result<()> {
    const BAR: usize = 40;
    let row = |mut file: Difference| {
        file.hunks = Vec::new();
        let from = file.old_name.as_ref().map(|own| quoted("", own) + " => ");
        (from.unwrap_or_default() + &quoted("", &file.name), file)
    };
    let rows = Vec::from_iter(files.filter(|file| file.kind != Kind::Directory).map(row));
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(80);
    let most = rows.iter().map(|(_, file)| file.insertions + file.deletions).fold(BAR, usize::max);
    for (name, Difference { insertions, deletions, binary, .. }) in &rows {
        let bar = |mark: &str, lines: usize| mark.repeat((lines * BAR).div_ceil(most));
        let bars = bar("+", *insertions) + &bar("-", *deletions);
        let count = if *binary { "Bin".into() } else { (insertions + deletions).to_string() };
        say(format!(" {name:width$} | {count:>5} {bars}").trim_end())?;
    }
    let count = |number: usize, what: &str| {
        format!("{number} {what}{}", if number == 1 { "" } else { "s" })
    };
    let insertions = count(rows.iter().map(|(_, file)| file.insertions).sum(), "insertion");
    let deletions = count(rows.iter().map(|(_, file)| file.deletions).sum(), "deletion");
    say(&format!(" {} changed, {insertions}(+), {deletions}(-)", count(rows.len(), "file")))
}

/// A name as git writes it: in quotes, with octal escapes, unless it is plain text.
fn quoted(prefix: &str, name: &[u8]) -> String {
    match str::from_utf8(name) {
        Ok(text) if printable(text) == text && !text.contains(['"', '\\']) => {
            format!("{prefix}{text}")
        }
        _ => {
            let escape = |byte: &u8| match byte {
                b'"' | b'\\' => format!("\\{}", char::from(*byte)),
                b' '..=b'~' => char::from(*byte).into(),
                _ => format!("\\{byte:03o}"),
            };
            format!("\"{prefix}{}\"", String::from_iter(name.iter().map(escape)))
        }
    }
}
