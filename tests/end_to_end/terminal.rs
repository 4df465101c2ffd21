//! An interactive shell, under a real terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use casemate_tests::{Running, User, setting};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

struct Terminal {
    keyboard: File,
    running: Running,
}

impl Terminal {
    /// Runs `casemate` as a terminal's foreground job, which its keys and size changes signal.
    fn open(user: &User, args: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        resize(&keyboard, 30, 100);
        let side = || pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let program = setting("CASEMATE_TEST_PROGRAM");
        let mut command =
            user.command_of(Path::new("setsid"), &[&["--ctty", &program], args].concat());
        let running = Running::start(command.stdin(side()).stdout(side()).stderr(side()));
        Self { keyboard, running }
    }

    /// Types, and reads until the screen shows `expected`.
    #[track_caller]
    fn expect(&mut self, keys: &str, expected: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let mut screen = Vec::new();
        let mut byte = [0];
        while !screen.ends_with(expected.as_bytes()) {
            let read = self.keyboard.read_exact(&mut byte);
            assert!(read.is_ok(), "no {expected:?} in {:?}", String::from_utf8_lossy(&screen));
            screen.push(byte[0]);
        }
    }

    fn use_a_shell(mut self) {
        self.expect("", "# ");
        assert!(!self.is_cooked());
        self.expect("echo $TERM $(tty) $(stty size)\r", "xterm /dev/pts/");
        self.expect("", " 30 100\r\n");
        resize(&self.keyboard, 41, 133);
        self.expect("until stty size | grep 41; do sleep 0.1; done\r", "41 133\r\n");
        self.expect("sh -c 'echo $((6*7)); exec sleep 9999'\r", "42\r\n");
        self.expect("\x03", "# ");
        self.expect("echo status $?\r", "status 130\r\n");
        self.keyboard.write_all(b"exit 9\r").unwrap();
        assert_eq!(self.running.child.wait().unwrap().code(), Some(9));
        assert!(self.is_cooked());
    }

    /// Closes it once the screen shows `ready`, and gives the exit code.
    fn close(mut self) -> Option<i32> {
        self.expect("", "ready");
        drop(self.keyboard);
        self.running.child.wait().unwrap().code()
    }

    fn is_cooked(&self) -> bool {
        let modes = termios::tcgetattr(&self.keyboard).unwrap().local_modes;
        modes.contains(LocalModes::ICANON | LocalModes::ECHO)
    }
}

fn resize(terminal: &File, ws_row: u16, ws_col: u16) {
    termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
}

#[test]
fn run_gives_a_shell_with_job_control_and_resizing_and_restores_the_terminal() {
    Terminal::open(&User::new(), &["run", "-it"]).use_a_shell();
}

#[test]
fn so_does_exec_beside_a_detached_shell_that_waits_for_input() {
    let user = User::new();
    user.casemate(&["run", "-dit", "--name", "box"]).text(0);
    Terminal::open(&user, &["exec", "-it", "box", "sh"]).use_a_shell();
    assert_eq!(user.exec(&["-t"], "test -t 1 && echo yes >&2").text(0), "yes\r\n");
    let prompt = "exec </dev/null >/dev/null 2>&1; sleep 1; echo password >/dev/tty";
    assert_eq!(user.exec(&["-t"], prompt).text(0), "password\r\n");
    assert_eq!(user.summary()["state"], "running");
}

#[test]
fn a_closed_terminal_is_one_sighup_and_time_to_save_also_for_the_job_of_a_shell() {
    let user = User::new();
    user.mkdir("out");
    user.start_sandbox(&["--share", "out:/out"]);
    // It goes on printing, and takes its time.
    let job = "trap 'echo bye; sleep 1; echo saved >>/out/file; sleep 1; exit 3' HUP
        while :; do echo ready; sleep 0.1; done";
    let shell = "sh -c \"$0\"; exit";
    for (flags, script, code) in [
        ("run -it --share out:/out", job, 3),
        ("run --share out:/out", job, 3),
        ("exec -it box", job, 3),
        ("run -it --share out:/out", shell, 129),
    ] {
        let args = Vec::from_iter(flags.split(' ').chain(["sh", "-c", script, job]));
        assert_eq!(Terminal::open(&user, &args).close(), Some(code), "{flags}");
        assert_eq!(user.read("out/file"), "saved\n", "{flags}");
        fs::remove_file(user.path("out/file")).unwrap();
    }
}

#[test]
fn a_command_that_ignores_the_hang_up_does_not_outlive_its_terminal_for_long() {
    let user = User::new();
    let script = "trap '' HUP; echo ready; sleep 9999";
    assert_eq!(Terminal::open(&user, &["run", "-it", "sh", "-c", script]).close(), Some(129));
    user.assert_ended("interrupted");
}
