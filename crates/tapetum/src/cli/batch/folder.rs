//! A folder of pictures, documents and clips, as the input of a batch.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::digest::Digest;
use crate::cli::files::has_media_extension;

/// The summary names this many of the entries that were skipped for each reason.
const SKIPPED_EXAMPLES: usize = 3;
/// A picture's short digest covers its length and this much of its start.
const SHORT_DIGEST_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Folder {
    /// Each file, under its path within the folder. A subfolder that could not be read is here with the reason.
    found: BTreeMap<String, Result<PathBuf, String>>,
    /// The paths of the entries that were skipped for each reason.
    skipped: BTreeMap<&'static str, BTreeSet<String>>,
}

pub struct FileContent {
    /// Its path within the folder.
    pub name: String,
    /// It holds the reason if the file could not be read.
    pub bytes: Result<Vec<u8>, String>,
}

impl FileContent {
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

impl Folder {
    /// A single file stands for a folder that holds nothing else. The batch's `own_files` may be inside the folder, and
    /// are then not counted as skipped.
    pub fn search(path: &Path, own_files: &[&Path]) -> Result<Self> {
        let mut folder = Self::default();
        if !path.is_dir() {
            let name = name_as_text(path.file_name().unwrap_or_default());
            folder.found.insert(name, Ok(path.to_owned()));
            return Ok(folder);
        }
        let unreadable = || format!("could not read {}", path.display());
        let root = path.canonicalize().with_context(unreadable)?;
        let own_files: Vec<PathBuf> = own_files
            .iter()
            .filter_map(|file| file.canonicalize().ok())
            .collect();
        folder.add(&root, "", &own_files).with_context(unreadable)?;
        let has_media = folder.found.values().any(Result::is_ok);
        ensure!(
            has_media,
            "{} holds no pictures, documents or clips{}",
            path.display(),
            folder.describe_skipped()
        );
        Ok(folder)
    }

    /// Searches `folder`, whose path within the input is `prefix`.
    fn add(&mut self, folder: &Path, prefix: &str, own_files: &[PathBuf]) -> std::io::Result<()> {
        for entry in folder.read_dir()? {
            let entry = entry?;
            let path = entry.path();
            if own_files.contains(&path) {
                continue;
            }
            let last_name = name_as_text(&entry.file_name());
            let name = format!("{prefix}{last_name}");
            if last_name.starts_with('.') {
                self.skip("hidden", name);
            } else if entry.file_type()?.is_dir() {
                let prefix = format!("{name}/");
                if let Err(error) = self.add(&path, &prefix, own_files) {
                    let problem = format!("the folder could not be read: {error}");
                    self.found.insert(prefix, Err(problem));
                }
            } else if path.is_dir() {
                self.skip("linked folder(s)", name);
            } else if has_media_extension(&path) && (path.is_file() || !path.exists()) {
                // A broken link gets an error record. A pipe is left out, since reading it might never end.
                self.found.insert(name, Ok(path));
            } else {
                self.skip("not named as pictures, documents or clips", name);
            }
        }
        Ok(())
    }

    fn skip(&mut self, reason: &'static str, name: String) {
        self.skipped.entry(reason).or_default().insert(name);
    }

    /// A clause to end a sentence with, which is empty if nothing was skipped.
    pub fn describe_skipped(&self) -> String {
        if self.skipped.is_empty() {
            return String::new();
        }
        let total: usize = self.skipped.values().map(BTreeSet::len).sum();
        let mut reasons = Vec::new();
        for (reason, names) in &self.skipped {
            let first_names = names.iter().take(SKIPPED_EXAMPLES);
            let mut examples: Vec<String> = first_names.map(|name| format!("{name:?}")).collect();
            if names.len() > SKIPPED_EXAMPLES {
                examples.push("...".to_owned());
            }
            reasons.push(format!("{} {reason}: {}", names.len(), examples.join(", ")));
        }
        format!("; {total} file(s) skipped ({})", reasons.join("; "))
    }

    pub fn count(&self) -> u64 {
        self.found.len() as u64
    }

    /// The path of each file within the folder.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.found.keys().map(String::as_str)
    }

    /// Each file is read when its turn comes.
    pub fn files(&self) -> impl Iterator<Item = FileContent> {
        self.found.iter().map(|(name, path)| FileContent {
            name: name.clone(),
            bytes: path.clone().and_then(|path| read_file(&path)),
        })
    }
}

/// A name that is not Unicode is escaped, which keeps two such names apart.
fn name_as_text(name: &OsStr) -> String {
    match name.to_str() {
        Some(text) => text.to_owned(),
        None => name.as_encoded_bytes().escape_ascii().to_string(),
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("the file could not be read: {error}"))
}
