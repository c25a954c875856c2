//! The tokens that end an answer.
//!
//! A checkpoint's own list cannot be taken as it is. It may hold the default of a class in `transformers`, which in
//! another vocabulary is an ordinary token, as DeepSeek-VL's 2 is. It may also lack the end of a turn.

use anyhow::Result;
use serde::Deserialize;

use crate::checkpoint::Settings;
use crate::families::Family;
use crate::tokenizer::Tokenizer;

/// The ends of a turn in the common chat formats. Each counts for a model whose template has it.
const TURN_ENDS: [&str; 6] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "</s>",
];
/// What the default id of Llama's and Mistral's classes stands for.
const DEFAULT_END: &str = "</s>";

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Several(Vec<u32>),
}

pub fn read(
    generation: &Settings,
    config: &Settings,
    family: &Family,
    tokenizer: &Tokenizer,
    template: Option<&str>,
) -> Result<Vec<u32>> {
    let is_in_vocabulary = |token: &u32| (*token as usize) < family.decoder.vocabulary;
    let mut lists = Vec::new();
    for settings in [
        generation,
        config,
        &config.section("text_config"),
        &config.section("llm_config"),
    ] {
        let mut list = listed(settings)?;
        list.retain(is_in_vocabulary);
        lists.push(list);
    }

    // The first list that holds a marker counts, without its ordinary tokens.
    let mut tokens = lists
        .iter()
        .map(|list| without_text(list, tokenizer))
        .find(|list| !list.is_empty())
        .unwrap_or_default();
    for name in end_names(family, tokenizer, template) {
        if let Some(token) = tokenizer.added_token(name)
            && is_in_vocabulary(&token)
            && !tokens.contains(&token)
        {
            tokens.push(token);
        }
    }
    if tokens.is_empty() {
        tokens.extend(tokenizer.added_token(DEFAULT_END).filter(is_in_vocabulary));
    }
    if tokens.is_empty() {
        // With no marker to end on, a list of ordinary tokens is meant as it is.
        tokens = lists
            .into_iter()
            .find(|list| !list.is_empty())
            .unwrap_or_default();
    }
    tracing::debug!("end tokens: {tokens:?}");
    Ok(tokens)
}

/// Returns the names of the tokens that end a turn, whether or not the checkpoint lists them.
fn end_names<'a>(
    family: &Family,
    tokenizer: &'a Tokenizer,
    template: Option<&str>,
) -> Vec<&'a str> {
    let mut names: Vec<&str> = family.stop_tokens.to_vec();
    names.extend(tokenizer.role("eos_token"));
    if let Some(template) = template {
        names.extend(TURN_ENDS.into_iter().filter(|name| template.contains(name)));
    }
    names
}

fn listed(settings: &Settings) -> Result<Vec<u32>> {
    Ok(match settings.optional("eos_token_id")? {
        Some(TokenIds::One(token)) => vec![token],
        Some(TokenIds::Several(tokens)) => tokens,
        None => Vec::new(),
    })
}

fn without_text(tokens: &[u32], tokenizer: &Tokenizer) -> Vec<u32> {
    tokens
        .iter()
        .copied()
        .filter(|&token| !is_text(token, tokenizer))
        .collect()
}

/// Whether a token is part of ordinary text. A marker need not be special: Phi-3's `</s>` is only added, and some
/// vocabularies have theirs among the ordinary pieces, where only the spelling tells.
fn is_text(token: u32, tokenizer: &Tokenizer) -> bool {
    let name = tokenizer.name(token);
    let is_declared =
        tokenizer.added_token(name) == Some(token) || tokenizer.role("eos_token") == Some(name);
    let bytes = tokenizer.bytes(token);
    let is_tag =
        matches!(bytes, [b'<', inner @ .., b'>'] if inner.iter().any(u8::is_ascii_alphabetic));
    !bytes.is_empty() && !is_declared && !is_tag
}
