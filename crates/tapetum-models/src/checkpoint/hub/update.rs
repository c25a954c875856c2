//! Moves a branch or a tag in the cache to the commit that the hub has for it now.

use anyhow::{Context, Result, bail, ensure};

use super::Hub;
use super::cache::{Cache, is_repository_name};
use super::client::Client;
use super::environment::{self, HubOptions};
use super::lookup::{Finder, Lookup};
use super::retry::RetryPolicy;

/// The hub names the commit with its answer about any file. Some mirrors do so only for a file that exists.
const SETTINGS_FILES: [&str; 3] = ["config.json", "params.json", "adapter_config.json"];

/// The cache stays at its old commit until [`Update::finish`], so a download that fails leaves a model that runs.
pub struct Update {
    /// It gives the files of the new commit.
    hub: Hub,
    cache: Cache,
    revision: String,
    /// What the revision stood for in the cache.
    pub old_commit: Option<String>,
    pub commit: String,
}

impl Update {
    /// Asks the hub, and downloads nothing.
    pub fn begin(name: &str, options: &HubOptions) -> Result<Self> {
        // The name is not repeated, since it may be a URL with a password.
        ensure!(
            is_repository_name(name),
            "give a name on the hub, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        );
        ensure!(
            !environment::is_offline(),
            "{name} cannot be downloaded, since HF_HUB_OFFLINE is set"
        );
        let revision = options.revision.as_deref().unwrap_or("main");
        let client = Client::new(name, environment::token(options.token.clone()));
        let commit = newest_commit(&client, revision)
            .with_context(|| format!("could not look up {name}"))?;
        let cache = Cache::new(options.cache_root(), name);
        let pinned = HubOptions {
            revision: Some(commit.clone()),
            ..options.clone()
        };
        Ok(Self {
            hub: Hub::new(name, &pinned),
            old_commit: cache.commit(revision),
            cache,
            revision: revision.to_owned(),
            commit,
        })
    }

    /// Call it once the files that a start needs are in the cache.
    pub fn finish(&self) -> Result<()> {
        if self.cache.commit(&self.revision).as_ref() == Some(&self.commit) {
            return Ok(());
        }
        // Other programs share the cache, and must still find the files that they have fetched.
        if let Some(old_commit) = &self.old_commit {
            for file in self.cache.snapshot(old_commit).files() {
                let fetched = self.hub.fetch(&file);
                fetched
                    .with_context(|| format!("could not download {file} of {}", self.hub.name))?;
            }
        }
        self.cache.write_reference(&self.revision, &self.commit)
    }
}

fn newest_commit(client: &Client, revision: &str) -> Result<String> {
    let finder = Finder::default();
    for file in SETTINGS_FILES {
        match finder.find(client, revision, file, RetryPolicy::full()?)? {
            Lookup::Present(metadata) => return Ok(metadata.commit),
            Lookup::Absent { commit } => return Ok(commit),
            Lookup::ProbablyAbsent => {}
        }
    }
    bail!("found no config.json in it; check the model's name")
}
