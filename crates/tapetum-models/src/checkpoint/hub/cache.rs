//! One repository's folder in the cache of `huggingface_hub`.
//!
//! | Path | Holds |
//! | --- | --- |
//! | `refs/REVISION` | The commit that a branch or tag stands for |
//! | `blobs/ETAG` | A file's content |
//! | `snapshots/COMMIT/FILE` | A link to the blob |
//! | `.no_exist/COMMIT/FILE` | A mark that the commit has no such file |
//! | `.verified/COMMIT/FILE` | Only ours: a record that the file exists, with its stamp once its hash has matched |

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use super::hash;
use crate::checkpoint::settings::Settings;
use crate::checkpoint::text_file::read_text;

/// The content of a mark that rests on the hub's own word. `huggingface_hub` reads no content and writes empty marks,
/// which do not show what they rest on.
const CONFIRMED: &str = "confirmed by the hub\n";
/// A file of this size takes long enough to hash that the log should explain the pause.
const LARGE_FILE_BYTES: u64 = 256 << 20;

/// What the cache knows about a file of a commit.
pub enum Entry {
    Intact(PathBuf),
    /// It is there, but does not match its hash.
    Damaged,
    /// The commit has it, but the cache does not.
    Lacking,
    /// The hub has confirmed that the commit does not have it.
    Absent,
    /// It has a mark that may have come from a stray 404.
    ReportedAbsent,
    Unknown,
}

pub fn is_repository_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

/// The model that a folder in the cache belongs to. Returns `None` for a data set's folder, or any other.
pub fn repository_name(folder_name: &str) -> Option<String> {
    let name = folder_name.strip_prefix("models--")?.replace("--", "/");
    is_repository_name(&name).then_some(name)
}

pub struct Cache {
    root: PathBuf,
    folder_name: String,
}

impl Cache {
    pub fn new(root: PathBuf, repository: &str) -> Self {
        Self {
            root,
            folder_name: format!("models--{}", repository.replace('/', "--")),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn repository_folder(&self) -> PathBuf {
        self.root.join(&self.folder_name)
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.repository_folder().join(name)
    }

    pub fn lock_folder(&self) -> PathBuf {
        self.root.join(".locks").join(&self.folder_name)
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        if self.folder("snapshots").join(revision).is_dir() {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// Records what `revision` stands for, unless the cache has that already.
    pub fn name_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).is_some() {
            return Ok(());
        }
        self.write_reference(revision, commit)
    }

    pub fn write_reference(&self, revision: &str, commit: &str) -> Result<()> {
        let reference = self.folder("refs").join(revision);
        create_parent(&reference)?;
        // It is renamed into place, so that another process never reads half of it.
        let _lock = self.lock(commit, revision)?;
        let draft = self.blob(commit).with_extension("ref");
        fs::write(&draft, commit)?;
        Ok(fs::rename(draft, reference)?)
    }

    pub fn snapshot<'a>(&'a self, commit: &'a str) -> Snapshot<'a> {
        Snapshot {
            cache: self,
            commit,
        }
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder("blobs").join(etag)
    }

    /// Takes the lock that `huggingface_hub` holds while it writes this blob. Closing the file releases it.
    pub fn lock(&self, etag: &str, file: &str) -> Result<File> {
        let path = self.lock_folder().join(format!("{etag}.lock"));
        create_parent(&path)?;
        let lock = File::create(&path).with_context(|| path.display().to_string())?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock()?;
        }
        Ok(lock)
    }
}

/// The files of one commit.
pub struct Snapshot<'a> {
    cache: &'a Cache,
    commit: &'a str,
}

