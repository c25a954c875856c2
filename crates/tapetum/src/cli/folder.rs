//! Finds the pictures, documents and clips in a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::files::{display_name, has_media_extension};
use super::logging::note;

/// The summary names this many of the entries that were skipped for each reason.
const SKIPPED_EXAMPLES: usize = 3;

#[derive(Default)]
pub struct Folder {
    /// Each file, under its path within the folder. A subfolder that could not be read is here with the reason.
    found: BTreeMap<String, Result<PathBuf, String>>,
    /// The paths of the entries that were skipped for each reason.
    skipped: BTreeMap<&'static str, BTreeSet<String>>,
}

/// The files that a path stands for: those in a folder and its subfolders, with numbers in their names in the order of
/// their values, or else the path itself. It tells the user what is skipped.
pub fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let folder = Folder::search(path, &[])?;
    let root = path.canonicalize()?;
    let mut found: Vec<_> = folder.found().collect();
    found.sort_by_cached_key(|(name, _)| with_padded_numbers(name));
    let mut files = Vec::new();
    for (name, file) in found {
        match file {
            Ok(file) => files.push(path.join(file.strip_prefix(&root)?)),
            Err(problem) => bail!("{:?}: {problem}", display_name(&path.join(name))),
        }
    }
    if !folder.skipped.is_empty() {
        note(format_args!(
            "{:?} holds {} picture(s), document(s) or clip(s){}",
            display_name(path),
            files.len(),
            folder.describe_skipped()
        ));
    }
    Ok(files)
}

/// A key by which `page2` comes before `page10`.
fn with_padded_numbers(name: &str) -> Vec<u8> {
    const DIGITS: usize = 20;
    let runs = name
        .as_bytes()
        .chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
    let mut key = Vec::new();
    for run in runs {
        if run[0].is_ascii_digit() {
            key.extend(std::iter::repeat_n(b'0', DIGITS.saturating_sub(run.len())));
        }
        key.extend(run);
    }
    key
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

    /// Each of those names, with the file's whole path, or the reason why a subfolder could not be read.
    pub fn found(&self) -> impl Iterator<Item = (&str, &Result<PathBuf, String>)> {
        self.found.iter().map(|(name, path)| (name.as_str(), path))
    }
}

/// A name that is not Unicode is escaped, which keeps two such names apart.
fn name_as_text(name: &OsStr) -> String {
    match name.to_str() {
        Some(text) => text.to_owned(),
        None => name.as_encoded_bytes().escape_ascii().to_string(),
    }
}
