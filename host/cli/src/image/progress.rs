//! Shows a pull or an import on stderr: bars on a terminal, and lines anywhere else.

use casemate_images::{Meter, Progress};
use casemate_state::printable;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::note;

const SIZED: &str = "{msg:28} {wide_bar} {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12}";
const UNSIZED: &str = "{msg:28} {bytes}";

#[derive(Default)]
pub struct Steps(MultiProgress);

impl Progress for Steps {
    fn step(&self, label: &str, bytes: Option<u64>) -> Meter {
        if self.0.is_hidden() {
            let size = bytes.map(|bytes| format!(", {}", HumanBytes(bytes)));
            note(&format!("{label}{}", size.unwrap_or_default()));
            return Box::new(|_| ());
        }
        let style = ProgressStyle::with_template(if bytes.is_some() { SIZED } else { UNSIZED });
        let bar = ProgressBar::with_draw_target(bytes, indicatif::ProgressDrawTarget::hidden())
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_message(printable(label))
            .with_finish(ProgressFinish::AndClear);
        let bar = self.0.add(bar);
        bar.tick();
        Box::new(move |done| bar.set_position(done))
    }

    fn note(&self, text: &str) {
        self.0.suspend(|| note(text));
    }
}
