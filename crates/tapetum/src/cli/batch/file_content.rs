//! The bytes of a folder's files, and the digests by which records know them.

use std::path::Path;

use super::digest::Digest;
use crate::cli::folder::Folder;

/// A picture's short digest covers its length and this much of its start.
const SHORT_DIGEST_BYTES: usize = 64 << 10;

pub struct FileContent {
    /// Its path within the folder.
    pub name: String,
    /// It holds the reason if the file could not be read.
    pub bytes: Result<Vec<u8>, String>,
}

impl FileContent {
    /// Each file is read when its turn comes.
    pub fn each(folder: &Folder) -> impl Iterator<Item = Self> {
        folder.found().map(|(name, path)| Self {
            name: name.to_owned(),
            bytes: path.clone().and_then(|path| read_file(&path)),
        })
    }

    pub fn digest(&self) -> Option<Digest> {
        self.bytes.as_deref().ok().map(Digest::of)
    }

    pub fn short_digest(&self) -> Option<Digest> {
        let bytes = self.bytes.as_deref().ok()?;
        let length = (bytes.len() as u64).to_le_bytes();
        let start = &bytes[..bytes.len().min(SHORT_DIGEST_BYTES)];
        Some(Digest::of(&[&length, start].concat()).shortened())
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("the file could not be read: {error}"))
}
