//! OCI layouts for skopeo to push and for umoci to unpack.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::user::{must, scratch};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Bytes that do not compress.
pub fn noise(seed: &str, size: usize) -> Vec<u8> {
    (0..).flat_map(|block: u32| Sha256::digest(format!("{seed}{block}"))).take(size).collect()
}

pub struct Layout(tempfile::TempDir);

impl Layout {
    pub fn new() -> Self {
        let layout = Self(scratch());
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        layout
    }

    pub fn of(layers: &[Vec<u8>]) -> Self {
        let layout = Self::new();
        layout.name(layout.image(layers, "amd64"));
        layout
    }

    /// Three layers, each one file of 200,000 bytes.
    pub fn sample(seed: &str) -> Self {
        Self::of(&["a", "b", "c"].map(|name| {
            let mut builder = tar::Builder::new(Vec::new());
            let mut header = tar::Header::new_gnu();
            header.set_size(200_000);
            header.set_mode(0o644);
            builder
                .append_data(&mut header, name, &noise(&format!("{seed}{name}"), 200_000)[..])
                .unwrap();
            builder.into_inner().unwrap()
        }))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn blob(&self, kind: &str, bytes: impl AsRef<[u8]>) -> Value {
        let digest = digest(bytes.as_ref());
        let size = bytes.as_ref().len();
        fs::write(self.path().join("blobs/sha256").join(&digest[7..]), bytes).unwrap();
        json!({ "mediaType": kind, "digest": digest, "size": size })
    }

    pub fn image(&self, layers: &[Vec<u8>], architecture: &str) -> Value {
        let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "config": { "Entrypoint": ["/agent"], "Env": ["A=\u{1b}[2J"], "User": "7:8" },
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        let layers =
            layers.iter().map(|layer| self.blob("application/vnd.oci.image.layer.v1.tar", layer));
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.blob("application/vnd.oci.image.config.v1+json", config.to_string()),
            "layers": layers.collect::<Vec<_>>(),
        });
        let mut entry = self.blob(MANIFEST, manifest.to_string());
        entry["platform"] = json!({ "os": "linux", "architecture": architecture });
        entry
    }

    /// Makes `entry` the layout's one image, `test`.
    pub fn name(&self, mut entry: Value) {
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "test" });
        let index = json!({ "schemaVersion": 2, "manifests": [entry] });
        fs::write(self.path().join("index.json"), index.to_string()).unwrap();
    }

    /// Has skopeo copy the image.
    pub fn copy(&self, flags: &[&str], destination: &str) {
        let mut skopeo = Command::new("skopeo");
        skopeo.args(["--insecure-policy", "copy", "--dest-tls-verify=false"]).args(flags);
        // It remembers blobs under HOME, and in /var/lib as root.
        must(
            skopeo
                .args(["oci:.:test", destination])
                .current_dir(self.path())
                .env("HOME", self.path()),
        );
    }
}
