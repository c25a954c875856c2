//! Mistral's `tekken.json`: byte strings by rank, merged as tiktoken merges them, after a block of special tokens.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Token, Tokenizer, ranked};

/// The first special tokens of files that do not list theirs.
const UNLISTED_SPECIALS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct File {
    config: Config,
    vocab: Vec<Entry>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct Entry {
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    token_str: String,
}

pub fn read(text: &str) -> Result<Tokenizer> {
    let File {
        config,
        vocab,
        special_tokens,
    } = serde_json::from_str(text).context("tekken.json is not valid")?;
    ensure!(
        config.version == "v3",
        "tekken.json has version {}, and only the prompt format of v3 is implemented",
        config.version
    );
    let (count, ordinary) = (
        config.default_num_special_tokens,
        config
            .default_vocab_size
            .saturating_sub(config.default_num_special_tokens),
    );
    ensure!(
        (3..=100_000).contains(&count) && (256..=vocab.len()).contains(&ordinary),
        "the sizes in tekken.json do not fit its vocabulary"
    );
    let mut names: Vec<String> = match special_tokens {
        Some(listed) => listed
            .into_iter()
            .map(|special| special.token_str)
            .collect(),
        None => UNLISTED_SPECIALS.split(' ').map(str::to_owned).collect(),
    };
    names.extend((names.len()..count).map(|id| format!("<SPECIAL_{id}>")));
    names.truncate(count);

    let specials = names.iter().map(|name| Ok(Token::whole(name, true)));
    let tokens = specials.chain(
        vocab[..ordinary]
            .iter()
            .map(|entry| Token::from_base64(&entry.token_bytes)),
    );
    let tokenizer = tokens
        .collect::<Result<_>>()
        .and_then(|tokens| ranked::build(tokens, 0..count, &config.pattern, false));
    let roles = [("bos_token", &names[1]), ("eos_token", &names[2])]
        .map(|(role, name)| (role.to_owned(), name.clone()));
    Ok(Tokenizer {
        frame: [vec![1], Vec::new()],
        roles: roles.into(),
        ..tokenizer.context("tekken.json is not valid")?
    })
}
