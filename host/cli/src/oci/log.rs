//! Messages, on standard error and in the file that an orchestrator reads after a failure.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use casemate_state::printable;
use serde_json::json;

use crate::arguments::LogFormat;

static LOG: OnceLock<(Option<PathBuf>, LogFormat)> = OnceLock::new();

pub fn open(file: Option<PathBuf>, format: LogFormat) {
    LOG.get_or_init(|| (file, format));
}

pub fn write(level: &str, text: &str) {
    let text = Vec::from_iter(text.lines().map(printable)).join(" ");
    let (file, format) = LOG.get_or_init(Default::default);
    let plain = format!("casemate-oci: {text}\n");
    let entry = match format {
        LogFormat::Json => format!(
            "{}\n",
            json!({ "level": level, "msg": text, "time": jiff::Timestamp::now().to_string() })
        ),
        LogFormat::Text => plain.clone(),
    };
    if let Some(path) = file {
        let _ = File::options()
            .create(true)
            .append(true)
            .open(path)
            .and_then(|mut log| log.write_all(entry.as_bytes()));
    }
    let _ = io::stderr().write_all(if file.is_some() { plain } else { entry }.as_bytes());
}
