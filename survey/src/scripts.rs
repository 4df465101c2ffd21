//! Finds the files of the project that a hook or a setting's command runs.
//!
//! It reads words, and is no shell. A word counts if it names a program that exists, or stands where
//! only a program or a script could.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use casemate_shares::wellknown::is_dependency_directory;
use serde_json::Value;

use crate::{Surveyor, read};

/// How much of a script is read.
const SCRIPT_LIMIT: usize = 256 << 10;
/// The most scripts that are read for one share.
const COUNT_LIMIT: usize = 2000;
/// Each runs the first of its arguments that is no flag.
#[rustfmt::skip]
const INTERPRETERS: [&str; 21] = [
    ".", "source", "source_env", "exec", "sh", "bash", "dash", "zsh", "python", "node", "deno", "bun",
    "tsx", "ts-node", "ruby", "perl", "php", "awk", "sed", "jq", "run",
];

impl Surveyor<'_> {
    /// Reads a shell script, or the commands in an agent's settings, that runs in `base`.
    pub(crate) fn follow_script(&mut self, script: &Path, base: &Path, runner: &str) {
        let Some(text) = read(script, SCRIPT_LIMIT) else { return };
        if self.scripts.len() >= COUNT_LIMIT || !self.scripts.insert((script.into(), base.into())) {
            return;
        }
        let (text, extension) =
            (String::from_utf8_lossy(&text), script.extension().unwrap_or_default());
        let text = text.trim_start_matches('\u{feff}');
        let first_line = text.lines().next().unwrap_or_default();
        let is_shell = if text.starts_with("#!") {
            first_line.contains("sh")
        } else {
            extension.is_empty() || extension == "sh"
        };
        let commands = match extension == "json" && !script.ends_with("tasks.json") {
            true => serde_json::from_str(text).map(|own| commands(&own)).unwrap_or_default(),
            false if is_shell && !text.contains('\0') => text.into(),
            false => return,
        };
        let real = script.canonicalize().unwrap_or(script.into());
        let bases = [Some(base), script.parent(), real.parent()];
        self.follow_commands(&commands, &Vec::from_iter(bases.into_iter().flatten()), runner);
    }

    /// A relative path may start in any of `bases`, of which the first is where the commands run.
    pub(crate) fn follow_commands(&mut self, text: &str, bases: &[&Path], runner: &str) {
        for command in split(text) {
            let mut is_run = true;
            for word in command.iter().filter(|own| !own.starts_with('-') && !own.contains('=')) {
                let name = word.rsplit('/').next().unwrap_or_default();
                let is_interpreter = INTERPRETERS.contains(&name.trim_end_matches(|c: char| {
                    name.len() > 1 && (c.is_ascii_digit() || c == '.')
                }));
                self.follow_word(word, (is_run, is_run && *word != command[0]), bases, runner);
                is_run = is_interpreter;
            }
        }
    }

    /// Keeps the system's programs that a script names from being shadowed in a directory of its `PATH`.
    pub(crate) fn keep_unshadowed(&mut self, script: &Path, directory: &Path) {
        let Some(text) = read(script, SCRIPT_LIMIT) else { return };
        let words = split(&String::from_utf8_lossy(&text)).into_iter().flatten();
        for word in words.chain(["sh".into()]).filter(|own| !own.contains('/')) {
            let is_systems = ["/usr/local/bin", "/usr/bin", "/bin"]
                .iter()
                .any(|own| Path::new(own).join(&word).is_file());
            // A package's own program is for the package manager to replace.
            if is_systems && !directory.join(&word).is_symlink() {
                self.protect(&directory.join(word), "git");
            }
        }
    }

    fn follow_word(
        &mut self,
        word: &str,
        (is_run, is_script): (bool, bool),
        bases: &[&Path],
        runner: &str,
    ) {
        // After a variable, as in `$(dirname "$0")/x`, it may start anywhere.
        let (rest, bases) = match word.rsplit_once('$') {
            Some((_, rest)) => (rest.split_once('/').map_or("", |own| own.1), bases),
            None => (word, &bases[..1]),
        };
        let is_package = |name| is_dependency_directory(name) || matches!(name, ".venv" | "venv");
        if rest.is_empty() || rest.ends_with('/') || rest.split('/').any(is_package) {
            return;
        }
        let rest = self.expand(rest.as_bytes());
        for path in bases.iter().map(|base| base.join(&rest)) {
            let is_program = match path.metadata() {
                Ok(found) => {
                    found.is_file()
                        && (is_script
                            || word.contains('/')
                                && (is_run || found.permissions().mode() & 0o111 != 0))
                }
                Err(_) => is_run && word.contains('/') || is_script && path.extension().is_some(),
            };
            if !is_program {
                continue;
            }
            self.protect(&path, runner);
            // Python imports from a script's directory before anywhere else.
            let directory =
                path.canonicalize().ok().and_then(|own| own.parent().map(PathBuf::from));
            let directory = directory
                .filter(|own| !bases[0].starts_with(own) && own.starts_with(&self.share.host));
            if let Some(directory) =
                directory.filter(|_| path.extension().is_some_and(|own| own == "py"))
            {
                self.protect(&directory, runner);
            }
            if path.starts_with(&self.share.host) {
                self.follow_script(&path, bases[0], runner);
            }
        }
    }
}

/// The words of each command. A substitution stands as `$` in its word, and is a command of its own.
fn split(text: &str) -> Vec<Vec<String>> {
    const KEYWORDS: [&str; 10] =
        ["if", "then", "else", "elif", "do", "while", "until", "!", "{", "env"];
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let (mut stack, mut closed) = (vec![String::new()], Vec::new());
    for c in lines.flat_map(|line| line.chars().chain(['\n'])) {
        match c {
            '(' => stack.push(String::new()),
            ')' if stack.len() > 1 => closed.extend(stack.pop()),
            '"' | '\'' => {}
            c => stack.last_mut().into_iter().for_each(|own| own.push(c)),
        }
    }
    let commands =
        stack.iter().chain(&closed).flat_map(|own| own.split(['\n', ';', '&', '|', '`', ')']));
    let words = |command: &str| {
        // What follows a redirection is written, not run.
        let words = command.split('>').next().unwrap_or_default().split_whitespace();
        words.skip_while(|own| KEYWORDS.contains(own)).map(String::from).collect()
    };
    commands.map(words).collect()
}

/// Each `command` in a JSON file, with its `args`, as a line.
fn commands(value: &Value) -> String {
    let own = value.get("command").and_then(Value::as_str).map(|command| {
        let args = value
            .get("args")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        Vec::from_iter([command].into_iter().chain(args)).join(" ") + "\n"
    });
    let inner = value
        .as_object()
        .into_iter()
        .flat_map(|own| own.values())
        .chain(value.as_array().into_iter().flatten());
    own.into_iter().chain(inner.map(commands)).collect()
}
