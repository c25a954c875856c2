//! Log-probabilities in the shapes of chat, of completions and of vLLM's `prompt_logprobs`.

use serde_json::{Map, Value, json};
use tapetum_engine::{Score, Token};
use tapetum_models::tokenizer::Tokenizer;

/// JSON has no infinity.
const FLOOR: f32 = -9999.0;

pub struct Logprobs<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Tokens read `token_id:42`.
    pub as_ids: bool,
}

impl Logprobs<'_> {
    fn name(&self, token: u32) -> String {
        if self.as_ids {
            format!("token_id:{token}")
        } else {
            String::from_utf8_lossy(self.tokenizer.bytes(token)).into_owned()
        }
    }

    pub fn chat(&self, tokens: &[Token]) -> Vec<Value> {
        let entry = |token: u32, logprob: f32| json!({"token": self.name(token), "logprob": logprob.max(FLOOR), "bytes": self.tokenizer.bytes(token)});
        let step = |token: &Token| {
            let score = token.score.as_ref()?;
            let mut step = entry(token.id, score.logprob);
            step["top_logprobs"] = score
                .top
                .iter()
                .map(|&(token, logprob)| entry(token, logprob))
                .collect();
            Some(step)
        };
        tokens.iter().filter_map(step).collect()
    }

    /// `offset` counts the characters before these tokens, and is moved past them.
    pub fn completion<'t>(
        &self,
        tokens: impl Iterator<Item = (u32, Option<&'t Score>)>,
        offset: &mut usize,
    ) -> Value {
        let (mut offsets, mut names, mut logprobs, mut tops) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (token, score) in tokens {
            offsets.push(*offset);
            *offset += self
                .tokenizer
                .bytes(token)
                .iter()
                .filter(|&&byte| byte & 0xc0 != 0x80)
                .count();
            names.push(self.name(token));
            logprobs.push(score.map(|score| score.logprob.max(FLOOR)));
            let entry =
                |(token, logprob): (u32, f32)| (self.name(token), Value::from(logprob.max(FLOOR)));
            tops.push(score.map(|score| {
                score
                    .top
                    .iter()
                    .copied()
                    .chain([(token, score.logprob)])
                    .map(entry)
                    .collect::<Map<_, _>>()
            }));
        }
        json!({"text_offset": offsets, "tokens": names, "token_logprobs": logprobs, "top_logprobs": tops})
    }

    /// One position, by token id: the actual token, and then the likeliest others.
    pub fn ranked(&self, token: u32, score: &Score) -> Value {
        let others = score
            .top
            .iter()
            .zip(1..)
            .filter(|((other, _), _)| *other != token)
            .map(|(&(other, logprob), rank)| (other, logprob, rank));
        let entry = |(token, logprob, rank): (u32, f32, usize)| {
            let text = String::from_utf8_lossy(self.tokenizer.bytes(token));
            (
                token.to_string(),
                json!({"logprob": logprob.max(FLOOR), "rank": rank, "decoded_token": text}),
            )
        };
        [(token, score.logprob, score.rank)]
            .into_iter()
            .chain(others)
            .map(entry)
            .collect()
    }

    pub fn prompt(&self, tokens: &[u32], scores: &[Score]) -> Value {
        let steps = tokens[1..]
            .iter()
            .zip(scores)
            .map(|(&token, score)| self.ranked(token, score));
        [Value::Null].into_iter().chain(steps).collect()
    }
}
