//! The tables `[[shares]]`.

use serde::Deserialize;
use toml::Spanned;

use super::{Parser, Result, Size, Text};
use crate::share::{self, Access, Quota, Share};

/// The most patterns in one share.
const PATTERN_LIMIT: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[shares]] table")]
pub(super) struct ShareEntry {
    host: Text,
    guest: Text,
    #[serde(default)]
    access: Access,
    #[serde(default)]
    hide: Vec<Text>,
    #[serde(default)]
    read_only: Vec<Text>,
    protect_git: Option<bool>,
    #[serde(default)]
    reveal: Vec<Text>,
    #[serde(default)]
    writable: Vec<Text>,
    undo: Option<bool>,
    #[serde(default)]
    limits: QuotaEntry,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { files = 1000 }")]
struct QuotaEntry {
    bytes_written: Option<Spanned<Size>>,
    files: Option<u32>,
    open_handles: Option<Spanned<u32>>,
    undo: Option<Spanned<Size>>,
}

impl Parser<'_> {
    pub(super) fn share(&self, spanned: &Spanned<ShareEntry>) -> Result<Share> {
        let entry = spanned.get_ref();
        let usual = Quota::default();
        let lists = [&entry.hide, &entry.read_only, &entry.reveal, &entry.writable];
        if lists.map(Vec::len).iter().sum::<usize>() > PATTERN_LIMIT {
            let message = format!("a share has at most {PATTERN_LIMIT} patterns");
            return Err(self.error(spanned.span(), message));
        }
        let QuotaEntry { bytes_written, files, open_handles, undo } = &entry.limits;
        if let Some(count) = open_handles.as_ref().filter(|n| *n.get_ref() > Quota::MOST_HANDLES) {
            let message = format!("`open_handles` is at most {}", Quota::MOST_HANDLES);
            return Err(self.error(count.span(), message));
        }
        let patterns = |list| self.values(list, str::parse);
        let host = |text: &str| match text {
            "" => Err("is not a path: write \".\" for the policy's own directory"),
            _ => Ok(text.into()),
        };
        let mut share = Share {
            source: self.place(spanned.span()),
            host: self.value(&entry.host, host)?,
            guest: self.value(&entry.guest, share::guest_path)?,
            access: entry.access,
            hide: patterns(&entry.hide)?,
            read_only: patterns(&entry.read_only)?,
            protect_git: entry.protect_git.unwrap_or(true),
            reveal: patterns(&entry.reveal)?,
            writable: patterns(&entry.writable)?,
            undo: entry.undo.unwrap_or(true),
            limits: Quota {
                bytes_written: self.size(bytes_written)?.unwrap_or(usual.bytes_written),
                files: files.unwrap_or(usual.files),
                open_handles: open_handles.as_ref().map_or(usual.open_handles, |n| *n.get_ref()),
                undo: self.size(undo)?.unwrap_or(usual.undo),
            },
        };
        share.accept_paths(&[], |_| true);
        Ok(share)
    }
}
