//! What a cached model is and whether we run it, from its settings alone. Nothing is downloaded or written.

use anyhow::Result;

use crate::checkpoint::{CachedModel, Checkpoint, HubOptions, Scheme};
use crate::families;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// Files are lacking, and nothing in the others speaks against it.
    Incomplete,
    /// It runs if its base model does.
    Adapter,
    Unsupported,
}

pub struct ModelSummary {
    /// The `model_type` in its settings, as its publisher wrote it.
    pub family: Option<String>,
    pub readiness: Readiness,
}

impl ModelSummary {
    pub fn of(model: &CachedModel) -> Self {
        let read = model.commit().map(|commit| Self::read(model, &commit));
        read.and_then(Result::ok).unwrap_or(Self {
            family: None,
            readiness: Readiness::Incomplete,
        })
    }

    fn read(model: &CachedModel, commit: &str) -> Result<Self> {
        let folder = model.snapshot_folder(commit);
        let checkpoint = Checkpoint::open(&folder.to_string_lossy(), &HubOptions::default())?;
        let config = checkpoint.settings("config.json")?;
        let family: Option<String> = config.optional("model_type")?;
        let is_unknown = family
            .as_deref()
            .is_some_and(|family| !families::supported_model_types().contains(&family));
        let readiness = if is_unknown {
            Readiness::Unsupported
        } else if checkpoint.file("adapter_config.json")?.is_some() {
            Readiness::Adapter
        } else if !model.has_weights(commit) {
            Readiness::Incomplete
        } else if read_settings(&checkpoint).is_ok() {
            Readiness::Ready
        } else {
            Readiness::Unsupported
        };
        Ok(Self { family, readiness })
    }
}

/// The tokenizer is left out, since a large one takes a second to read.
fn read_settings(checkpoint: &Checkpoint) -> Result<Scheme> {
    let (_, config) = families::read(checkpoint)?;
    Scheme::read(checkpoint, &config)
}
