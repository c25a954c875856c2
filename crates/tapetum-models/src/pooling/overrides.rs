//! What vLLM's flags say about pooling.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use crate::checkpoint::Settings;

const POOLER_FLAG: &str = "--pooler-config";
const CONFIG_FLAG: &str = "--hf-overrides";

const POOLER_KEYS: [&str; 6] = [
    "dimensions",
    "normalize",
    "pooling_type",
    "seq_pooling_type",
    "task",
    "use_activation",
];
/// These keys of config.json concern only pooling. No other may be overridden.
const CONFIG_KEYS: [&str; 6] = [
    "architectures",
    "classifier_from_token",
    "is_matryoshka",
    "is_original_qwen3_reranker",
    "matryoshka_dimensions",
    "method",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runner {
    Generate,
    Pooling,
}

/// What a pooling model gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    Embed,
    Classify,
}

/// What is not set is left to the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolingOverrides {
    pub runner: Option<Runner>,
    pub conversion: Option<Conversion>,
    /// The value of `--pooler-config`.
    pub pooler: Map<String, Value>,
    /// The value of `--hf-overrides`.
    pub config: Map<String, Value>,
}

fn settings_of(flag: &str, values: &Map<String, Value>) -> Result<Settings> {
    Settings::parse(flag, &serde_json::to_string(values)?)
}

impl PoolingOverrides {
    /// Refuses what is not implemented. It needs none of the checkpoint's files.
    pub fn check(&self) -> Result<()> {
        for (key, value) in &self.pooler {
            let is_off = value.is_null() || value == false;
            if !is_off && !POOLER_KEYS.contains(&key.as_str()) {
                let known = POOLER_KEYS.join(", ");
                bail!("`{key}` in {POOLER_FLAG} is not implemented; there are: {known}");
            }
        }
        for key in self.config.keys() {
            if !CONFIG_KEYS.contains(&key.as_str()) {
                let known = CONFIG_KEYS.join(", ");
                bail!("`{key}` in {CONFIG_FLAG} is not implemented; there are: {known}");
            }
        }
        let is_about_pooling = self.conversion.is_some()
            || !self.pooler.is_empty()
            || self.config.contains_key("classifier_from_token");
        ensure!(
            !(is_about_pooling && self.runner == Some(Runner::Generate)),
            "--convert, {POOLER_FLAG} and a classifier in {CONFIG_FLAG} are for --runner pooling, not generate"
        );
        Ok(())
    }

    pub(super) fn pooler(&self) -> Result<Settings> {
        settings_of(POOLER_FLAG, &self.pooler)
    }

    /// Returns the flag's settings if they have this key, and else the checkpoint's.
    pub(super) fn source_of(&self, key: &str, config: &Settings) -> Result<Settings> {
        if self.config.contains_key(key) {
            settings_of(CONFIG_FLAG, &self.config)
        } else {
            Ok(config.clone())
        }
    }
}
