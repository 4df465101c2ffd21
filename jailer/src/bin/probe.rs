//! Tries one thing that a jail should forbid. It exits 0 if that worked and 1 if it did not.

use std::process::ExitCode;
use std::{env, fs::File};

use rustix::net::{AddressFamily, SocketType, socket};

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let worked = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["nothing"] => true,
        ["open", path] => File::open(path).is_ok(),
        ["network-socket"] => socket(AddressFamily::INET, SocketType::STREAM, None).is_ok(),
        ["unix-socket"] => socket(AddressFamily::UNIX, SocketType::STREAM, None).is_ok(),
        _ => return ExitCode::from(2),
    };
    ExitCode::from(u8::from(!worked))
}
