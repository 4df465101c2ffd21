//! Real programs at work in a share. The host's own programs then judge what they left.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;

use casemate_tests::{Running, User, is_root, setting};

/// Who owns the directory when the tests run as root, so that a file made as root would show.
const OWNER: u32 = 4321;
const GIT: &str = "export GIT_CONFIG_GLOBAL=/dev/null EMAIL=a@a.test \
                   GIT_AUTHOR_NAME=a GIT_COMMITTER_NAME=a";

/// A directory of the host, which guests see as `/work`.
struct Directory {
    user: User,
    uid: u32,
    gid: u32,
}

impl Directory {
    fn new() -> Self {
        let user = User::new();
        let path = user.path("directory");
        fs::create_dir(&path).unwrap();
        if is_root() {
            chown(&path, Some(OWNER), Some(OWNER)).unwrap();
        }
        let metadata = path.metadata().unwrap();
        Self { user, uid: metadata.uid(), gid: metadata.gid() }
    }

    /// Runs a script that must succeed in a new sandbox. All that it leaves must be the owner's.
    #[track_caller]
    fn guest(&self, script: &str) -> String {
        let image = setting("CASEMATE_TEST_IMAGE");
        let mut run = self.user.command(&["run", "--image", &image, "--pull", "never"]);
        run.args(["--share", "directory:/work", "-w", "/work", "--", "sh", "-ec", script]);
        let output = Running::start(&mut run).finish().text(0);
        assert_eq!(self.host(&format!("find . ! -uid {} -o ! -gid {}", self.uid, self.gid)), "");
        output
    }

    /// Runs a script that must succeed in the directory, as its owner.
    #[track_caller]
    fn host(&self, script: &str) -> String {
        let mut sh = self.user.command_of(Path::new("/bin/sh"), &["-ec", script]);
        sh.current_dir(self.user.path("directory")).uid(self.uid).gid(self.gid);
        Running::start(sh.env_clear().env("PATH", "/usr/bin:/bin")).finish().text(0)
    }
}

/// The host's repository has its hooks and config protected, and the guest's clone has not.
#[test]
fn git_works_in_the_hosts_repository_and_in_a_clone_of_it() {
    let directory = Directory::new();
    directory.host(&format!(
        "{GIT}
        git init -q --initial-branch main origin
        cd origin
        mkdir src
        seq 20000 >src/numbers
        ln -s src/numbers link
        git add .
        git commit -qm start"
    ));
    let head = directory.guest(&format!(
        "{GIT}
        git clone -q --template= origin clone
        cd clone
        git checkout -qb work
        git mv src lib
        echo more >>lib/numbers
        chmod +x lib/numbers
        git commit -qam clone
        git checkout -q main
        test ! -e lib
        git push -q origin work
        cd ../origin
        git checkout -q work
        ln -sf lib/numbers link
        git commit -qam origin
        git gc -q
        git rev-parse HEAD"
    ));
    for (repository, log) in [("origin", "origin\nclone\nstart\n"), ("clone", "clone\nstart\n")] {
        let git = |args| directory.host(&format!("git -C {repository} {args} 2>&1"));
        assert_eq!(git("fsck --full --strict"), "");
        assert_eq!(git("status --porcelain"), "");
        assert_eq!(git("log --format=%s work"), log);
    }
    assert_eq!(directory.host("git -C origin count-objects"), "0 objects, 0 kilobytes\n");
    assert_eq!(directory.host("git -C origin rev-parse HEAD"), head);
    assert_eq!(directory.host("test -x origin/link; tail -n2 origin/link"), "20000\nmore\n");
}

#[test]
fn sqlite_in_wal_mode_loses_no_row_of_two_writers() {
    let directory = Directory::new();
    let writers = include_str!("guest/writers.py");
    assert_eq!(directory.guest(&format!("python3 - <<'END'\n{writers}END")), "wal\n");
    let check = r#"test -s log.db-wal
        python3 -c 'import sqlite3, sys
for query in sys.argv[1:]: print(*sqlite3.connect("log.db").execute(query))' \
            'PRAGMA integrity_check' 'SELECT writer, count(*) FROM log GROUP BY 1 ORDER BY 1'"#;
    assert_eq!(directory.host(check), "('ok',)\n('child', 40) ('parent', 40)\n");
}

