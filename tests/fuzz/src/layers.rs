//! An image's layers, from their compression to the disk that they become.

use casemate_images::fuzz_layers;
use tar::{Builder, EntryType, Header};

/// The first byte says what the rest is: lines that describe layers, or one layer as it is stored.
pub fn run(data: &[u8]) {
    match data {
        [b'+', lines @ ..] => {
            fuzz_layers(&Vec::from_iter(lines.split(|byte| *byte == b'\n').map(archive)));
        }
        layer => fuzz_layers(&[with_checksums(layer.to_vec())]),
    }
}

/// Each word is an entry: its type in tar, its path, and after `=` its target or its data. After
/// each `,` comes a pax record.
fn archive(line: &[u8]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for word in line.split(|byte| *byte == b' ') {
        let Some((kind, rest)) = word.split_first() else { continue };
        let mut pairs = rest.split(|byte| *byte == b',').map(|pair| {
            let mut halves = pair.splitn(2, |byte| *byte == b'=');
            (halves.next().unwrap(), halves.next().unwrap_or_default())
        });
        let (path, value) = pairs.next().unwrap();
        let (target, data) =
            if b"12".contains(kind) { (value, &[][..]) } else { (&b"."[..], value) };
        let records = pairs.filter_map(|(key, value)| Some((str::from_utf8(key).ok()?, value)));
        let records = [("path", path), ("linkpath", target)].into_iter().chain(records);
        builder.append_pax_extensions(records).unwrap();
        let mut header = Header::new_gnu();
        header.set_path("name").unwrap();
        header.set_entry_type(EntryType::new(*kind));
        header.set_mode(0o755);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A change to a header would otherwise get no further than its checksum.
fn with_checksums(mut layer: Vec<u8>) -> Vec<u8> {
    for block in layer.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    layer
}