impl Snapshot<'_> {
    fn path(&self, folder: &str, file: &str) -> PathBuf {
        self.cache.folder(folder).join(self.commit).join(file)
    }

    pub fn entry(&self, file: &str) -> Result<Entry> {
        let link = self.path("snapshots", file);
        if link.exists() {
            // Where a file system has no links, the file itself lies here, and the cache does not have its hash.
            let blob = link.read_link().unwrap_or_default();
            let Some(etag) = blob.file_name().and_then(|name| name.to_str()) else {
                return Ok(Entry::Intact(link));
            };
            return Ok(if self.verify(file, &link, etag)? {
                Entry::Intact(link)
            } else {
                Entry::Damaged
            });
        }
        if link.is_symlink() || self.path(".verified", file).exists() {
            return Ok(Entry::Lacking);
        }
        Ok(match fs::read_to_string(self.path(".no_exist", file)) {
            Ok(mark) if mark == CONFIRMED => Entry::Absent,
            Ok(_) => Entry::ReportedAbsent,
            Err(_) => Entry::Unknown,
        })
    }

    /// Whether `content` matches `etag`. Other programs fill the cache without checking, so each file is hashed on
    /// its first use, and again if its size or modification time changes.
    pub fn verify(&self, file: &str, content: &Path, etag: &str) -> Result<bool> {
        let record = self.path(".verified", file);
        let metadata = content.metadata()?;
        let modified = metadata
            .modified()?
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let stamp = format!("{etag} {} {}\n", metadata.len(), modified.as_nanos());
        if fs::read_to_string(&record).is_ok_and(|recorded| recorded == stamp) {
            return Ok(true);
        }
        if metadata.len() >= LARGE_FILE_BYTES {
            tracing::info!("checking the hash of {file}");
        }
        let matches = hash::matches(content, etag)?;
        if matches {
            note(&record, &stamp);
        }
        Ok(matches)
    }

    /// The names of the files that are here, with those in subfolders.
    pub fn files(&self) -> Vec<String> {
        let mut files = Vec::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            let entries = self.path("snapshots", &folder).read_dir().into_iter();
            for entry in entries.flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/");
                } else {
                    files.push(name);
                }
            }
        }
        files
    }

    /// Whether the weights are all there: one whole file, or every shard of an index.
    pub fn has_weights(&self) -> bool {
        let Ok(entries) = self.path("snapshots", "").read_dir() else {
            return false;
        };
        entries
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .any(|name| self.is_complete_weights(&name))
    }

    fn is_complete_weights(&self, file: &str) -> bool {
        let is_there = |file: &str| self.path("snapshots", file).exists();
        if file.ends_with(".index.json") {
            let shards = self.shards(file);
            return shards.is_ok_and(|shards| shards.values().all(|shard| is_there(shard)));
        }
        let is_shard = file.contains("-of-");
        is_weights(file) && !is_shard && is_there(file)
    }

    /// Returns the file of each tensor.
    fn shards(&self, index: &str) -> Result<BTreeMap<String, String>> {
        let text = read_text(&self.path("snapshots", index))?;
        Settings::parse(index, &text)?.get("weight_map")
    }

    pub fn mark_absent(&self, file: &str) {
        note(&self.path(".no_exist", file), CONFIRMED);
    }

    /// Keeps the file from being taken as absent if its download fails. A wrong mark would mislead `transformers` too.
    pub fn mark_present(&self, file: &str) {
        let _ = fs::remove_file(self.path(".no_exist", file));
        let record = self.path(".verified", file);
        if !record.exists() {
            note(&record, "");
        }
    }

    /// Makes the blob the content of `file`.
    pub fn link(&self, file: &str, etag: &str) -> Result<PathBuf> {
        let link = self.path("snapshots", file);
        // The link climbs out of the file's own folders, the commit's folder and `snapshots`.
        let to_repository = "../".repeat(file.split('/').count() + 1);
        let target = Path::new(&to_repository).join("blobs").join(etag);
        // Another process may be about to open a link that is right.
        if link.read_link().is_ok_and(|current| current == target) {
            return Ok(link);
        }
        create_parent(&link)?;
        let _ = fs::remove_file(&link);
        #[cfg(unix)]
        std::os::unix::fs::symlink(target, &link)?;
        #[cfg(not(unix))]
        fs::hard_link(self.cache.blob(etag), &link)?;
        Ok(link)
    }
}

pub fn is_weights(file: &str) -> bool {
    file.ends_with(".safetensors") || file.starts_with("pytorch_model") && file.ends_with(".bin")
}

pub fn create_parent(path: &Path) -> Result<()> {
    let Some(folder) = path.parent() else {
        return Ok(());
    };
    fs::create_dir_all(folder).with_context(|| folder.display().to_string())
}

/// Writes a note that only saves work on a later start, so a read-only cache may go without.
fn note(path: &Path, content: &str) {
    if create_parent(path).is_ok() {
        let _ = fs::write(path, content);
    }
}