/// The image's Python is at the same path as the host's, so the environment works on both.
#[test]
fn a_virtual_environment_imports_its_own_module() {
    let directory = Directory::new();
    let script = r#"python3 -m venv --without-pip env
        . env/bin/activate
        cd env/lib/python3*/site-packages
        echo 'import sys; print(sys.prefix.split("/")[-1])' >greeting.py
        cd /
        python -c 'import greeting'"#;
    assert_eq!(directory.guest(script), "env\n");
    let script = "test -s env/lib/python3*/site-packages/__pycache__/greeting.*.pyc
        env/bin/python -c 'import greeting'";
    assert_eq!(directory.host(script), "env\n");
}

/// pip unpacks and compiles its own wheel. The host checks each file against the hash in that.
#[test]
fn pip_installs_itself_into_a_virtual_environment() {
    let directory = Directory::new();
    directory.guest("python3 -m venv env");
    let check = r#"env/bin/python -m pip check
        env/bin/python -c 'import base64, hashlib, importlib.metadata
files = [file for file in importlib.metadata.files("pip") if file.hash]
digest = lambda file: base64.urlsafe_b64encode(hashlib.sha256(file.read_binary()).digest())
print(len(files) > 100, [file for file in files if digest(file)[:-1].decode() != file.hash.value])'"#;
    assert_eq!(directory.host(check), "No broken requirements found.\nTrue []\n");
}

/// The sources are dated in the past, so that no outcome depends on how the two clocks agree.
#[test]
fn make_builds_a_c_program_that_runs_in_the_guest_and_on_the_host() {
    let directory = Directory::new();
    directory.host(
        r#"echo 'char *answer(void) { return "42"; }' >answer.c
        echo '#include <stdio.h>
            char *answer(void);
            int main(void) { puts(answer()); }' >main.c
        printf 'main: main.o libanswer.a\nlibanswer.a: answer.o\n\tar rcs $@ $^\n' >Makefile
        touch --date 2020-01-01 *"#,
    );
    let script = "TMPDIR=/work make --silent --jobs 2
        ./main
        make --question
        touch --date 2019-01-01 answer.o
        make --question || echo stale";
    assert_eq!(directory.guest(script), "42\nstale\n");
    let left = "Makefile\nanswer.c\nanswer.o\nlibanswer.a\nmain\nmain.c\nmain.o\n";
    assert_eq!(directory.host("./main; ls -A"), format!("42\n{left}"));
}

#[test]
fn python_cannot_empty_a_program_that_is_running() {
    let script = "cp /bin/sleep nap; python3 -c 'import os, subprocess
nap = subprocess.Popen([\"./nap\", \"999\"])
try: os.open(\"nap\", os.O_RDONLY | os.O_TRUNC)
except OSError as error: print(error.strerror)
nap.kill()'; cmp /bin/sleep nap";
    assert_eq!(Directory::new().guest(script).trim_end(), "Text file busy");
}

#[test]
fn pjdfstest_fails_only_the_cases_that_its_page_explains() {
    let page = include_str!("../../docs/internals/development.md");
    let settings = include_str!("guest/pjdfstest.toml");
    let report = Directory::new().guest(&format!(
        "PATH=$PATH:/opt/pjdfstest/bin
        cat >/tmp/settings <<'END'\n{settings}END
        pjdfstest --version
        pjdfstest --configuration-file /tmp/settings --secondary-fs /tmp || test $? = 1"
    ));
    let cases = |outcome| -> BTreeSet<_> {
        report.lines().filter_map(|line| line.strip_suffix(outcome)).map(str::trim).collect()
    };
    let passed = cases(" ok");
    let failed = cases(" FAILED");
    let skipped = cases(" skipped");
    assert!(report.contains("\nSummary: "), "it stopped early:\n{report}");

    let expected = include_str!("guest/pjdfstest-failures.txt");
    let listed: BTreeSet<_> = expected.lines().filter(|line| !line.starts_with('#')).collect();
    let new = &failed - &listed;
    let stale = &listed - &failed;
    assert!(new.is_empty() && stale.is_empty(), "{report}\nnew: {new:#?}\nstale: {stale:#?}");

    let version = report.lines().next().unwrap();
    let counts = format!("| {} | {} | {} |", passed.len(), failed.len(), skipped.len());
    for fact in [version, &counts] {
        assert!(
            page.contains(fact),
            "{report}\ndocs/internals/development.md does not say: {fact}"
        );
    }
}
