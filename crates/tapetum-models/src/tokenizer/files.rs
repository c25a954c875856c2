//! Chooses the reader for the kind of tokenizer files that a checkpoint has.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::vocabulary::{Tokenizer, token_name};
use super::{json, ranked, sentencepiece, tekken};
use crate::checkpoint::{Checkpoint, Settings};

const ROLES: [&str; 9] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "image_token",
    "boi_token",
    "eoi_token",
];

pub fn read_tekken(checkpoint: &Checkpoint) -> Result<Tokenizer> {
    let text = checkpoint.text("tekken.json")?;
    let text = text.with_context(|| format!("{} has no tekken.json", checkpoint.name()))?;
    tekken::read(&text)
}

/// Reads the first kind of file that the checkpoint has. With `obeys_class`, `tokenizer_class` may change the pipeline.
pub fn read(checkpoint: &Checkpoint, obeys_class: bool) -> Result<Tokenizer> {
    let mut config = checkpoint.settings("tokenizer_config.json")?;
    if config.has(json::FIX_MISTRAL_REGEX) && !is_older_mistral(checkpoint)? {
        config = config.without(json::FIX_MISTRAL_REGEX);
    }
    let roles = read_roles(checkpoint, &config)?;
    if let Some(text) = checkpoint.text("tokenizer.json")? {
        return json::read(&text, &config, roles, obeys_class);
    }
    if let Some(path) = checkpoint.file("tokenizer.model")? {
        let bytes = std::fs::read(path)?;
        return sentencepiece::read(&bytes, &config, roles)
            .context("tokenizer.model cannot be used");
    }
    if let Some(text) = checkpoint.text("qwen.tiktoken")? {
        return ranked::read_qwen(&text).context("qwen.tiktoken is not valid");
    }
    let vocabulary = checkpoint.text("vocab.json")?;
    let merges = checkpoint.text("merges.txt")?;
    let (Some(vocabulary), Some(merges)) = (vocabulary, merges) else {
        bail!(
            "{} has no tokenizer.json, nor any other tokenizer file",
            checkpoint.name()
        );
    };
    let text = json::assemble(&vocabulary, &merges, &config)?;
    json::read(&text, &config, roles, false)
}

/// `transformers` mends the pattern for words only in Mistral's models, and only if they were saved before its version
/// 5.
fn is_older_mistral(checkpoint: &Checkpoint) -> Result<bool> {
    let config = checkpoint.settings("config.json")?;
    let model_type = config.or("model_type", String::new())?;
    let version = config.or("transformers_version", String::new())?;
    let major: u32 = version
        .split('.')
        .next()
        .and_then(|major| major.parse().ok())
        .unwrap_or(0);
    Ok(["mistral", "mistral3"].contains(&model_type.as_str()) && major < 5)
}

/// Returns the name of the token in each role that the settings fill.
fn read_roles(checkpoint: &Checkpoint, config: &Settings) -> Result<BTreeMap<String, String>> {
    let extra = config.section("extra_special_tokens");
    let older = checkpoint.settings("special_tokens_map.json")?;
    let mut roles = BTreeMap::new();
    for role in ROLES {
        let name = [config, &extra, &older]
            .into_iter()
            .find_map(|file| token_name(file.value(role)?));
        if let Some(name) = name {
            roles.insert(role.to_owned(), name.to_owned());
        }
    }
    Ok(roles)
}

/// Older checkpoints list added tokens only in `added_tokens.json`. That file is not read, so they would be split as
/// text.
pub fn check_added_tokens(
    tokenizer: &Tokenizer,
    checkpoint: &Checkpoint,
    vocabulary: usize,
) -> Result<()> {
    if checkpoint.file("tokenizer.json")?.is_some() {
        return Ok(());
    }
    let listed = checkpoint.settings("added_tokens.json")?;
    for name in listed.keys() {
        // A token past the model's vocabulary is a leftover, which no prompt can use.
        ensure!(
            tokenizer.added_token(name).is_some() || listed.get::<usize>(name)? >= vocabulary,
            "added_tokens.json has {name}, which added_tokens_decoder in tokenizer_config.json lacks; save the \
             tokenizer again with a current transformers"
        );
    }
    Ok(())
}
