//! One sandbox, one allowed request, one refused, and the record of both.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::setup::{Casemate, as_root};
use crate::{checkout, run_checked, say};

/// Where examples/demo.toml sends allowed.test.
const SERVER: &str = "127.0.0.1:18080";
const PAGE: &str = "Hello from allowed.test\n";
const SCRIPT: &str = "wget -qO- http://allowed.test/; wget -qO- http://other.test/";

pub fn run(casemate: &Casemate) -> Result<()> {
    let server = TcpListener::bind(SERVER).with_context(|| format!("cannot listen on {SERVER}"))?;
    thread::spawn(move || server.incoming().flatten().for_each(|client| drop(answer(&client))));

    // Ubuntu from 24.04 on keeps user namespaces from ordinary users.
    let needs_root = casemate
        .check("jail.vmm")
        .inspect_err(|why| say(&format!("{why}\nTrying as root.")))
        .is_err();
    let command = |args: &[&str], shown: &str| {
        println!("\n$ casemate {shown}");
        let mut command = if needs_root { as_root() } else { Command::new("env") };
        command.arg(&casemate.program).args(args).current_dir(checkout());
        command
    };
    let args = ["run", "--policy", "examples/demo.toml", "--", "sh", "-c", SCRIPT];
    let mut run = command(&args, &format!("{} '{SCRIPT}'", args[..6].join(" ")));
    let mut run = run.stdout(std::process::Stdio::piped()).spawn()?;
    let mut page = String::new();
    for line in BufReader::new(run.stdout.take().context("no pipe")?).lines() {
        let line = line? + "\n";
        print!("{line}");
        page += &line;
    }
    let status = run.wait()?;
    ensure!(
        page == PAGE && status.code() == Some(1),
        "the sandbox did not do as expected ({status})"
    );
    println!("(exit code 1, from the second wget)");

    run_checked(&mut command(&["events"], "events"))?;
    run_checked(&mut command(&["verify"], "verify"))?;
    println!("\nThe command is {}", casemate.program.display());
    Ok(())
}

fn answer(mut client: &TcpStream) -> io::Result<()> {
    BufReader::new(client).lines().map_while(Result::ok).find(String::is_empty);
    write!(
        client,
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{PAGE}",
        PAGE.len()
    )
}
