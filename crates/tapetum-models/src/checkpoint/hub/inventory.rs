//! The models in the hub's cache, whichever program has put them there.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::cache::{Cache, repository_name};

pub struct CachedModel {
    pub name: String,
    cache: Cache,
}

/// What a model takes on the disk, with all its commits and unfinished downloads.
#[derive(Clone, Copy, Default)]
pub struct DiskUse {
    pub own_bytes: u64,
    /// Of the files that lie elsewhere, and have only a link in `blobs/`. Newer releases of `huggingface_hub` share
    /// large files among models in this way.
    pub linked_bytes: u64,
}

impl CachedModel {
    /// In the order of their names. A cache that does not exist yet is empty.
    pub fn all(root: &Path) -> Result<Vec<Self>> {
        let entries = match root.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("could not read {}", root.display()))?,
        };
        let mut models = Vec::new();
        for entry in entries {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(repository_name)
                && entry.path().is_dir()
            {
                let cache = Cache::new(root.to_owned(), &name);
                models.push(Self { name, cache });
            }
        }
        models.sort_by_key(|model| model.name.to_lowercase());
        Ok(models)
    }

    /// The commit of `main` or, if only other revisions are cached, the one that was written to last.
    pub fn commit(&self) -> Option<String> {
        if let Some(commit) = self.cache.commit("main") {
            return Some(commit);
        }
        let snapshots = self.cache.folder("snapshots").read_dir().ok()?.flatten();
        let latest = snapshots
            .filter(|entry| entry.path().is_dir())
            .max_by_key(|entry| entry.metadata().and_then(|about| about.modified()).ok())?;
        latest.file_name().into_string().ok()
    }

    /// The folder in which a commit's files have their own names.
    pub fn snapshot_folder(&self, commit: &str) -> PathBuf {
        self.cache.folder("snapshots").join(commit)
    }

    pub fn has_weights(&self, commit: &str) -> bool {
        self.cache.snapshot(commit).has_weights()
    }

    /// What cannot be read is not counted.
    pub fn disk_use(&self) -> DiskUse {
        let folder = self.cache.repository_folder();
        let blobs = entries(&self.cache.folder("blobs"));
        let linked_bytes = blobs
            .filter(|blob| blob.is_symlink())
            .filter_map(|link| link.metadata().ok())
            .map(|about| about.len())
            .sum();
        DiskUse {
            own_bytes: bytes_in(&folder),
            linked_bytes,
        }
    }

    /// Whether the cache holds only a link to a folder elsewhere.
    pub fn is_link(&self) -> bool {
        self.cache.repository_folder().is_symlink()
    }

    /// Deletes the model's folder. No link is followed, so nothing outside that folder is touched.
    pub fn remove(&self) -> Result<()> {
        let _locks = self.hold_locks()?;
        let folder = self.cache.repository_folder();
        fs::remove_dir_all(&folder)
            .with_context(|| format!("could not remove {}", folder.display()))
    }

    /// Takes the lock of every blob, which a download in any process holds.
    fn hold_locks(&self) -> Result<Vec<File>> {
        let mut locks = Vec::new();
        for path in entries(&self.cache.lock_folder()).filter(|path| path.is_file()) {
            let Ok(lock) = File::open(path) else {
                continue;
            };
            if let Err(TryLockError::WouldBlock) = lock.try_lock() {
                bail!(
                    "another process is downloading {}; stop it first",
                    self.name
                );
            }
            locks.push(lock);
        }
        Ok(locks)
    }
}

/// A folder that cannot be read has none.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let listed = folder.read_dir().into_iter().flatten();
    listed.filter_map(io::Result::ok).map(|entry| entry.path())
}

/// Links are not followed.
fn bytes_in(folder: &Path) -> u64 {
    let bytes = |path: PathBuf| match path.symlink_metadata() {
        Ok(about) if about.is_dir() => bytes_in(&path),
        Ok(about) if about.is_file() => about.len(),
        _ => 0,
    };
    entries(folder).map(bytes).sum()
}
