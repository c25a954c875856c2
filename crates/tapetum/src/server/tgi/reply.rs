//! TGI's replies, whole and streamed.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::{Choice, Finish, Token};

use crate::server::shrinking::Shrinking;
use crate::service::Generation;

#[derive(Serialize, JsonSchema)]
pub struct GenerateReply<'a> {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<GenerateDetails<'a>>,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
struct GenerateDetails<'a> {
    #[serde(flatten)]
    best: AnswerDetails<'a>,
    /// The other answers, from the likeliest.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<OtherAnswer<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct OtherAnswer<'a> {
    #[serde(flatten)]
    details: AnswerDetails<'a>,
    generated_text: String,
}

#[derive(Serialize, JsonSchema)]
struct AnswerDetails<'a> {
    finish_reason: TgiFinishReason,
    generated_tokens: usize,
    /// It is null for greedy decoding.
    seed: Option<u64>,
    /// The prompt's tokens, if `decoder_input_details` is set.
    prefill: Vec<TgiToken<'a>>,
    tokens: Vec<TgiToken<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<TgiToken<'a>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct StreamEvent<'a> {
    /// It counts from 1.
    index: usize,
    token: TgiToken<'a>,
    /// Only the last event has it.
    generated_text: Option<&'a str>,
    details: Option<StreamDetails>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<TgiToken<'a>>,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
struct StreamDetails {
    finish_reason: TgiFinishReason,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

#[derive(Serialize, JsonSchema)]
struct TgiToken<'a> {
    id: u32,
    text: Cow<'a, str>,
    logprob: Option<f64>,
    /// Clients leave such a token out of the answer.
    special: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TgiFinishReason {
    EosToken,
    StopSequence,
    Length,
}

impl TgiFinishReason {
    fn of(finish: Option<&Finish>) -> Self {
        match finish {
            Some(Finish::End) => Self::EosToken,
            Some(Finish::StopText(_) | Finish::StopToken(_) | Finish::Repetition) => {
                Self::StopSequence
            }
            Some(Finish::Length) | None => Self::Length,
        }
    }
}

/// Writes the reply to one request.
pub struct ReplyWriter {
    pub generation: Generation,
    pub has_details: bool,
    /// It goes before the answer, and is the prompt if `return_full_text` is set.
    pub prefix: String,
    pub seed: Option<u64>,
}

impl ReplyWriter {
    fn token(&self, id: u32, logprob: Option<f32>) -> TgiToken<'_> {
        let spec = &self.generation.spec;
        TgiToken {
            id,
            text: String::from_utf8_lossy(spec.tokenizer.bytes(id)),
            logprob: logprob.map(f64::from),
            special: spec.hides(id),
        }
    }

    /// Unless the token is special, its text is what it has added to the answer.
    fn generated_token<'a>(&'a self, token: &'a Token) -> TgiToken<'a> {
        let logprob = token.score.as_ref().map(|score| score.logprob);
        let mut described = self.token(token.id, logprob);
        if !described.special {
            described.text = token.text.as_str().into();
        }
        described
    }

    fn top_tokens(&self, token: &Token) -> Vec<TgiToken<'_>> {
        let Some(score) = &token.score else {
            return Vec::new();
        };
        let describe = |&(id, logprob): &(u32, f32)| self.token(id, Some(logprob));
        score.top.iter().map(describe).collect()
    }

    fn prefill(&self) -> Vec<TgiToken<'_>> {
        let scores = &self.generation.start.prompt_scores;
        if scores.is_empty() {
            return Vec::new();
        }
        // The prompt's first token has no score.
        let logprobs = scores.iter().map(|score| Some(score.logprob));
        let logprobs = std::iter::once(None).chain(logprobs);
        let scored = self.generation.prompt.tokens().iter().zip(logprobs);
        scored
            .map(|(&id, logprob)| self.token(id, logprob))
            .collect()
    }

    fn details<'a>(&'a self, answer: &'a Choice) -> AnswerDetails<'a> {
        let tokens = &answer.tokens;
        let mut top_tokens: Vec<_> = tokens.iter().map(|token| self.top_tokens(token)).collect();
        if top_tokens.iter().all(Vec::is_empty) {
            top_tokens.clear();
        }
        AnswerDetails {
            finish_reason: TgiFinishReason::of(answer.finish()),
            generated_tokens: tokens.len(),
            seed: self.seed,
            prefill: self.prefill(),
            tokens: tokens
                .iter()
                .map(|token| self.generated_token(token))
                .collect(),
            top_tokens,
        }
    }

    fn text(&self, answer: &Choice) -> String {
        format!("{}{}", self.prefix, answer.text())
    }

    /// TGI ranks answers by their mean log-probability.
    pub fn whole<'a>(&'a self, answers: &'a mut [Choice]) -> GenerateReply<'a> {
        let mean_logprob = |answer: &Choice| answer.logprob() / answer.tokens.len() as f32;
        answers.sort_by(|a, b| mean_logprob(b).total_cmp(&mean_logprob(a)));
        let answers: &[Choice] = answers;

        let other_answer = |answer| OtherAnswer {
            details: self.details(answer),
            generated_text: self.text(answer),
        };
        GenerateReply {
            generated_text: self.text(&answers[0]),
            details: self.has_details.then(|| GenerateDetails {
                best: self.details(&answers[0]),
                best_of_sequences: answers[1..].iter().map(other_answer).collect(),
            }),
            shrinking: Shrinking::of(&self.generation.prompt),
        }
    }

    /// `text` is all of the answer up to and with this token.
    pub fn event<'a>(&'a self, token: &'a Token, text: &'a str) -> StreamEvent<'a> {
        let generation = &self.generation;
        let mut event = StreamEvent {
            index: generation.generated,
            token: self.generated_token(token),
            generated_text: None,
            details: None,
            top_tokens: self.top_tokens(token),
            shrinking: Shrinking::default(),
        };
        if token.finish.is_some() {
            event.generated_text = Some(text);
            event.shrinking = Shrinking::of(&generation.prompt);
            event.details = self.has_details.then(|| StreamDetails {
                finish_reason: TgiFinishReason::of(token.finish.as_ref()),
                generated_tokens: generation.generated,
                seed: self.seed,
                input_length: generation.prompt.tokens().len(),
            });
        }
        event
    }
}
