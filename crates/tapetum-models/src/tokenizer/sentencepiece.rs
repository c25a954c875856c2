//! SentencePiece's `tokenizer.model`, of the BPE kind, as the slow tokenizers of `transformers` drive it.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, ensure};
use prost::Message;
use tokenizers::AddedToken;

use super::merge::merge;
use super::whole::WholeTokens;
use super::{Splitter, Token, Tokenizer, token_name};
use crate::checkpoint::Settings;

const SPACE: &str = "▁";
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

struct SentencePiece {
    added: WholeTokens,
    user_defined: WholeTokens,
    /// The id, and the rank of the score.
    pieces: HashMap<Vec<u8>, (u32, u32)>,
    bytes: Vec<u32>,
    leading_space: LeadingSpace,
    named: HashSet<u32>,
    /// Added tokens that take the white space before them, and those that take what is after them.
    strips: [HashSet<u32>; 2],
}

fn byte_of(piece: &Piece) -> Option<u8> {
    u8::from_str_radix(
        piece
            .text
            .strip_prefix("<0x")?
            .strip_suffix('>')
            .filter(|_| piece.kind() == BYTE)?,
        16,
    )
    .ok()
}

pub fn read(bytes: &[u8], config: &Settings, roles: BTreeMap<String, String>) -> Result<Tokenizer> {
    let File {
        pieces,
        trainer,
        normalizer,
    } = File::decode(bytes)?;
    let byte_ids: BTreeMap<u8, u32> = pieces
        .iter()
        .zip(0..)
        .filter_map(|(piece, id)| Some((byte_of(piece)?, id)))
        .collect();
    ensure!(
        trainer.model_type == BPE
            && byte_ids.len() == 256
            && normalizer.character_map.is_empty()
            && !normalizer.drops_spaces(),
        "only BPE with byte fallback and no normalisation is implemented"
    );
    // InternLM keeps its turn markers among these spare pieces.
    let is_special = |piece: &Piece| {
        matches!(piece.kind(), UNKNOWN | CONTROL) || piece.text.starts_with("[UNUSED_TOKEN_")
    };
    let token = |piece: &Piece| match byte_of(piece) {
        _ if is_special(piece) => Token::whole(&piece.text, true),
        byte => Token {
            name: piece.text.clone(),
            bytes: byte.map_or_else(|| piece.text.replace(SPACE, " ").into(), |byte| vec![byte]),
            special: false,
        },
    };
    let mut tokens: Vec<Token> = pieces.iter().map(token).collect();
    let those = |wanted: &dyn Fn(&Piece) -> bool| {
        pieces
            .iter()
            .zip(0..)
            .filter(|(piece, _)| wanted(piece))
            .collect::<Vec<_>>()
    };
    let mut added: HashMap<String, u32> = those(&is_special)
        .into_iter()
        .map(|(piece, id)| (piece.text.clone(), id))
        .collect();

    let listed: BTreeMap<u32, AddedToken> = config.or("added_tokens_decoder", [].into())?;
    for (&id, token) in &listed {
        ensure!(
            (id as usize) < pieces.len() + (1 << 20),
            "{} lists token {id}",
            config.name("added_tokens_decoder")
        );
        tokens.resize(tokens.len().max(id as usize + 1), Token::default());
        tokens[id as usize] = Token::whole(&token.content, token.special);
        added.insert(token.content.clone(), id);
    }
    let stripping = |side: fn(&AddedToken) -> bool| {
        listed
            .iter()
            .filter(|(_, token)| side(token))
            .map(|(&id, _)| id)
            .collect()
    };
    let further: Vec<serde_json::Value> = config.or("additional_special_tokens", Vec::new())?;
    let named = roles
        .values()
        .map(String::as_str)
        .chain(further.iter().filter_map(token_name));

    let is_llama = config
        .or("tokenizer_class", String::new())?
        .starts_with("LlamaTokenizer");
    let leading_space = match (
        is_llama && !config.or("legacy", true)?,
        normalizer.adds_space() && config.or("add_prefix_space", true)?,
    ) {
        (_, false) => LeadingSpace::Never,
        (true, true) => LeadingSpace::Once,
        (false, true) => LeadingSpace::Always,
    };
    let mut scores: Vec<f32> = pieces.iter().map(|piece| piece.score).collect();
    scores.sort_unstable_by(|a, b| b.total_cmp(a));
    let rank = |piece: &Piece| {
        scores.partition_point(|score| score.total_cmp(&piece.score).is_gt()) as u32
    };
    let user_defined = those(&|piece| piece.kind() == USER_DEFINED && !is_special(piece));
    let splitter = SentencePiece {
        added: WholeTokens::new(added.iter().map(|(name, &id)| (name.as_str(), id)))?,
        user_defined: WholeTokens::new(
            user_defined
                .into_iter()
                .map(|(piece, id)| (piece.text.as_str(), id)),
        )?,
        pieces: those(&|piece| piece.kind() == NORMAL)
            .into_iter()
            .map(|(piece, id)| (piece.text.clone().into(), (id, rank(piece))))
            .collect(),
        bytes: byte_ids.into_values().collect(),
        leading_space,
        named: named.filter_map(|name| added.get(name).copied()).collect(),
        strips: [
            stripping(|token| token.lstrip),
            stripping(|token| token.rstrip),
        ],
    };
    let framing = |key, default, role: &str| {
        anyhow::Ok(if config.or(key, default)? {
            roles.get(role).and_then(|name| added.get(name)).copied()
        } else {
            None
        })
    };
    let frame = [
        framing("add_bos_token", true, "bos_token")?,
        framing("add_eos_token", false, "eos_token")?,
    ]
    .map(Vec::from_iter);
    Ok(Tokenizer {
        splitter: Box::new(splitter),
        tokens,
        added,
        adds_space: leading_space != LeadingSpace::Never,
        frame,
        roles,
    })
}

