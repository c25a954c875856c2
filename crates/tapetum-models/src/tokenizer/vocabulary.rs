//! One interface over all kinds of tokenizer. It gives each token's bytes, which is all that streaming and grammars
//! need.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use serde_json::Value;

use super::shield::Shield;

/// Marks where a publisher's code tokenizes a prompt in separate parts. With such a model no token spans it, and it
/// becomes no token itself.
pub const BOUNDARY: char = '\u{fdd0}';

/// The version of a `tekken.json`, which names the format of its model's prompts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TekkenVersion {
    V3,
    V7,
    V11,
    V13,
}

/// Settings give a token as its text, or as an object that has it.
pub fn token_name(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// Returns the byte that a byte-fallback token such as `<0x0A>` stands for.
pub fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}

/// Tokenizing takes hundreds of times the memory of a text, so long texts go one at a time. They queue by size, so that
/// none waits for one that is far longer.
fn wait_for_turn(bytes: usize) -> Option<MutexGuard<'static, ()>> {
    static QUEUES: [(usize, Mutex<()>); 3] = [
        (1 << 20, Mutex::new(())),
        (128 << 10, Mutex::new(())),
        (16 << 10, Mutex::new(())),
    ];
    let (_, queue) = QUEUES.iter().find(|(least, _)| bytes >= *least)?;
    Some(queue.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Turns text into tokens, for one kind of file.
pub trait Splitter: Send + Sync {
    /// `breaker` keeps special tokens from matching across it, and is then dropped.
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>>;
}

struct SplitAtBoundaries(Box<dyn Splitter>);

impl Splitter for SplitAtBoundaries {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for part in text.split(BOUNDARY) {
            tokens.extend(self.0.split(part, breaker)?);
        }
        Ok(tokens)
    }
}

#[derive(Clone, Default)]
pub struct Token {
    /// The token as the tokenizer's file spells it.
    pub name: String,
    pub bytes: Vec<u8>,
    pub special: bool,
}

impl Token {
    /// Makes an added token, whose bytes are those of its name.
    pub fn whole(name: &str, special: bool) -> Self {
        Self {
            name: name.to_owned(),
            bytes: name.into(),
            special,
        }
    }
}

pub struct Tokenizer {
    pub(super) splitter: Box<dyn Splitter>,
    pub(super) tokens: Vec<Token>,
    /// The tokens that are matched whole, special or not.
    pub(super) added: HashMap<String, u32>,
    /// Whether a text is given a leading space, as SentencePiece does, which decoding takes off again.
    pub(super) adds_space: bool,
    /// The tokens that go before a text and after it, when special tokens are added.
    pub(super) frame: [Vec<u32>; 2],
    /// The name of the token in each role, such as `bos_token`. Chat templates read these.
    pub(super) roles: BTreeMap<String, String>,
    /// It is set for a tokenizer from `tekken.json`.
    pub(crate) tekken_version: Option<TekkenVersion>,
}

impl Tokenizer {
    /// Makes it obey [`BOUNDARY`].
    pub(crate) fn splitting_at_boundaries(self) -> Self {
        Self {
            splitter: Box::new(SplitAtBoundaries(self.splitter)),
            ..self
        }
    }

    /// Special tokens in `text` count, unless `shield` has covered them.
    pub fn encode(&self, text: &str, shield: Option<&Shield>) -> Result<Vec<u32>> {
        let _turn = wait_for_turn(text.len());
        self.splitter.split(text, shield.map(Shield::breaker))
    }

    /// What the tokenizer adds before and after a text, such as a BOS token.
    pub fn frame(&self) -> [&[u32]; 2] {
        [&self.frame[0], &self.frame[1]]
    }

    /// Returns no bytes for a row of the model's vocabulary that the tokenizer does not have.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.tokens
            .get(token as usize)
            .map_or(&[], |token| &token.bytes)
    }

    pub fn name(&self, token: u32) -> &str {
        self.tokens
            .get(token as usize)
            .map_or("", |token| &token.name)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.tokens
            .get(token as usize)
            .is_some_and(|token| token.special)
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens
            .iter()
            .flat_map(|&token| self.bytes(token))
            .copied()
            .collect();
        let text = match bytes.strip_prefix(b" ") {
            Some(rest) if self.adds_space => rest,
            _ => &bytes,
        };
        String::from_utf8_lossy(text).into_owned()
    }

    /// The most bytes that one token stands for.
    pub fn longest_token(&self) -> usize {
        self.tokens
            .iter()
            .map(|token| token.bytes.len())
            .max()
            .unwrap_or(1)
    }

    pub fn added_token(&self, name: &str) -> Option<u32> {
        self.added.get(name).copied()
    }

    pub fn special_names(&self) -> impl Iterator<Item = &str> {
        self.added
            .iter()
            .filter(|(_, token)| self.is_special(**token))
            .map(|(name, _)| name.as_str())
    }

    pub fn roles(&self) -> &BTreeMap<String, String> {
        &self.roles
    }

    pub fn role(&self, role: &str) -> Option<&str> {
        self.roles.get(role).map(String::as_str)
    }
}
