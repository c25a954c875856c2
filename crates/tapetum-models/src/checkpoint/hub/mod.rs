//! Files from the Hugging Face hub, through the cache that `huggingface_hub` uses.
//!
//! A model stays at the commit that the cache holds, so it starts without a network and never changes by itself. This
//! module decides when the cache is believed and when the hub is asked.

mod cache;
mod client;
mod download;
mod environment;
mod hash;
mod inventory;
mod lookup;
mod retry;
mod update;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, bail, ensure};

pub use self::cache::is_repository_name;
use self::cache::{Cache, Entry};
use self::client::Client;
use self::download::download;
pub use self::environment::HubOptions;
pub use self::inventory::{CachedModel, DiskUse};
use self::lookup::{Finder, Lookup};
use self::retry::RetryPolicy;
pub use self::update::Update;

pub struct Hub {
    name: String,
    revision: String,
    cache: Cache,
    client: Client,
    finder: Finder,
    /// What `revision` stands for. It is set once, so that a push during a start cannot mix the files of two commits.
    commit: OnceLock<String>,
    /// The reason why only the cache is used. It is unset while the hub may be asked.
    offline: OnceLock<String>,
    /// The answers so far, so that no file is asked for or hashed twice in one start.
    files: Mutex<HashMap<String, Option<PathBuf>>>,
}

impl Hub {
    pub fn new(name: &str, options: &HubOptions) -> Self {
        let revision = options.revision.as_deref().unwrap_or("main");
        let cache = Cache::new(options.cache_root(), name);
        let commit = match cache.commit(revision) {
            Some(commit) => OnceLock::from(commit),
            None => OnceLock::new(),
        };
        let offline = if environment::is_offline() {
            OnceLock::from("HF_HUB_OFFLINE is set".to_owned())
        } else {
            OnceLock::new()
        };
        Self {
            name: name.to_owned(),
            revision: revision.to_owned(),
            cache,
            client: Client::new(name, environment::token(options.token.clone())),
            finder: Finder::default(),
            commit,
            offline,
            files: Mutex::default(),
        }
    }

    pub fn describe(&self) -> String {
        let mut description = self.name.clone();
        if self.revision != "main" {
            description += &format!(" at revision {:?}", self.revision);
        }
        if let Some(reason) = self.offline.get() {
            description += &format!(", as it is cached ({reason}),");
        }
        description
    }

    pub fn commit(&self) -> Option<String> {
        self.commit.get().cloned()
    }

    pub fn file(&self, file: &str) -> Result<Option<PathBuf>> {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(path) = files.get(file) {
            return Ok(path.clone());
        }
        let path = self
            .resolve(file)
            .with_context(|| format!("could not download {file} of {}", self.name))?;
        files.insert(file.to_owned(), path.clone());
        Ok(path)
    }

    fn resolve(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(commit) = self.commit.get() else {
            if let Some(reason) = self.offline.get() {
                bail!(
                    "it is not in the cache at {}, and {reason}",
                    self.cache.root().display()
                );
            }
            return self.fetch(file);
        };
        let snapshot = self.cache.snapshot(commit);
        match snapshot.entry(file)? {
            Entry::Intact(path) => Ok(Some(path)),
            Entry::Damaged => self
                .fetch_known(file)
                .context("the cached copy does not match its hash")
                .map(Some),
            Entry::Lacking => self
                .fetch_known(file)
                .context("it exists, but the cache lacks it")
                .map(Some),
            _ if self.offline.get().is_some() => Ok(None),
            // Until the weights are there, no start has succeeded, and a wrong mark may be the reason.
            Entry::Absent if snapshot.has_weights() => Ok(None),
            Entry::Absent | Entry::ReportedAbsent => self.fetch_or_trust_cache(file),
            Entry::Unknown if snapshot.has_weights() => self.fetch_or_trust_cache(file),
            Entry::Unknown => self.fetch(file),
        }
    }

    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let revision = self.pinned_revision();
        let lookup = self
            .finder
            .find(&self.client, revision, file, RetryPolicy::full()?)?;
        self.store(file, lookup)
    }

    /// Fetches a file that the commit is known to have, so that its absence is an error.
    fn fetch_known(&self, file: &str) -> Result<PathBuf> {
        if let Some(reason) = self.offline.get() {
            bail!("{reason}");
        }
        self.fetch(file)?.context("the hub no longer has it")
    }

    /// Fetches a file that a complete-looking cache lacks. Other programs do not note which optional files a commit
    /// lacks, so the hub is asked, but a hub that refuses or is down does not prevent the start.
    fn fetch_or_trust_cache(&self, file: &str) -> Result<Option<PathBuf>> {
        let revision = self.pinned_revision();
        match self
            .finder
            .find(&self.client, revision, file, RetryPolicy::brief()?)
        {
            Ok(lookup) => self.store(file, lookup),
            // A hub that can report absent files, and does not report this one, may well have it.
            Err(_) if lookup::reports_absence(&self.client, revision) => self.fetch(file),
            Err(error) => {
                tracing::warn!("using only the cached files of {}: {error:#}", self.name);
                self.offline.get_or_init(|| format!("{error:#}"));
                Ok(None)
            }
        }
    }

    fn store(&self, file: &str, lookup: Lookup) -> Result<Option<PathBuf>> {
        match lookup {
            Lookup::Present(metadata) => {
                self.pin(&metadata.commit)?;
                let path = download(&self.client, &self.cache, file, &metadata)?;
                self.cache.name_commit(&self.revision, &metadata.commit)?;
                Ok(Some(path))
            }
            Lookup::Absent { commit } => {
                self.pin(&commit)?;
                self.cache.snapshot(&commit).mark_absent(file);
                Ok(None)
            }
            Lookup::ProbablyAbsent => Ok(None),
        }
    }

    fn pinned_revision(&self) -> &str {
        self.commit.get().unwrap_or(&self.revision)
    }

    fn pin(&self, commit: &str) -> Result<()> {
        let pinned = self.commit.get_or_init(|| commit.to_owned());
        ensure!(
            pinned == commit,
            "the hub answered for commit {commit}, but the other files are from {pinned}"
        );
        Ok(())
    }
}