impl SentencePiece {
    fn split_plain(&self, text: &str, out: &mut Vec<u32>) {
        for (plain, following) in self.user_defined.cut(text) {
            let rank = |bytes: &[u8]| self.pieces.get(bytes).map(|(_, rank)| *rank);
            for part in merge(plain.as_bytes(), plain.chars().map(char::len_utf8), rank) {
                match self.pieces.get(part) {
                    Some((id, _)) => out.push(*id),
                    None => out.extend(part.iter().map(|&byte| self.bytes[usize::from(byte)])),
                }
            }
            out.extend(following);
        }
    }
}

impl Splitter for SentencePiece {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        // As Python has it.
        let is_space = |character: char| {
            character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
        };
        let (mut tokens, mut before) = (Vec::new(), None);
        for (mut plain, following) in self.added.cut(text) {
            let [strips_end, strips_start] = [(following, 0), (before, 1)]
                .map(|(token, side)| token.is_some_and(|id| self.strips[side].contains(&id)));
            plain = if strips_start {
                plain.trim_start_matches(is_space)
            } else {
                plain
            };
            plain = if strips_end {
                plain.trim_end_matches(is_space)
            } else {
                plain
            };
            let has_space = match self.leading_space {
                LeadingSpace::Never => false,
                LeadingSpace::Always => !plain.is_empty(),
                LeadingSpace::Once => {
                    before.is_none()
                        && (!plain.is_empty()
                            || following.is_some_and(|id| !self.named.contains(&id)))
                }
            };
            let plain = plain
                .replace(|character| Some(character) == breaker, "")
                .replace(' ', SPACE);
            self.split_plain(
                &[if has_space { SPACE } else { "" }, &plain].concat(),
                &mut tokens,
            );
            tokens.extend(following);
            before = following;
        }
        Ok(tokens)
    }
}
