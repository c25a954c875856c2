//! SentencePiece's `tokenizer.model`, of the BPE kind, as the slow tokenizers of `transformers` drive it.
//!
//! The `kitoken` crate (0.11) is not used. It has SentencePiece's ids for plain text, but not the rules of
//! `transformers` for added tokens and the spaces around them, which are most of this file. It differs on 20 of the 40
//! texts that are recorded from InternVL2's two such tokenizers. For example, it puts a `▁` before the `<s>` of `<s>
//! the`.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, ensure};
use prost::Message;
use tokenizers::AddedToken;

use super::merge::merge;
use super::vocabulary::{Splitter, Token, Tokenizer, fallback_byte, token_name};
use super::whole::WholeTokens;
use crate::checkpoint::Settings;

const SPACE: &str = "▁";

// These are values of the enumerations in `sentencepiece_model.proto`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;
const BPE: i32 = 2;

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    drops_spaces: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LeadingSpace {
    Never,
    /// Before each stretch between added tokens.
    Always,
    /// Before the whole text, unless that starts with a token that the settings name.
    Once,
}

#[derive(Clone, Copy)]
struct Ranked {
    id: u32,
    /// The place of the piece's score, from the highest down. Equal scores have the same rank.
    rank: u32,
}

struct SentencePiece {
    added: WholeTokens,
    user_defined: WholeTokens,
    pieces: HashMap<Vec<u8>, Ranked>,
    /// The fallback token of each byte.
    byte_ids: Vec<u32>,
    leading_space: LeadingSpace,
    /// The added tokens that have a role, or that the settings list as special.
    named: HashSet<u32>,
    /// The added tokens that swallow the white space before them.
    strips_left: HashSet<u32>,
    /// The added tokens that swallow the white space after them.
    strips_right: HashSet<u32>,
}

impl Piece {
    fn byte(&self) -> Option<u8> {
        if self.kind() == BYTE {
            fallback_byte(&self.text)
        } else {
            None
        }
    }

    fn is_special(&self) -> bool {
        // InternLM keeps its turn markers among these spare pieces.
        matches!(self.kind(), UNKNOWN | CONTROL) || self.text.starts_with("[UNUSED_TOKEN_")
    }

    fn token(&self) -> Token {
        if self.is_special() {
            return Token::whole(&self.text, true);
        }
        let bytes = match self.byte() {
            Some(byte) => vec![byte],
            None => self.text.replace(SPACE, " ").into_bytes(),
        };
        Token {
            name: self.text.clone(),
            bytes,
            special: false,
        }
    }
}

impl File {
    fn numbered_pieces(&self) -> impl Iterator<Item = (u32, &Piece)> {
        (0..).zip(&self.pieces)
    }

    /// Returns the fallback tokens in the order of their bytes.
    fn byte_ids(&self) -> Vec<u32> {
        let by_byte: BTreeMap<u8, u32> = self
            .numbered_pieces()
            .filter_map(|(id, piece)| Some((piece.byte()?, id)))
            .collect();
        by_byte.into_values().collect()
    }

    fn user_defined(&self) -> Result<WholeTokens> {
        let pieces = self
            .numbered_pieces()
            .filter(|(_, piece)| piece.kind() == USER_DEFINED && !piece.is_special());
        WholeTokens::new(pieces.map(|(id, piece)| (piece.text.as_str(), id)))
    }

    /// Returns the pieces that merging can make, by their text.
    fn ranked_pieces(&self) -> HashMap<Vec<u8>, Ranked> {
        let mut scores: Vec<f32> = self.pieces.iter().map(|piece| piece.score).collect();
        scores.sort_unstable_by(|a, b| b.total_cmp(a));
        let mut ranked = HashMap::new();
        for (id, piece) in self.numbered_pieces() {
            if piece.kind() == NORMAL {
                let rank =
                    scores.partition_point(|score| score.total_cmp(&piece.score).is_gt()) as u32;
                ranked.insert(piece.text.clone().into_bytes(), Ranked { id, rank });
            }
        }
        ranked
    }
}

