//! A chat reply, whole or in chunks.

use std::slice;

use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::{Choice, Token};

use super::message::{AnswerMessage, MessageDelta};
use crate::server::openai::logprobs::{ChatLogprob, ChatLogprobs, PromptLogprobs};
use crate::server::openai::reply::{
    ChoiceSummary, Envelope, FinishReason, ReplyFields, ReplySettings, Usage,
};
use crate::server::shrinking::Shrinking;
use crate::service::Generation;

pub const ID_PREFIX: &str = "chatcmpl-";

#[derive(Serialize, JsonSchema)]
pub struct ChatCompletion<'a> {
    #[serde(flatten)]
    envelope: Envelope<'a>,
    choices: Vec<ChatChoice<'a>>,
    usage: Usage,
    #[serde(flatten)]
    prompt: PromptDescription<'a>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChunk<'a> {
    #[serde(flatten)]
    envelope: Envelope<'a>,
    /// It is empty in a last chunk that has only `usage`.
    choices: Vec<ChunkChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(flatten)]
    prompt: PromptDescription<'a>,
}

/// It stands in the whole reply, or in the first chunk of each choice.
#[derive(Default, Serialize, JsonSchema)]
struct PromptDescription<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    /// What the chat template has written.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
struct ChatChoice<'a> {
    message: AnswerMessage,
    logprobs: Option<ChoiceLogprobs<'a>>,
    #[serde(flatten)]
    summary: ChoiceSummary<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ChunkChoice<'a> {
    delta: MessageDelta,
    logprobs: Option<ChoiceLogprobs<'a>>,
    #[serde(flatten)]
    summary: ChoiceSummary<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ChoiceLogprobs<'a> {
    #[schemars(with = "Vec<ChatLogprob<'a>>")]
    content: ChatLogprobs<'a>,
}

/// Writes the reply to one request.
pub struct ChatWriter {
    pub(super) settings: ReplySettings,
    /// It goes before each answer.
    pub(super) echo: String,
    pub(super) has_reasoning: bool,
    pub(super) has_prompt_text: bool,
}

impl ChatWriter {
    /// For a reply that has only OpenAI's usual fields.
    pub fn plain(model: &str) -> Self {
        Self {
            settings: ReplySettings::new(ReplyFields::default(), ID_PREFIX, model, false),
            echo: String::new(),
            has_reasoning: true,
            has_prompt_text: false,
        }
    }

    pub fn whole<'a>(
        &'a self,
        generation: &'a mut Generation,
        answers: &'a [Choice],
    ) -> ChatCompletion<'a> {
        let mut outputs = Vec::new();
        for (index, answer) in answers.iter().enumerate() {
            outputs.push(generation.read_output(index, &answer.tokens));
        }
        let mut choices = Vec::new();
        for (index, (answer, output)) in answers.iter().zip(outputs).enumerate() {
            choices.push(ChatChoice {
                summary: self.summary(generation, index, &answer.tokens),
                logprobs: self.logprobs(generation, &answer.tokens),
                message: AnswerMessage::new(output, &self.echo, self.has_reasoning),
            });
        }
        ChatCompletion {
            envelope: self.settings.envelope("chat.completion"),
            choices,
            usage: Usage::of([&*generation]),
            prompt: self.describe_prompt(generation),
        }
    }

    pub(super) fn opening_chunk<'a>(
        &'a self,
        generation: &'a Generation,
        index: usize,
    ) -> ChatChunk<'a> {
        let choice = ChunkChoice {
            delta: MessageDelta::opening(&self.echo),
            logprobs: None,
            summary: self.settings.summary(generation, index, &[]),
        };
        ChatChunk {
            prompt: self.describe_prompt(generation),
            ..self.chunk(generation, vec![choice])
        }
    }

    pub(super) fn token_chunk<'a>(
        &'a self,
        generation: &'a mut Generation,
        token: &'a Token,
    ) -> ChatChunk<'a> {
        let tokens = slice::from_ref(token);
        let deltas = generation.read_deltas(token.choice, tokens);
        let summary = self.summary(generation, token.choice, tokens);
        let choice = ChunkChoice {
            delta: MessageDelta::new(deltas, self.has_reasoning),
            logprobs: self.logprobs(generation, tokens),
            summary,
        };
        self.chunk(generation, vec![choice])
    }

    pub(super) fn usage_chunk(&self, generation: &Generation) -> ChatChunk<'_> {
        self.chunk(generation, Vec::new())
    }

    fn chunk<'a>(
        &'a self,
        generation: &Generation,
        choices: Vec<ChunkChoice<'a>>,
    ) -> ChatChunk<'a> {
        let has_usage = choices.is_empty() || self.settings.usage_in_each;
        ChatChunk {
            envelope: self.settings.envelope("chat.completion.chunk"),
            choices,
            usage: has_usage.then(|| Usage::of([generation])),
            prompt: PromptDescription::default(),
        }
    }

    /// A call to a function that the request has named finishes with `stop`, as in OpenAI's API.
    fn summary<'a>(
        &self,
        generation: &'a Generation,
        index: usize,
        tokens: &'a [Token],
    ) -> ChoiceSummary<'a> {
        let mut summary = self.settings.summary(generation, index, tokens);
        let has_chosen_calls = generation.has_calls(index) && !generation.is_call_named;
        if has_chosen_calls && summary.finish_reason == Some(FinishReason::Stop) {
            summary.finish_reason = Some(FinishReason::ToolCalls);
        }
        summary
    }

    fn logprobs<'a>(
        &self,
        generation: &'a Generation,
        tokens: &'a [Token],
    ) -> Option<ChoiceLogprobs<'a>> {
        let is_asked_for = generation.scoring.answer.is_some();
        is_asked_for.then(|| ChoiceLogprobs {
            content: ChatLogprobs {
                logprobs: self.settings.logprobs(generation),
                tokens,
            },
        })
    }

    fn describe_prompt<'a>(&self, generation: &'a Generation) -> PromptDescription<'a> {
        let prompt = &generation.prompt;
        let logprobs = self.settings.logprobs(generation);
        let has_logprobs = generation.scoring.prompt.is_some();
        PromptDescription {
            prompt_token_ids: self.settings.has_token_ids.then(|| prompt.tokens()),
            prompt_text: self.has_prompt_text.then(|| prompt.text()),
            prompt_logprobs: has_logprobs.then(|| logprobs.prompt(generation)),
            shrinking: Shrinking::of(prompt),
        }
    }
}
