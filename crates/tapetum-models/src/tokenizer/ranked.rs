//! Vocabularies of byte strings by rank, split into words by a pattern: tiktoken's kind, which tekken shares.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fancy_regex::Regex;
use tokenizers::NormalizedString;

use super::merge::merge;
use super::whole::WholeTokens;
use super::{Splitter, Token, Tokenizer};

pub const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

struct Ranked {
    words: Regex,
    /// A lower id merges first.
    ids: HashMap<Vec<u8>, u32>,
    whole: WholeTokens,
    composes: bool,
}

impl Token {
    pub(super) fn from_base64(text: &str) -> Result<Self> {
        let bytes = STANDARD.decode(text).context("a token is not base64")?;
        Ok(Self {
            name: String::from_utf8_lossy(&bytes).into_owned(),
            bytes,
            special: false,
        })
    }
}

/// The tokens in `whole` are matched whole. With `composes`, text is first brought to Unicode's NFC.
pub fn build(
    tokens: Vec<Token>,
    whole: std::ops::Range<usize>,
    pattern: &str,
    composes: bool,
) -> Result<Tokenizer> {
    let (added, ordinary): (Vec<_>, Vec<_>) = tokens
        .iter()
        .zip(0..)
        .partition(|(_, id)| whole.contains(&(*id as usize)));
    let splitter = Ranked {
        words: Regex::new(pattern).context("the pattern is not valid")?,
        ids: ordinary
            .into_iter()
            .map(|(token, id)| (token.bytes.clone(), id))
            .collect(),
        whole: WholeTokens::new(added.iter().map(|(token, id)| (token.name.as_str(), *id)))?,
        composes,
    };
    let added = added
        .into_iter()
        .map(|(token, id)| (token.name.clone(), id))
        .collect();
    Ok(Tokenizer {
        splitter: Box::new(splitter),
        tokens,
        added,
        adds_space: false,
        frame: Default::default(),
        roles: [].into(),
    })
}

/// `qwen.tiktoken` has lines of a token and its rank. Its pattern and its special tokens are only in Qwen's code.
pub fn read_qwen(text: &str) -> Result<Tokenizer> {
    let mut tokens = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let (token, rank) = line.trim().split_once(' ').unwrap_or_default();
        ensure!(
            rank.parse() == Ok(tokens.len()),
            "the token of rank {} is missing",
            tokens.len()
        );
        tokens.push(Token::from_base64(token)?);
    }
    let ordinary = tokens.len();
    tokens.extend(
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(|name| Token::whole(name, true)),
    );
    tokens.extend((0..205).map(|index| Token::whole(&format!("<|extra_{index}|>"), true)));
    // Grounding questions and their answers are written with these.
    tokens.extend(
        ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"]
            .map(|name| Token::whole(name, false)),
    );
    tokens.extend(["<img>", "</img>", "<imgpad>"].map(|name| Token::whole(name, true)));
    build(tokens, ordinary..usize::MAX, QWEN_WORDS, true)
}

impl Splitter for Ranked {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let (mut tokens, id) = (Vec::new(), |bytes: &[u8]| self.ids.get(bytes).copied());
        for (plain, following) in self.whole.cut(text) {
            let plain = plain.replace(|character| Some(character) == breaker, "");
            let composed = (self.composes && !plain.is_ascii()).then(|| {
                NormalizedString::from(plain.as_str())
                    .nfc()
                    .get()
                    .to_owned()
            });
            for word in self.words.find_iter(composed.as_deref().unwrap_or(&plain)) {
                let word = word
                    .map_err(|error| anyhow!("the text could not be tokenized: {error}"))?
                    .as_str()
                    .as_bytes();
                match id(word) {
                    Some(token) => tokens.push(token),
                    None => tokens.extend(
                        merge(word, word.iter().map(|_| 1), id)
                            .into_iter()
                            .filter_map(id),
                    ),
                }
            }
            tokens.extend(following);
        }
        Ok(tokens)
    }
}
