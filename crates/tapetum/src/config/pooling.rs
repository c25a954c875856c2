//! vLLM's flags that make a model give embeddings or scores.

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use serde_json::{Map, Value};
use tapetum_models::pooling::{Conversion, PoolingOverrides, Runner};

use super::group::flags;
use super::values;

flags! {
    #[derive(Clone)]
    #[command(next_help_heading = "Embeddings and scores")]
    pub struct PoolingFlags {
        /// With `pooling` the model gives embeddings or scores, and no text; `auto` follows the checkpoint's files
        #[arg(long, default_value = "auto")]
        runner: String => PossibleValuesParser::new(["auto", "generate", "pooling"]),
        /// Whether a pooling model gives embeddings or, as a reranker, scores
        #[arg(long, value_name = "KIND", default_value = "auto")]
        convert: String => PossibleValuesParser::new(["auto", "none", "embed", "classify"]),
        /// vLLM's earlier flag for both of those
        #[arg(long, default_value = "auto")]
        task: String => PossibleValuesParser::new(["auto", "generate", "embed", "embedding", "score", "classify"]),
        /// How states are pooled, such as {"pooling_type": "MEAN", "use_activation": false, "dimensions": 256}
        #[arg(long, value_name = "JSON")]
        pooler_config: Option<Map<String, Value>> => optional_object,
        /// Keys of config.json that concern pooling, such as {"classifier_from_token": ["no", "yes"]}
        #[arg(long, value_name = "JSON")]
        hf_overrides: Option<Map<String, Value>> => optional_object,
    }
}

/// vLLM leaves a flag unset if it is given the word `None`.
fn optional_object(text: &str) -> Result<Map<String, Value>, String> {
    match text {
        "None" => Ok(Map::new()),
        _ => values::json_object(text),
    }
}

fn runner_of(word: &str) -> Option<Runner> {
    match word {
        "auto" => None,
        "generate" => Some(Runner::Generate),
        _ => Some(Runner::Pooling),
    }
}

/// `--task score` leaves this to the checkpoint, since an embedding model scores too.
fn conversion_of(word: &str) -> Option<Conversion> {
    match word {
        "embed" | "embedding" => Some(Conversion::Embed),
        "classify" => Some(Conversion::Classify),
        _ => None,
    }
}

impl PoolingFlags {
    pub fn overrides(&self) -> Result<PoolingOverrides> {
        let overrides = PoolingOverrides {
            runner: runner_of(&self.task).or(runner_of(&self.runner)),
            conversion: conversion_of(&self.task).or(conversion_of(&self.convert)),
            pooler: self.pooler_config.clone().unwrap_or_default(),
            config: self.hf_overrides.clone().unwrap_or_default(),
        };
        let agrees = runner_of(&self.runner).is_none_or(|runner| overrides.runner == Some(runner))
            && conversion_of(&self.convert).is_none_or(|kind| overrides.conversion == Some(kind));
        ensure!(
            agrees,
            "--task {} contradicts --runner or --convert; remove it",
            self.task
        );
        overrides.check()?;
        Ok(overrides)
    }
}
