//! Finds the files of the project that a hook or a setting's command runs.
//!
//! It reads words, and is no shell. A word counts if it names a program that exists, or stands where
//! only a program or a script could.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use casemate_shares::wellknown::is_dependency_directory;
use serde_json::Value;

use crate::{Scanner, read};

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

impl Scanner<'_> {
    /// Reads a shell script, or the commands in an agent's settings, that runs in `base`.
    pub(crate) fn follow_script(&mut self, script: &Path, base: &Path, runner: &str) {
        let Some(text) = read(script, SCRIPT_LIMIT) else { return };
        if self.scripts.len() >= COUNT_LIMIT || !self.scripts.insert((script.into(), base.into())) {
            return;
        }
        let text = String::from_utf8_lossy(&text);
        let extension = script.extension().unwrap_or_default();
        let text = text.trim_start_matches('\u{feff}');
        let first_line = text.lines().next().unwrap_or_default();
        let is_shell = if text.starts_with("#!") {
            first_line.contains("sh")
        } else {
            extension.is_empty() || extension == "sh"
        };
        let commands = match extension.to_str().unwrap_or_default() {
            "json" | "jsonc" | "code-workspace" => {
                // Of an editor's tasks, only those with `runOptions` start unasked.
                let is_tasks = script.ends_with("tasks.json") || extension == "code-workspace";
                let value = jsonc_parser::parse_to_serde_value(text, &Default::default());
                value.map(|own| commands(&own, is_tasks)).unwrap_or_default()
            }
            "yaml" | "yml" | "toml" => {
                text.lines().filter_map(setting).map(|own| format!("{own}\n")).collect()
            }
            _ if is_shell && !text.contains('\0') => text.into(),
            _ => return,
        };
        let real = script.canonicalize().unwrap_or(script.into());
        let bases = [Some(base), script.parent(), real.parent()];
        self.follow_commands(&commands, &Vec::from_iter(bases.into_iter().flatten()), runner);
    }

    /// A relative path may start in any of `bases`, of which the first is where the commands run.
    pub(crate) fn follow_commands(&mut self, text: &str, bases: &[&Path], runner: &str) {
        let commands = split(text);
        let values = commands.iter().flatten().filter_map(|word| word.rsplit('=').next());
        let pythons = values.filter(|value| value.starts_with('/') && is_python(value));
        let pythons = Vec::from_iter(pythons.map(PathBuf::from));
        for command in &commands {
            let is_variable =
                |word: &str| word.starts_with('$') && word.to_lowercase().contains("python");
            if let Some(at) = command.iter().position(|own| is_python(own) || is_variable(own)) {
                let arguments = command[at + 1..].join(" ");
                let module =
                    arguments.split_once("-m").and_then(|own| own.1.split_whitespace().next());
                // A script's own directory takes the place of the working directory.
                let is_elsewhere = command[at + 1..]
                    .iter()
                    .any(|own| own.ends_with(".py") && own.trim_start_matches("./").contains('/'));
                if module.is_some() || !is_elsewhere {
                    self.keep_modules(bases[0], &pythons, module);
                }
            }
            let mut is_run = true;
            for word in command.iter().filter(|own| !own.starts_with('-') && !own.contains('=')) {
                let name = word.rsplit('/').next().unwrap_or_default();
                let is_interpreter = INTERPRETERS.contains(&name.trim_end_matches(|c: char| {
                    name.len() > 1 && (c.is_ascii_digit() || c == '.')
                }));
                self.follow_word(word, is_run, is_run && *word != command[0], bases, runner);
                is_run = is_interpreter;
            }
        }
    }

    /// Keeps the system's programs that a script names from being shadowed in a directory of its `PATH`.
    pub(crate) fn keep_unshadowed(&mut self, script: &Path, directory: &Path) {
        let Some(text) = read(script, SCRIPT_LIMIT) else { return };
        let words = split(&String::from_utf8_lossy(&text))
            .into_iter()
            .filter_map(|own| own.into_iter().next());
        for word in words.chain(["sh".into()]).filter(|own| !own.contains('/')) {
            let mut found = ["/usr/local/bin", "/usr/bin", "/bin"]
                .iter()
                .flat_map(|own| Path::new(own).join(&word).canonicalize());
            let is_systems =
                found.any(|own| own.is_file() && !own.iter().any(|name| name == "node_modules"));
            // A package's own program is for the package manager to make and replace.
            if is_systems && !directory.join(&word).is_symlink() {
                self.protect(&directory.join(word), "git");
            }
        }
    }

    fn follow_word(
        &mut self,
        word: &str,
        is_run: bool,
        is_script: bool,
        bases: &[&Path],
        runner: &str,
    ) {
        // After a variable, as in `$(dirname "$0")/x`, it may start anywhere.
        let (rest, bases) = match word.rsplit_once('$') {
            Some((_, rest)) => (rest.split_once('/').map_or("", |own| own.1), bases),
            None => (word, &bases[..1]),
        };
        // A script that activates a virtual environment runs nothing else of it.
        let is_package =
            |name| is_dependency_directory(name) || matches!(name, ".venv" | "venv") && !is_script;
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
            if path.extension().is_some_and(|extension| extension == "py")
                && let Ok(real) = path.canonicalize()
                && let Some(directory) = real.parent()
                && !bases[0].starts_with(directory)
                && directory.starts_with(&self.share.host)
            {
                self.protect(directory, runner);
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
    let mut stack = vec![String::new()];
    let mut closed = Vec::new();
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

fn is_python(word: &str) -> bool {
    word.rsplit('/').next().is_some_and(|name| {
        name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "python"
    })
}

/// The command in a line of a hook manager's settings.
fn setting(line: &str) -> Option<&str> {
    let (key, value) = line.split_once([':', '='])?;
    matches!(key.trim_matches([' ', '-', '\t']), "entry" | "run" | "command" | "enter")
        .then_some(value)
}

/// Each `command` in a JSON file, with its `args`, as a line.
fn commands(value: &Value, is_tasks: bool) -> String {
    let own = value.get("command").filter(|_| !is_tasks || value.get("runOptions").is_some());
    let own = own.and_then(Value::as_str).map(|command| {
        let args = value.get("args").and_then(Value::as_array).into_iter().flatten();
        Vec::from_iter([command].into_iter().chain(args.filter_map(Value::as_str))).join(" ") + "\n"
    });
    let inner = value.as_object().into_iter().flat_map(|own| own.values());
    let inner = inner.chain(value.as_array().into_iter().flatten());
    own.into_iter().chain(inner.map(|own| commands(own, is_tasks))).collect()
}
