//! Log-probabilities in the shapes of chat, of completions and of vLLM's `prompt_logprobs`.
//!
//! They are most of a large reply, so they borrow their texts and bytes from the tokenizer, and those of a
//! position exist only while it is written.

use std::borrow::Cow;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use tapetum_engine::{Score, Token};
use tapetum_models::tokenizer::Tokenizer;

use crate::service::{Generation, finite_logprob, ranked_tokens};

/// The shortest text of a [`TokenLogprob`].
pub const LEAST_ENTRY_BYTES: usize = r#"{"token":"","logprob":0.0,"bytes":[]}"#.len();

#[derive(Clone, Serialize, JsonSchema)]
pub struct TokenLogprob<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
}

/// One position of a chat answer.
#[derive(Clone, Serialize, JsonSchema)]
pub struct ChatLogprob<'a> {
    #[serde(flatten)]
    chosen: TokenLogprob<'a>,
    top_logprobs: Vec<TokenLogprob<'a>>,
}

/// The positions of a chat answer.
pub struct ChatLogprobs<'a> {
    pub logprobs: Logprobs<'a>,
    pub tokens: &'a [Token],
}

impl Serialize for ChatLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let positions = self.tokens.chunks(1);
        serializer.collect_seq(positions.flat_map(|token| self.logprobs.chat(token)))
    }
}

/// The likeliest tokens at one position of a completion.
struct Likeliest<'a> {
    logprobs: Logprobs<'a>,
    token: u32,
    score: &'a Score,
}

impl Serialize for Likeliest<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let by_name = self.logprobs.by_name(self.token, self.score);
        by_name.serialize(serializer)
    }
}

/// Each list has one entry for each token. The first token of a prompt has no log-probability.
#[derive(Default, Serialize, JsonSchema)]
pub struct CompletionLogprobs<'a> {
    /// In characters.
    text_offset: Vec<usize>,
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f64>>,
    #[schemars(with = "Vec<Option<IndexMap<String, f64>>>")]
    top_logprobs: Vec<Option<Likeliest<'a>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct RankedLogprob<'a> {
    logprob: f64,
    /// The likeliest token has rank 1.
    rank: usize,
    decoded_token: Cow<'a, str>,
}

/// One position, by token id: the actual token, and then the likeliest others.
pub type RankedLogprobs<'a> = IndexMap<u32, RankedLogprob<'a>>;

/// One entry for each token of a prompt. The first is null.
pub type PromptLogprobs<'a> = Vec<Option<RankedLogprobs<'a>>>;

#[derive(Clone, Copy)]
pub struct Logprobs<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Tokens read `token_id:42`.
    pub as_ids: bool,
}

/// A token may hold part of a character, which counts where it begins.
fn count_characters(utf8: &[u8]) -> usize {
    let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
    utf8.iter().filter(|&&byte| !is_continuation(byte)).count()
}

impl<'a> Logprobs<'a> {
    fn text(self, token: u32) -> Cow<'a, str> {
        String::from_utf8_lossy(self.tokenizer.bytes(token))
    }

    fn name(self, token: u32) -> Cow<'a, str> {
        if self.as_ids {
            format!("token_id:{token}").into()
        } else {
            self.text(token)
        }
    }

    /// Tokens that were not scored are left out.
    pub fn chat(self, tokens: &[Token]) -> Vec<ChatLogprob<'a>> {
        let entry = |&(token, logprob): &(u32, f32)| TokenLogprob {
            token: self.name(token),
            logprob: finite_logprob(logprob),
            bytes: self.tokenizer.bytes(token),
        };
        let position = |token: &Token| {
            let score = token.score.as_ref()?;
            Some(ChatLogprob {
                chosen: entry(&(token.id, score.logprob)),
                top_logprobs: score.top.iter().map(entry).collect(),
            })
        };
        tokens.iter().filter_map(position).collect()
    }

    /// The likeliest tokens at a position, and the actual one.
    fn by_name(self, token: u32, score: &Score) -> IndexMap<Cow<'a, str>, f64> {
        let entries = score.top.iter().copied().chain([(token, score.logprob)]);
        let entry = |(token, logprob)| (self.name(token), finite_logprob(logprob));
        entries.map(entry).collect()
    }

    /// `offset` counts the characters before these tokens, and is moved past them.
    pub fn completion(
        self,
        tokens: impl Iterator<Item = (u32, Option<&'a Score>)>,
        offset: &mut usize,
    ) -> CompletionLogprobs<'a> {
        let mut lists = CompletionLogprobs::default();
        for (token, score) in tokens {
            let logprob = score.map(|score| finite_logprob(score.logprob));
            let likeliest = score.map(|score| Likeliest {
                logprobs: self,
                token,
                score,
            });
            lists.text_offset.push(*offset);
            lists.tokens.push(self.name(token));
            lists.token_logprobs.push(logprob);
            lists.top_logprobs.push(likeliest);
            *offset += count_characters(self.tokenizer.bytes(token));
        }
        lists
    }

    pub fn ranked(self, token: u32, score: &Score) -> RankedLogprobs<'a> {
        let mut position = IndexMap::with_capacity(score.top.len() + 1);
        for ranked in ranked_tokens(token, score) {
            let entry = RankedLogprob {
                logprob: ranked.logprob,
                rank: ranked.rank,
                decoded_token: self.text(ranked.id),
            };
            position.insert(ranked.id, entry);
        }
        position
    }

    pub fn prompt(self, generation: &Generation) -> PromptLogprobs<'a> {
        let scored_tokens = &generation.prompt.tokens()[1..];
        let mut positions = vec![None];
        for (&token, score) in scored_tokens.iter().zip(&generation.start.prompt_scores) {
            positions.push(Some(self.ranked(token, score)));
        }
        positions
    }
}
