//! What a client sends on a sandbox's control socket.

use std::time::{Duration, Instant};

use casemate_control::{Call, Request, Seconds, Update};
use casemate_policy::share::Guard;
use casemate_protocol::frame;

use crate::{frames, round_trip};

/// The input is [`frames`]: a call and then updates, which are read as the supervisor reads them.
pub fn run(data: &[u8]) {
    let stream = &mut &frames(data)[..];
    let Ok(Some(mut call)) = frame::read::<Call>(&mut *stream) else { return };
    match &mut call.request {
        Request::Exec { process } => process.timeout.iter_mut().for_each(check_time),
        Request::Stop { grace } => check_time(grace),
        Request::Share { share } => drop(Guard::new(share, &[], &[])),
        Request::SetPolicy { file, .. } => drop(file.parse()),
        _ => {}
    }
    round_trip(&call);
    while let Ok(Some(update)) = frame::read::<Update>(&mut *stream) {
        round_trip(&update);
    }
}

/// It must give a deadline. It is then cut to whole seconds, since JSON may round a fraction.
fn check_time(Seconds(time): &mut Seconds) {
    assert!(Instant::now().checked_add(*time).is_some());
    *time = Duration::from_secs(time.as_secs());
}
