//! `tokenizer.json`, with the changes that `transformers` makes to it from `tokenizer_config.json`.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Encoding, Model, OffsetType, PreTokenizer};

use super::ranked::QWEN_WORDS;
use super::vocabulary::{Splitter, Token, Tokenizer, fallback_byte};
use crate::checkpoint::Settings;

/// The key with which settings say that the file's pattern for words is wrong, as Mistral Small 3.1's is.
pub const FIX_MISTRAL_REGEX: &str = "fix_mistral_regex";

/// The pattern that Mistral's models were trained with.
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

fn as_bytes() -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})
}

/// Describes the pre-tokenizer that cuts text into the matches of `pattern`, and spells those as bytes.
fn split_by(pattern: &str) -> Value {
    let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({"type": "Sequence", "pretokenizers": [words, as_bytes()]})
}

/// The `tokenizer.json` that Qwen2's `vocab.json` and `merges.txt` stand for.
pub fn assemble(vocabulary: &str, merges: &str, config: &Settings) -> Result<String> {
    config.require("tokenizer_class", "Qwen2Tokenizer".to_owned())?;
    let vocabulary: Value = serde_json::from_str(vocabulary).context("vocab.json is not valid")?;
    let merges: Vec<&str> = merges
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .collect();
    let file = json!({
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": split_by(QWEN_WORDS),
        "decoder": as_bytes(),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    Ok(file.to_string())
}

fn invalid(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("tokenizer.json is not valid: {error}")
}

pub fn read(
    text: &str,
    config: &Settings,
    roles: BTreeMap<String, String>,
    obeys_class: bool,
) -> Result<Tokenizer> {
    let mut inner = tokenizers::Tokenizer::from_bytes(text).map_err(invalid)?;
    inner
        .with_padding(None)
        .with_truncation(None)
        .map_err(invalid)?;
    // A decoder may be a nested sequence of steps, and its JSON names them all.
    let decoder = serde_json::to_string(&inner.get_decoder())?;
    let byte_level = decoder.contains("ByteLevel");
    if obeys_class {
        follow_class(&mut inner, config, byte_level)?;
    }
    if byte_level && config.or(FIX_MISTRAL_REGEX, false)? {
        let steps: PreTokenizerWrapper = serde_json::from_str(&split_by(TEKKEN_WORDS).to_string())?;
        inner.with_pre_tokenizer(Some(steps));
    }
    add_listed_tokens(&mut inner, config)?;

    let added = inner.get_added_vocabulary().get_vocab().iter();
    Ok(Tokenizer {
        tokens: vocabulary(&inner, byte_level),
        added: added.map(|(name, &token)| (name.clone(), token)).collect(),
        adds_space: decoder.contains("Strip") || decoder.contains("Metaspace"),
        frame: find_frame(&inner)?,
        roles,
        tekken_version: None,
        splitter: Box::new(inner),
    })
}

/// Adds the tokens that only `tokenizer_config.json` lists, in the order of their ids.
fn add_listed_tokens(inner: &mut tokenizers::Tokenizer, config: &Settings) -> Result<()> {
    let listed: BTreeMap<u32, AddedToken> = config.or("added_tokens_decoder", BTreeMap::new())?;
    let known = inner.get_added_vocabulary().get_vocab();
    let missing: Vec<AddedToken> = listed
        .into_values()
        .filter(|token| !known.contains_key(&token.content))
        .collect();
    inner.add_tokens(missing).map_err(invalid)?;
    Ok(())
}

/// Finds what the post-processor puts before and after a text, by giving it a token that no vocabulary has.
fn find_frame(inner: &tokenizers::Tokenizer) -> Result<[Vec<u32>; 2]> {
    const PROBE: u32 = u32::MAX;
    let probe = tokenizers::Token::new(PROBE, String::new(), (0, 0));
    let encoding = Encoding::from_tokens(vec![probe], 0);
    let framed = inner.post_process(encoding, None, true).map_err(invalid)?;
    let mut sides = framed.get_ids().split(|&token| token == PROBE);
    let before = sides.next().unwrap_or_default();
    let after = sides.next().unwrap_or_default();
    Ok([before.to_vec(), after.to_vec()])
}

/// For these two classes, `transformers` takes only the vocabulary from the file and builds the rest itself.
fn follow_class(
    inner: &mut tokenizers::Tokenizer,
    config: &Settings,
    byte_level: bool,
) -> Result<()> {
    let class = config.or("tokenizer_class", String::new())?;
    match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" => {
            let adds_space = config.or("add_prefix_space", false)?;
            inner.with_pre_tokenizer(Some(ByteLevel::new(adds_space, true, true)));
        }
        "LlamaTokenizer" if !byte_level => {
            let adds_space = config.or("add_prefix_space", true)?;
            let is_legacy = config.or("legacy", false)?;
            let scheme = match (adds_space, is_legacy) {
                (false, _) => PrependScheme::Never,
                (true, false) => PrependScheme::First,
                (true, true) => PrependScheme::Always,
            };
            inner.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        }
        _ => return Ok(()),
    }
    inner
        .with_normalizer(None::<NormalizerWrapper>)
        .map_err(|error| anyhow!(error))?;
    Ok(())
}

/// A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on, in order.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    let mut alphabet: HashMap<char, u8> = ('\u{100}'..).zip(others).collect();
    for byte in printable {
        alphabet.insert(char::from(byte), byte);
    }
    alphabet
}

fn vocabulary(inner: &tokenizers::Tokenizer, byte_level: bool) -> Vec<Token> {
    let alphabet = byte_level_alphabet();
    let spelled_bytes = |name: &str| -> Vec<u8> {
        if byte_level {
            // An added token may have characters outside the alphabet, and then stands for itself.
            let bytes: Option<Vec<u8>> = name
                .chars()
                .map(|character| alphabet.get(&character).copied())
                .collect();
            return bytes.unwrap_or_else(|| name.into());
        }
        match fallback_byte(name) {
            Some(byte) => vec![byte],
            None => name.replace('▁', " ").into_bytes(),
        }
    };

    let ids = inner.get_vocab(true);
    let added = inner.get_added_tokens_decoder();
    let count = ids.values().max().map_or(0, |&last| last as usize + 1);
    let mut tokens = vec![Token::default(); count];
    for (name, id) in ids {
        let special = added.get(&id).is_some_and(|token| token.special);
        let bytes = if special {
            name.clone().into_bytes()
        } else {
            spelled_bytes(&name)
        };
        tokens[id as usize] = Token {
            name,
            bytes,
            special,
        };
    }
    tokens
}

impl Splitter for tokenizers::Tokenizer {
    /// The library's own steps, with the breaker dropped once added tokens have been matched.
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let steps = || -> tokenizers::Result<Encoding> {
            let mut pieces = self
                .get_added_vocabulary()
                .extract_and_normalize(self.get_normalizer(), text);
            if let Some(breaker) = breaker
                && text.contains(breaker)
            {
                pieces.normalize(|piece| {
                    piece.filter(|character| character != breaker);
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = self.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| self.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        let encoding =
            steps().map_err(|error| anyhow!("the text could not be tokenized: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }
}
