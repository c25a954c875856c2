//! Mistral's `tekken.json`: byte strings by rank, merged as tiktoken merges them, after a block of special tokens.
//!
//! The `kitoken` crate (0.11) is not used. It has the same ids for plain text, but a fixed list of special tokens
//! without Pixtral's: it splits `[IMG]` as text, and gives that token's id to `<pad>`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::ranked;
use super::vocabulary::{TekkenVersion, Token, Tokenizer};

const BOS: usize = 1;
const EOS: usize = 2;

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
    const INVALID: &str = "tekken.json is not valid";
    let file: File = serde_json::from_str(text).context(INVALID)?;
    let config = file.config;
    let version = match config.version.as_str() {
        "v3" => TekkenVersion::V3,
        "v7" => TekkenVersion::V7,
        "v11" => TekkenVersion::V11,
        "v13" => TekkenVersion::V13,
        other => bail!(
            "tekken.json has version {other}, and only the prompt formats of v3, v7, v11 and v13 are implemented"
        ),
    };
    ensure!(
        version <= TekkenVersion::V7 || file.special_tokens.is_some(),
        "tekken.json has version {}, and does not list its special tokens",
        config.version
    );
    let special_count = config.default_num_special_tokens;
    let ordinary_count = config.default_vocab_size.saturating_sub(special_count);
    ensure!(
        (3..=100_000).contains(&special_count)
            && (256..=file.vocab.len()).contains(&ordinary_count),
        "the sizes in tekken.json do not fit its vocabulary"
    );

    let names = special_names(file.special_tokens, special_count);
    let mut tokens: Vec<Token> = names.iter().map(|name| Token::whole(name, true)).collect();
    for entry in &file.vocab[..ordinary_count] {
        tokens.push(Token::from_base64(&entry.token_bytes).context(INVALID)?);
    }
    let mut tokenizer =
        ranked::build(tokens, 0..special_count, &config.pattern, false).context(INVALID)?;
    tokenizer.tekken_version = Some(version);
    tokenizer.frame = [vec![BOS as u32], Vec::new()];
    for (role, id) in [("bos_token", BOS), ("eos_token", EOS)] {
        tokenizer.roles.insert(role.to_owned(), names[id].clone());
    }
    Ok(tokenizer)
}

/// Returns `count` names. Ids past the listed ones are named by their numbers.
fn special_names(listed: Option<Vec<Special>>, count: usize) -> Vec<String> {
    let mut names: Vec<String> = match listed {
        Some(listed) => listed
            .into_iter()
            .map(|special| special.token_str)
            .collect(),
        None => UNLISTED_SPECIALS.split(' ').map(str::to_owned).collect(),
    };
    names.extend((names.len()..count).map(|id| format!("<SPECIAL_{id}>")));
    names.truncate(count);
    names
}
