//! One interface over tokenizer files. It gives each token's bytes, which is all that streaming and grammars need.

mod json;
mod shield;
mod tekken;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

pub use self::shield::Shield;
pub(crate) use self::tekken::BOUNDARY;
use crate::checkpoint::Checkpoint;

/// Turns text into tokens, for one kind of file.
trait Splitter: Send + Sync {
    /// `breaker` keeps special tokens from matching across it, and is then dropped.
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>>;
}

#[derive(Clone, Default)]
struct Token {
    /// As the tokenizer's file spells it.
    name: String,
    bytes: Vec<u8>,
    special: bool,
}

pub struct Tokenizer {
    splitter: Box<dyn Splitter>,
    tokens: Vec<Token>,
    /// The tokens that are matched whole, special or not.
    added: HashMap<String, u32>,
    /// Whether a text is given a leading space, as SentencePiece does, which decoding takes off again.
    adds_space: bool,
    /// What goes before and after a text when special tokens are added.
    frame: [Vec<u32>; 2],
    /// Such as `bos_token`. Chat templates read these.
    roles: BTreeMap<String, String>,
}

impl Tokenizer {
    pub(crate) fn tekken(checkpoint: &Checkpoint) -> Result<Self> {
        tekken::read(
            &checkpoint.text("tekken.json")?.with_context(|| format!("{} has no tekken.json", checkpoint.name()))?,
        )
    }

    pub(crate) fn json(checkpoint: &Checkpoint, obeys_class: bool) -> Result<Self> {
        let text = checkpoint.text("tokenizer.json")?;
        json::read(
            checkpoint,
            &text.with_context(|| format!("{} has no tokenizer.json", checkpoint.name()))?,
            obeys_class,
        )
    }

    /// Special tokens in `text` count, unless `shield` has covered them.
    pub fn encode(&self, text: &str, shield: Option<&Shield>) -> Result<Vec<u32>> {
        self.splitter.split(text, shield.map(Shield::breaker))
    }

    /// What the tokenizer adds before and after a text, such as a BOS token.
    pub fn frame(&self) -> [&[u32]; 2] {
        [&self.frame[0], &self.frame[1]]
    }

    /// Empty for a row of the model's vocabulary that the tokenizer does not have.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.tokens.get(token as usize).map_or(&[], |token| &token.bytes)
    }

    pub fn name(&self, token: u32) -> &str {
        self.tokens.get(token as usize).map_or("", |token| &token.name)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.tokens.get(token as usize).is_some_and(|token| token.special)
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.bytes(token)).copied().collect();
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| self.adds_space).unwrap_or(&bytes)).into_owned()
    }

    /// The most bytes that one token stands for.
    pub fn longest_token(&self) -> usize {
        self.tokens.iter().map(|token| token.bytes.len()).max().unwrap_or(1)
    }

    pub fn added_token(&self, name: &str) -> Option<u32> {
        self.added.get(name).copied()
    }

    pub fn special_names(&self) -> impl Iterator<Item = &str> {
        self.added.iter().filter(|(_, token)| self.is_special(**token)).map(|(name, _)| name.as_str())
    }

    pub fn roles(&self) -> &BTreeMap<String, String> {
        &self.roles
    }

    pub fn role(&self, role: &str) -> Option<&str> {
        self.roles.get(role).map(String::as_str)
    }
}
