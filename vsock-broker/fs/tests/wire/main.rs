//! Speaks FUSE straight to the server, as a hostile kernel would. There is no jail here, so the
//! server's own logic has to hold alone.
#![allow(clippy::unwrap_used)]

mod guest;
mod host;

mod autorun;
mod git;
mod index;
mod limits;
mod messages;
mod outside;
mod patterns;
mod programs;
mod random;
mod record;
mod secrets;
mod special;
mod undo;

use rustix::io::Errno;

use guest::*;
use host::{Host, repository};