pub fn read(bytes: &[u8], config: &Settings, roles: BTreeMap<String, String>) -> Result<Tokenizer> {
    let file = File::decode(bytes)?;
    let byte_ids = file.byte_ids();
    let normalizes = !file.normalizer.character_map.is_empty() || file.normalizer.drops_spaces();
    ensure!(
        file.trainer.model_type == BPE && byte_ids.len() == 256 && !normalizes,
        "only BPE with byte fallback and no normalisation is implemented"
    );

    let mut tokens: Vec<Token> = file.pieces.iter().map(Piece::token).collect();
    let mut added = HashMap::new();
    for (id, piece) in file.numbered_pieces() {
        if piece.is_special() {
            added.insert(piece.text.clone(), id);
        }
    }
    let listed: BTreeMap<u32, AddedToken> = config.or("added_tokens_decoder", BTreeMap::new())?;
    for (&id, token) in &listed {
        // A wild id would otherwise allocate gigabytes.
        ensure!(
            (id as usize) < file.pieces.len() + (1 << 20),
            "{} lists token {id}",
            config.name("added_tokens_decoder")
        );
        tokens.resize(tokens.len().max(id as usize + 1), Token::default());
        tokens[id as usize] = Token::whole(&token.content, token.special);
        added.insert(token.content.clone(), id);
    }

    let listed_where = |wanted: fn(&AddedToken) -> bool| {
        listed
            .iter()
            .filter(|(_, token)| wanted(token))
            .map(|(&id, _)| id)
            .collect()
    };
    let leading_space = read_leading_space(config, &file.normalizer)?;
    let splitter = SentencePiece {
        added: WholeTokens::new(added.iter().map(|(name, &id)| (name.as_str(), id)))?,
        user_defined: file.user_defined()?,
        pieces: file.ranked_pieces(),
        byte_ids,
        leading_space,
        named: read_named(config, &roles, &added)?,
        strips_left: listed_where(|token| token.lstrip),
        strips_right: listed_where(|token| token.rstrip),
    };
    Ok(Tokenizer {
        splitter: Box::new(splitter),
        tokens,
        frame: read_frame(config, &roles, &added)?,
        added,
        adds_space: leading_space != LeadingSpace::Never,
        roles,
        tekken_version: None,
    })
}

fn read_leading_space(config: &Settings, normalizer: &Normalizer) -> Result<LeadingSpace> {
    if !normalizer.adds_space() || !config.or("add_prefix_space", true)? {
        return Ok(LeadingSpace::Never);
    }
    let class = config.or("tokenizer_class", String::new())?;
    if class.starts_with("LlamaTokenizer") && !config.or("legacy", true)? {
        return Ok(LeadingSpace::Once);
    }
    Ok(LeadingSpace::Always)
}

fn read_named(
    config: &Settings,
    roles: &BTreeMap<String, String>,
    added: &HashMap<String, u32>,
) -> Result<HashSet<u32>> {
    let additional: Vec<serde_json::Value> = config.or("additional_special_tokens", Vec::new())?;
    let mut names: Vec<&str> = roles.values().map(String::as_str).collect();
    names.extend(additional.iter().filter_map(token_name));
    Ok(names
        .into_iter()
        .filter_map(|name| added.get(name).copied())
        .collect())
}

fn read_frame(
    config: &Settings,
    roles: &BTreeMap<String, String>,
    added: &HashMap<String, u32>,
) -> Result<[Vec<u32>; 2]> {
    let token_in = |role: &str| added.get(roles.get(role)?).copied();
    let mut before = Vec::new();
    if config.or("add_bos_token", true)? {
        before.extend(token_in("bos_token"));
    }
    let mut after = Vec::new();
    if config.or("add_eos_token", false)? {
        after.extend(token_in("eos_token"));
    }
    Ok([before, after])
}

/// Python's `str.strip` also takes the four separator controls.
fn is_python_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

impl SentencePiece {
    /// Takes off the white space that the added tokens on either side swallow.
    fn strip<'a>(
        &self,
        preceding: Option<u32>,
        mut text: &'a str,
        following: Option<u32>,
    ) -> &'a str {
        if preceding.is_some_and(|id| self.strips_right.contains(&id)) {
            text = text.trim_start_matches(is_python_space);
        }
        if following.is_some_and(|id| self.strips_left.contains(&id)) {
            text = text.trim_end_matches(is_python_space);
        }
        text
    }

    fn gets_leading_space(
        &self,
        preceding: Option<u32>,
        text: &str,
        following: Option<u32>,
    ) -> bool {
        match self.leading_space {
            LeadingSpace::Never => false,
            LeadingSpace::Always => !text.is_empty(),
            LeadingSpace::Once => {
                let unnamed_follows = following.is_some_and(|id| !self.named.contains(&id));
                preceding.is_none() && (!text.is_empty() || unnamed_follows)
            }
        }
    }

    /// Splits text that has no added tokens, and whose spaces have been replaced.
    fn split_plain(&self, text: &str, out: &mut Vec<u32>) {
        let rank = |bytes: &[u8]| self.pieces.get(bytes).map(|piece| piece.rank);
        for (plain, following) in self.user_defined.cut(text) {
            for part in merge(plain.as_bytes(), plain.chars().map(char::len_utf8), rank) {
                match self.pieces.get(part) {
                    Some(piece) => out.push(piece.id),
                    None => out.extend(part.iter().map(|&byte| self.byte_ids[usize::from(byte)])),
                }
            }
            out.extend(following);
        }
    }
}

impl Splitter for SentencePiece {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        let mut preceding = None;
        for (plain, following) in self.added.cut(text) {
            let plain = self.strip(preceding, plain, following);
            let mut spelled = plain
                .replace(|character| Some(character) == breaker, "")
                .replace(' ', SPACE);
            if self.gets_leading_space(preceding, plain, following) {
                spelled.insert_str(0, SPACE);
            }
            self.split_plain(&spelled, &mut tokens);
            tokens.extend(following);
            preceding = following;
        }
        Ok(tokens)
    }
}
