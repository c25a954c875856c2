//! One interface over tokenizer files. It gives each token's bytes, which is all that streaming and grammars need.

mod json;
mod merge;
mod ranked;
mod sentencepiece;
mod shield;
mod tekken;
mod whole;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub use self::shield::Shield;
use crate::checkpoint::Checkpoint;

/// For publishers who tokenize a prompt in parts. With their models no token spans it, and it gives none.
pub const BOUNDARY: char = '\u{fdd0}';

const ROLES: [&str; 8] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "image_token",
    "boi_token",
    "eoi_token",
];

/// Settings give a token as its text, or as an object that has it.
fn token_name(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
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
trait Splitter: Send + Sync {
    /// `breaker` keeps special tokens from matching across it, and is then dropped.
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>>;
}

struct InParts(Box<dyn Splitter>);

impl Splitter for InParts {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        Ok(text
            .split(BOUNDARY)
            .map(|part| self.0.split(part, breaker))
            .collect::<Result<Vec<_>>>()?
            .concat())
    }
}

#[derive(Clone, Default)]
struct Token {
    /// As the tokenizer's file spells it.
    name: String,
    bytes: Vec<u8>,
    special: bool,
}

impl Token {
    fn whole(name: &str, special: bool) -> Self {
        Self {
            name: name.to_owned(),
            bytes: name.into(),
            special,
        }
    }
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
            &checkpoint
                .text("tekken.json")?
                .with_context(|| format!("{} has no tekken.json", checkpoint.name()))?,
        )
    }

    /// Reads the first kind of file that the checkpoint has. With `obeys_class`, its class may change the pipeline.
    pub(crate) fn read(checkpoint: &Checkpoint, obeys_class: bool) -> Result<Self> {
        let config = checkpoint.settings("tokenizer_config.json")?;
        let (extra, older) = (
            config.section("extra_special_tokens"),
            checkpoint.settings("special_tokens_map.json")?,
        );
        let name = |role| {
            [&config, &extra, &older]
                .into_iter()
                .find_map(|file| token_name(file.value(role)?))
        };
        let roles = ROLES
            .into_iter()
            .filter_map(|role| Some((role.to_owned(), name(role)?.to_owned())))
            .collect();
        if let Some(text) = checkpoint.text("tokenizer.json")? {
            return json::read(&text, &config, roles, obeys_class);
        }
        if let Some(path) = checkpoint.file("tokenizer.model")? {
            return sentencepiece::read(&std::fs::read(path)?, &config, roles)
                .context("tokenizer.model cannot be used");
        }
        if let Some(text) = checkpoint.text("qwen.tiktoken")? {
            return ranked::read_qwen(&text).context("qwen.tiktoken is not valid");
        }
        match (
            checkpoint.text("vocab.json")?,
            checkpoint.text("merges.txt")?,
        ) {
            (Some(vocabulary), Some(merges)) => json::read(
                &json::assemble(&vocabulary, &merges, &config)?,
                &config,
                roles,
                false,
            ),
            _ => bail!(
                "{} has no tokenizer.json, nor any other tokenizer file",
                checkpoint.name()
            ),
        }
    }

    /// Older checkpoints list added tokens only in `added_tokens.json`. Unknown here, they would be split as text.
    pub(crate) fn check_added_tokens(
        &self,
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
                self.added_token(name).is_some() || listed.get::<usize>(name)? >= vocabulary,
                "added_tokens.json has {name}, which added_tokens_decoder in tokenizer_config.json lacks; save the \
                 tokenizer again with a current transformers"
            );
        }
        Ok(())
    }

    /// Makes it obey [`BOUNDARY`].
    pub(crate) fn in_parts(self) -> Self {
        Self {
            splitter: Box::new(InParts(self.splitter)),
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

    /// Empty for a row of the model's vocabulary that the tokenizer does not have.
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
        String::from_utf8_lossy(
            bytes
                .strip_prefix(b" ")
                .filter(|_| self.adds_space)
                .unwrap_or(&bytes),
        )
        .into_owned()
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
