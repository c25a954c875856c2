//! A folder of pictures, as the input of a batch.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::fingerprint::Digest;
use super::input::{CHAT_ROUTE, Input, Request};
use crate::cli::files::has_picture_extension;

/// A mark covers a picture's length and this much of its start.
const MARKED_BYTES: usize = 64 << 10;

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
        let mut folder = Self::default();
        let unreadable = || format!("could not read {}", path.display());
        let root = path.canonicalize().with_context(unreadable)?;
        folder
            .add(&root, "", output.canonicalize().ok().as_deref())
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

    fn add(&mut self, folder: &Path, prefix: &str, output: Option<&Path>) -> std::io::Result<()> {
        for entry in folder.read_dir()? {
            let entry = entry?;
            let path = entry.path();
            let name = entry.file_name();
            // Escaping keeps two names that are not Unicode apart.
            let name = name.to_str().map_or_else(
                || name.as_encoded_bytes().escape_ascii().to_string(),
                str::to_owned,
            );
            if Some(&*path) == output {
                continue;
            }
            if name.starts_with('.') {
                self.skip("hidden");
            } else if entry.file_type()?.is_dir() {
                let prefix = format!("{prefix}{name}/");
                if let Err(error) = self.add(&path, &prefix, output) {
                    self.found.insert(
                        prefix,
                        Err(format!("the folder could not be read: {error}")),
                    );
                }
            } else if path.is_dir() {
                self.skip("linked folder(s)");
            } else if has_picture_extension(&path) && (path.is_file() || !path.exists()) {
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
        let reasons: Vec<String> = self
            .skipped
            .iter()
            .map(|(reason, count)| format!("{count} {reason}"))
            .collect();
        match self.skipped.values().sum::<u64>() {
            0 => String::new(),
            count => format!("; {count} file(s) skipped ({})", reasons.join(", ")),
        }
    }

    pub fn count(&self) -> u64 {
        self.found.len() as u64
    }

    /// Each picture is read when its turn comes.
    pub fn inputs<'a>(&'a self, question: &'a Value) -> impl Iterator<Item = Input> + 'a {
        let read = |path| {
            std::fs::read(path).map_err(|error| format!("the picture could not be read: {error}"))
        };
        self.found.iter().map(move |(name, path)| {
            let content = path.clone().and_then(read);
            Input {
                custom_id: name.as_str().into(),
                bytes: content.as_ref().map_or(0, Vec::len),
                request_digest: None,
                pictures: vec![content.as_deref().ok().map(Digest::of)],
                mark: content.as_deref().ok().map(mark),
                request: content.map(|content| Request {
                    route: CHAT_ROUTE,
                    body: question.clone(),
                    attachments: vec![content],
                }),
            }
        })
    }
}

fn mark(content: &[u8]) -> Digest {
    let length = (content.len() as u64).to_le_bytes();
    let start = &content[..content.len().min(MARKED_BYTES)];
    Digest::of(&[&length, start].concat()).mark()
}
