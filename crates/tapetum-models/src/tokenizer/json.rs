//! `tokenizer.json`, with the changes that `transformers` makes to it from `tokenizer_config.json`.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Encoding, Model, OffsetType, PreTokenizer};

use super::ranked::QWEN_WORDS;
use super::{Splitter, Token, Tokenizer};
use crate::checkpoint::Settings;

/// The `tokenizer.json` that Qwen2's `vocab.json` and `merges.txt` stand for.
pub fn assemble(vocabulary: &str, merges: &str, config: &Settings) -> Result<String> {
    config.require("tokenizer_class", "Qwen2Tokenizer".to_owned())?;
    let vocabulary: Value = serde_json::from_str(vocabulary).context("vocab.json is not valid")?;
    let merges: Vec<&str> = merges
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let words = json!({"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false});
    let file = json!({
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    Ok(file.to_string())
}

pub fn read(
    text: &str,
    config: &Settings,
    roles: BTreeMap<String, String>,
    obeys_class: bool,
) -> Result<Tokenizer> {
    let invalid = |error| anyhow!("tokenizer.json is not valid: {error}");
    let mut inner = tokenizers::Tokenizer::from_bytes(text).map_err(invalid)?;
    inner
        .with_padding(None)
        .with_truncation(None)
        .map_err(invalid)?;
    let decoder = serde_json::to_string(&inner.get_decoder())?;
    let byte_level = decoder.contains("ByteLevel");

    if obeys_class {
        follow_class(&mut inner, config, byte_level)?;
    }
    let mut listed: Vec<(u32, AddedToken)> = config
        .or::<BTreeMap<u32, AddedToken>>("added_tokens_decoder", [].into())?
        .into_iter()
        .collect();
    listed.retain(|(_, token)| {
        !inner
            .get_added_vocabulary()
            .get_vocab()
            .contains_key(&token.content)
    });
    inner
        .add_tokens(listed.into_iter().map(|(_, token)| token))
        .map_err(invalid)?;

    let probe = Encoding::from_tokens(
        vec![tokenizers::Token::new(u32::MAX, String::new(), (0, 0))],
        0,
    );
    let framed = inner.post_process(probe, None, true).map_err(invalid)?;
    let mut sides = framed
        .get_ids()
        .split(|&token| token == u32::MAX)
        .map(<[u32]>::to_vec);

    Ok(Tokenizer {
        tokens: vocabulary(&inner, byte_level),
        added: inner
            .get_added_vocabulary()
            .get_vocab()
            .iter()
            .map(|(name, &token)| (name.clone(), token))
            .collect(),
        adds_space: decoder.contains("Strip") || decoder.contains("Metaspace"),
        frame: [(); 2].map(|()| sides.next().unwrap_or_default()),
        roles,
        splitter: Box::new(inner),
    })
}

/// For these two classes, `transformers` takes only the vocabulary from the file and builds the rest itself.
fn follow_class(
    inner: &mut tokenizers::Tokenizer,
    config: &Settings,
    byte_level: bool,
) -> Result<()> {
    match config
        .or("tokenizer_class", String::new())?
        .trim_end_matches("Fast")
    {
        "GPT2Tokenizer" => inner.with_pre_tokenizer(Some(ByteLevel::new(
            config.or("add_prefix_space", false)?,
            true,
            true,
        ))),
        "LlamaTokenizer" if !byte_level => {
            let scheme = match (
                config.or("add_prefix_space", true)?,
                config.or("legacy", false)?,
            ) {
                (false, _) => PrependScheme::Never,
                (true, false) => PrependScheme::First,
                (true, true) => PrependScheme::Always,
            };
            inner.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)))
        }
        _ => return Ok(()),
    };
    inner
        .with_normalizer(None::<NormalizerWrapper>)
        .map_err(|error| anyhow!(error))?;
    Ok(())
}

fn vocabulary(inner: &tokenizers::Tokenizer, byte_level: bool) -> Vec<Token> {
    // A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on, in order.
    let (printable, hidden): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    let alphabet: HashMap<char, u8> = printable
        .into_iter()
        .map(|byte| (char::from(byte), byte))
        .chain(('\u{100}'..).zip(hidden))
        .collect();
    let spelled_bytes = |name: &str| -> Option<Vec<u8>> {
        if byte_level {
            return name
                .chars()
                .map(|character| alphabet.get(&character).copied())
                .collect();
        }
        let fallback = name
            .strip_prefix("<0x")
            .and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
        Some(fallback.map_or_else(|| name.replace('▁', " ").into_bytes(), |byte| vec![byte]))
    };

    let (names, added) = (inner.get_vocab(true), inner.get_added_tokens_decoder());
    let mut tokens =
        vec![Token::default(); names.values().max().map_or(0, |&last| last as usize + 1)];
    for (name, id) in names {
        let special = added.get(&id).is_some_and(|token| token.special);
        let bytes = spelled_bytes(&name)
            .filter(|_| !special)
            .unwrap_or_else(|| name.clone().into_bytes());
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
            if let Some(breaker) = breaker.filter(|&breaker| text.contains(breaker)) {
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
