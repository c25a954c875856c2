//! A completions reply. A chunk of a stream has the same shape.

use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::Token;

use crate::server::openai::logprobs::{CompletionLogprobs, PromptLogprobs};
use crate::server::openai::reply::{ChoiceSummary, Envelope, FinishReason, ReplySettings, Usage};
use crate::server::shrinking::Shrinking;
use crate::service::Generation;

#[derive(Serialize, JsonSchema)]
pub struct Completion<'a> {
    #[serde(flatten)]
    envelope: Envelope<'a>,
    /// They come prompt by prompt.
    choices: Vec<CompletionChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
pub struct CompletionChoice<'a> {
    text: String,
    logprobs: Option<CompletionLogprobs<'a>>,
    #[serde(flatten)]
    summary: ChoiceSummary<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Echo {
    Off,
    BeforeAnswer,
    /// With `max_tokens` 0, a request only scores its prompt. The engine still draws one token, which is dropped.
    WithoutAnswer,
}

/// Writes the reply to one request.
pub struct CompletionWriter {
    pub settings: ReplySettings,
    pub echo: Echo,
    pub has_prompt_logprobs: bool,
    pub shrinking: Shrinking,
    /// For each choice of each prompt, the characters that have been sent. It is `None` before the choice's first part.
    pub offsets: Vec<Option<usize>>,
}

impl CompletionWriter {
    /// `tokens` are a whole choice, or its latest part. `index` counts the choices of all prompts.
    pub fn choice<'a>(
        &mut self,
        generation: &'a Generation,
        index: usize,
        tokens: &'a [Token],
    ) -> CompletionChoice<'a> {
        let prompt = &generation.prompt;
        let is_first_part = self.offsets[index].is_none();
        let offset = self.offsets[index].get_or_insert(0);
        let is_dropped = self.echo == Echo::WithoutAnswer;
        let tokens = if is_dropped { &[] } else { tokens };

        let mut text = String::new();
        let mut echoed_tokens: &[u32] = &[];
        if is_first_part && self.echo != Echo::Off {
            text += prompt.text();
            echoed_tokens = prompt.tokens();
        }
        text.extend(tokens.iter().map(|token| token.text.as_str()));

        // The prompt's first token has no score.
        let prompt_scores = generation.start.prompt_scores.iter().map(Some);
        let prompt_scores = std::iter::once(None).chain(prompt_scores);
        let echoed = echoed_tokens.iter().copied().zip(prompt_scores);
        let generated = tokens.iter().map(|token| (token.id, token.score.as_ref()));
        let logprobs = self.settings.logprobs(generation);
        let has_logprobs = generation.scoring.answer.is_some();

        let mut summary = self.settings.summary(generation, index, tokens);
        if is_dropped {
            summary.finish_reason = Some(FinishReason::Length);
        }
        let has_prompt_ids = self.settings.has_token_ids && is_first_part;
        CompletionChoice {
            text,
            logprobs: has_logprobs.then(|| logprobs.completion(echoed.chain(generated), offset)),
            summary,
            prompt_token_ids: has_prompt_ids.then(|| prompt.tokens()),
            prompt_logprobs: self
                .has_prompt_logprobs
                .then(|| logprobs.prompt(generation)),
        }
    }

    pub fn completion<'a>(
        &'a self,
        generations: &[Generation],
        choices: Vec<CompletionChoice<'a>>,
    ) -> Completion<'a> {
        let settings = &self.settings;
        let has_usage = !settings.is_streamed || settings.usage_in_each || choices.is_empty();
        let usage = || match self.echo {
            Echo::WithoutAnswer => Usage::of(generations).without_answers(),
            Echo::Off | Echo::BeforeAnswer => Usage::of(generations),
        };
        Completion {
            envelope: settings.envelope("text_completion"),
            choices,
            usage: has_usage.then(usage),
            shrinking: self.shrinking,
        }
    }
}
