//! `casemate logs`.

use std::io::{self, ErrorKind, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use casemate_protocol::control::Stream;
use casemate_state::{Home, OutputReader, Piece, is_running};
use serde_json::json;

use crate::{YES, note, say_json};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate logs --follow --tail 20 work")]
pub struct Args {
    /// The sandbox's name or id [default: the newest]
    run: Option<String>,
    /// Go on until the sandbox ends
    #[arg(short, long)]
    follow: bool,
    /// Start this many lines from the end
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<usize>,
    /// Print each piece of output as a line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let directory = home.find(args.run.as_deref())?;
    let mut reader = OutputReader::new(&directory);
    let mut tail = args.tail;
    let mut printer = Printer { json: args.json, unfinished: Default::default() };
    loop {
        // Asked first, so that nothing written before the end is missed.
        let goes_on = is_running(&directory);
        let mut pieces = match reader.read() {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(error).context("cannot read the sandbox's output");
            }
            Err(_) if !goes_on => {
                bail!("no output is kept for it: it was removed, or its command never started")
            }
            pieces => pieces.unwrap_or_default(),
        };
        if let Some(lines) = tail.take() {
            pieces = last_lines(pieces, lines);
        } else if reader.has_gap {
            note("some output is missing here: only the latest is kept");
        }
        reader.has_gap = false;
        pieces.into_iter().try_for_each(|piece| printer.print(piece))?;
        if !(args.follow && goes_on) {
            return Ok(YES);
        }
        thread::sleep(Duration::from_millis(50));
    }
}

struct Printer {
    json: bool,
    /// For JSON, the start of a character that each stream's last piece cut in two.
    unfinished: [Vec<u8>; 2],
}

impl Printer {
    fn print(&mut self, (stream, bytes): Piece) -> io::Result<()> {
        let is_error = stream == Stream::Stderr;
        if !self.json {
            let to: &mut dyn Write = if is_error { &mut io::stderr() } else { &mut io::stdout() };
            return to.write_all(&bytes).and_then(|()| to.flush());
        }
        let unfinished = &mut self.unfinished[usize::from(is_error)];
        let mut bytes = [std::mem::take(unfinished), bytes].concat();
        let cut = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        *unfinished = bytes.split_off(bytes.len() - cut);
        let stream = if is_error { "stderr" } else { "stdout" };
        let text = String::from_utf8_lossy(&bytes);
        say_json(&json!({ "stream": stream, "text": text }).to_string())
    }
}

fn last_lines(mut pieces: Vec<Piece>, lines: usize) -> Vec<Piece> {
    let backwards = pieces.iter().enumerate().rev().flat_map(|(piece, (_, bytes))| {
        bytes.iter().enumerate().rev().map(move |(offset, byte)| (piece, offset, *byte))
    });
    // The last byte ends a line, whatever it is.
    let mut ends =
        backwards.enumerate().filter(|(distance, (.., byte))| *distance == 0 || *byte == b'\n');
    if let Some((_, (piece, offset, _))) = ends.nth(lines) {
        pieces.drain(..piece);
        pieces[0].1.drain(..=offset);
        pieces.retain(|(_, bytes)| !bytes.is_empty());
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_counted_across_pieces() {
        let tail = |pieces: &[&str], lines| {
            let pieces =
                pieces.iter().map(|text| (Stream::Stdout, text.as_bytes().into())).collect();
            let bytes = last_lines(pieces, lines).into_iter().flat_map(|piece| piece.1);
            String::from_utf8(bytes.collect()).unwrap()
        };
        let tails = [0, 1, 2, 9].map(|lines| tail(&["one\ntw", "o\n", "three\n"], lines));
        assert_eq!(tails, ["", "three\n", "two\nthree\n", "one\ntwo\nthree\n"]);
        assert_eq!(tail(&["one\ntwo"], 1), "two");
    }
}
