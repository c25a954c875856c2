//! A folder of pictures, as the input of a batch.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::digest::Digest;
use super::ending::FormatKind;
use super::input::{Description, Input};
use crate::cli::files::has_media_extension;

/// A picture's short digest covers its length and this much of its start.
const SHORT_DIGEST_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Folder {
    /// Each picture, under its path within the folder. A subfolder that could not be read is here with the reason.
    found: BTreeMap<String, Result<PathBuf, String>>,
    /// How many entries were skipped for each reason.
    skipped: BTreeMap<&'static str, u64>,
}

impl Folder {
    /// `output` may be inside the folder, and is then not counted as skipped.
    pub fn search(path: &Path, output: &Path) -> Result<Self> {
        let unreadable = || format!("could not read {}", path.display());
        let root = path.canonicalize().with_context(unreadable)?;
        let output = output.canonicalize().ok();
        let mut folder = Self::default();
        folder
            .add(&root, "", output.as_deref())
            .with_context(unreadable)?;
        let has_pictures = folder.found.values().any(Result::is_ok);
        ensure!(
            has_pictures,
            "{} holds no pictures{}",
            path.display(),
            folder.describe_skipped()
        );
        Ok(folder)
    }

    /// Searches `folder`, whose path within the input is `prefix`.
    fn add(&mut self, folder: &Path, prefix: &str, output: Option<&Path>) -> std::io::Result<()> {
        for entry in folder.read_dir()? {
            let entry = entry?;
            let path = entry.path();
            if Some(path.as_path()) == output {
                continue;
            }
            let name = name_as_text(&entry.file_name());
            if name.starts_with('.') {
                self.skip("hidden");
            } else if entry.file_type()?.is_dir() {
                let prefix = format!("{prefix}{name}/");
                if let Err(error) = self.add(&path, &prefix, output) {
                    let problem = format!("the folder could not be read: {error}");
                    self.found.insert(prefix, Err(problem));
                }
            } else if path.is_dir() {
                self.skip("linked folder(s)");
            } else if has_media_extension(&path) && (path.is_file() || !path.exists()) {
                // A broken link gets an error record. A pipe is left out, since reading it might never end.
                self.found.insert(format!("{prefix}{name}"), Ok(path));
            } else {
                self.skip("not named as pictures");
            }
        }
        Ok(())
    }

    fn skip(&mut self, reason: &'static str) {
        *self.skipped.entry(reason).or_default() += 1;
    }

    /// A clause to end a sentence with, which is empty if nothing was skipped.
    pub fn describe_skipped(&self) -> String {
        if self.skipped.is_empty() {
            return String::new();
        }
        let total: u64 = self.skipped.values().sum();
        let reasons: Vec<String> = self
            .skipped
            .iter()
            .map(|(reason, count)| format!("{count} {reason}"))
            .collect();
        format!("; {total} file(s) skipped ({})", reasons.join(", "))
    }

    pub fn count(&self) -> u64 {
        self.found.len() as u64
    }

    /// The `custom_id` of each input.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.found.keys().map(String::as_str)
    }

    /// Each picture is read when its turn comes, and its request is the file's content.
    pub fn inputs(&self, format: FormatKind) -> impl Iterator<Item = Input<Vec<u8>>> {
        self.found.iter().map(move |(name, path)| {
            let content = path.clone().and_then(|path| read_picture(&path));
            let bytes = content.as_deref().ok();
            let about = Description {
                custom_id: name.as_str().into(),
                model: None,
                format,
                bytes: bytes.map_or(0, <[u8]>::len),
                request_digest: None,
                pictures: vec![bytes.map(Digest::of)],
                short_digest: bytes.map(short_digest),
            };
            Input {
                about,
                request: content,
            }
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

fn read_picture(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("the picture could not be read: {error}"))
}

fn short_digest(content: &[u8]) -> Digest {
    let length = (content.len() as u64).to_le_bytes();
    let start = &content[..content.len().min(SHORT_DIGEST_BYTES)];
    Digest::of(&[&length, start].concat()).shortened()
}
