//! Vocabularies of byte strings by rank, split into words by a pattern: tiktoken's kind, which tekken shares.
//!
//! The `kitoken` crate (0.11) is not used. Given Qwen's pattern it has tiktoken's ids, but it panics when the pattern's
//! matcher gives up, as on a run of 1.1 million spaces, where a request must get an error. It also has no step between
//! matching special tokens and splitting the rest, which is where a shield's breaker is dropped.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fancy_regex::Regex;
use tokenizers::NormalizedString;

use super::merge::merge;
use super::vocabulary::{Splitter, Token, Tokenizer};
use super::whole::WholeTokens;

pub const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

struct Ranked {
    words: Regex,
    /// A lower id merges first.
    ids: HashMap<Vec<u8>, u32>,
    whole: WholeTokens,
    applies_nfc: bool,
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

/// The tokens whose ids are in `added_ids` are matched whole. With `applies_nfc`, text is first brought to Unicode's
/// NFC.
pub fn build(
    tokens: Vec<Token>,
    added_ids: Range<usize>,
    pattern: &str,
    applies_nfc: bool,
) -> Result<Tokenizer> {
    let mut added = HashMap::new();
    let mut ids = HashMap::with_capacity(tokens.len());
    for (id, token) in tokens.iter().enumerate() {
        if added_ids.contains(&id) {
            added.insert(token.name.clone(), id as u32);
        } else {
            ids.insert(token.bytes.clone(), id as u32);
        }
    }
    let splitter = Ranked {
        words: Regex::new(pattern).context("the pattern is not valid")?,
        ids,
        whole: WholeTokens::new(added.iter().map(|(name, &id)| (name.as_str(), id)))?,
        applies_nfc,
    };
    Ok(Tokenizer {
        splitter: Box::new(splitter),
        tokens,
        added,
        adds_space: false,
        frame: Default::default(),
        roles: [].into(),
        tekken_version: None,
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

impl Ranked {
    fn split_word(&self, word: &[u8], tokens: &mut Vec<u32>) {
        let id = |bytes: &[u8]| self.ids.get(bytes).copied();
        if let Some(token) = id(word) {
            tokens.push(token);
            return;
        }
        let single_bytes = std::iter::repeat_n(1, word.len());
        let parts = merge(word, single_bytes, id);
        tokens.extend(parts.into_iter().filter_map(id));
    }
}

impl Splitter for Ranked {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (plain, following) in self.whole.cut(text) {
            let mut plain = plain.replace(|character| Some(character) == breaker, "");
            if self.applies_nfc && !plain.is_ascii() {
                plain = NormalizedString::from(plain).nfc().get().to_owned();
            }
            for word in self.words.find_iter(&plain) {
                let word =
                    word.map_err(|error| anyhow!("the text could not be tokenized: {error}"))?;
                self.split_word(word.as_str().as_bytes(), &mut tokens);
            }
            tokens.extend(following);
        }
        Ok(tokens)
    }
}
