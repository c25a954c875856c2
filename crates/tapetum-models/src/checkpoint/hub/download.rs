//! One file from the hub into the cache, which it enters only once its hash has matched.
//!
//! The `hf-hub` crate is not used because it verifies no hash, does not resume, ignores `Retry-After` and always brings
//! the Xet client with it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

use super::cache::{self, Cache};
use super::client::{Client, Metadata, Sink};
use super::retry::{Backoff, Failure, RetryPolicy};

/// Damage on the way, or in the part that was resumed, does not recur. Damage at the source does, and files are large.
const MAX_DOWNLOADS: usize = 2;

/// Returns the file's path in the snapshot.
pub fn download(
    client: &Client,
    cache: &Cache,
    file: &str,
    metadata: &Metadata,
) -> Result<PathBuf> {
    let Metadata { commit, etag, .. } = metadata;
    let snapshot = cache.snapshot(commit);
    snapshot.mark_present(file);
    let blob = cache.blob(etag);
    cache::create_parent(&blob)?;

    let _lock = cache.lock(etag, file)?;
    if blob.exists() && snapshot.verify(file, &blob, etag)? {
        return snapshot.link(file, etag);
    }
    // `huggingface_hub` has `ETAG.incomplete`, which its parallel downloaders fill out of order and leave with holes.
    let partial = blob.with_extension("tapetum.incomplete");
    for _ in 0..MAX_DOWNLOADS {
        transfer(client, file, metadata, &partial)?;
        if snapshot.verify(file, &partial, etag)? {
            if blob.exists() {
                preserve_if_edited(file, &blob)?;
            }
            fs::rename(partial, blob)?;
            return snapshot.link(file, etag);
        }
        tracing::warn!("{file} arrived damaged, and is discarded");
        fs::remove_file(&partial)?;
    }
    bail!(
        "it arrived damaged {MAX_DOWNLOADS} times: it does not match its hash {etag}; check any proxy or mirror"
    )
}

/// Logs that a cached copy which does not match its hash is being replaced. Settings may have been edited by hand, so a
/// copy of those is kept.
fn preserve_if_edited(file: &str, blob: &Path) -> Result<()> {
    if cache::is_weights(file) {
        tracing::warn!("the cached {file} was damaged, and has been downloaded again");
        return Ok(());
    }
    let kept = blob.with_extension("changed");
    fs::copy(blob, &kept)?;
    tracing::warn!(
        "the cached {file} differed from the hub's, and is kept as {}; to run edited files, put them in a folder",
        kept.display()
    );
    Ok(())
}

/// Adds to the file at `path` what it lacks.
fn transfer(client: &Client, file: &str, metadata: &Metadata, path: &Path) -> Result<()> {
    let policy = RetryPolicy::full()?;
    let mut backoff = Backoff::new(policy);
    let mut partial = Partial::open(path, file, metadata.bytes)?;
    let mut furthest = partial.held;
    while partial.held < metadata.bytes {
        let failure = match client.get(&metadata.commit, file, partial.held, &mut partial) {
            Ok(()) if partial.held == metadata.bytes => break,
            Ok(()) => {
                Failure::transient(format!("{} of {} bytes came", partial.held, metadata.bytes))
            }
            Err(failure) => failure,
        };
        // A large file may be interrupted any number of times, as long as it gets further.
        if partial.held > furthest {
            furthest = partial.held;
            backoff = Backoff::new(policy);
        }
        partial.progress.suspend(|| backoff.wait(file, failure))?;
    }
    Ok(partial.file.sync_all()?)
}

/// A download in progress, which holds the first `held` of the file's `total` bytes.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    held: u64,
    total: u64,
    progress: ProgressBar,
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, name: &str, total: u64) -> Result<Self> {
        let file = File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| path.display().to_string())?;
        let held = file.metadata()?.len();
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(total)
            .with_style(style)
            .with_message(name.to_owned());
        let mut partial = Self {
            path,
            file,
            held,
            total,
            progress,
        };
        if held > total {
            partial.start_at(0)?;
        }
        Ok(partial)
    }
}

impl Sink for Partial<'_> {
    fn start_at(&mut self, offset: u64) -> Result<()> {
        self.file.set_len(offset)?;
        self.held = offset;
        self.progress.set_position(offset);
        Ok(())
    }

    fn append(&mut self, chunk: &[u8]) -> Result<()> {
        let held = self.held + chunk.len() as u64;
        if held > self.total {
            // What came before is not the file's start either.
            self.start_at(0)?;
            bail!("more came than the {} bytes that it has", self.total);
        }
        self.file
            .write_all(chunk)
            .with_context(|| format!("could not write {}", self.path.display()))?;
        self.held = held;
        self.progress.set_position(held);
        Ok(())
    }
}
