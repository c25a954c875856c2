//! A chat reply, whole or in chunks.

use std::slice;

use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::{Choice, Token};

use crate::server::openai::logprobs::{ChatLogprob, ChatLogprobs, PromptLogprobs};
use crate::server::openai::reply::{
    ChoiceSummary, Envelope, FinishReason, ReplyFields, ReplySettings, Usage,
};
use crate::server::shrinking::Shrinking;
use crate::service::{Generation, Output, ToolCall};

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
    delta: Delta,
    logprobs: Option<ChoiceLogprobs<'a>>,
    #[serde(flatten)]
    summary: ChoiceSummary<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ChoiceLogprobs<'a> {
    #[schemars(with = "Vec<ChatLogprob<'a>>")]
    content: ChatLogprobs<'a>,
}

#[derive(Serialize, JsonSchema)]
struct AnswerMessage {
    role: &'static str,
    /// It is null if the answer has only calls.
    content: Option<String>,
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<MessageToolCall>,
}

#[derive(Serialize, JsonSchema)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
    /// Calls come whole, in the last chunk of their choice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCallDelta>,
}

#[derive(Serialize, JsonSchema)]
struct MessageToolCall {
    id: String,
    #[serde(rename = "type")]
    kind: &'static str,
    function: CalledFunction,
}

#[derive(Serialize, JsonSchema)]
struct CalledFunction {
    name: String,
    /// JSON text.
    arguments: String,
}

impl From<ToolCall> for MessageToolCall {
    fn from(call: ToolCall) -> Self {
        Self {
            id: call.id,
            kind: "function",
            function: CalledFunction {
                name: call.name,
                arguments: call.arguments,
            },
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct ToolCallDelta {
    #[serde(flatten)]
    call: MessageToolCall,
    index: usize,
}

impl ToolCallDelta {
    fn new((index, call): (usize, ToolCall)) -> Self {
        Self {
            call: call.into(),
            index,
        }
    }
}

/// Writes the reply to one request.
pub struct ChatWriter {
    pub(super) settings: ReplySettings,
    /// It goes before each answer.
    pub(super) echo: String,
    pub(super) has_prompt_text: bool,
}

impl ChatWriter {
    /// For a reply that has only OpenAI's usual fields.
    pub fn plain(model: &str) -> Self {
        Self {
            settings: ReplySettings::new(ReplyFields::default(), ID_PREFIX, model, false),
            echo: String::new(),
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
                message: self.message(output),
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
            delta: Delta {
                role: Some("assistant"),
                content: self.echo.clone(),
                tool_calls: Vec::new(),
            },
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
        let output = generation.read_output(token.choice, tokens);
        let summary = self.summary(generation, token.choice, tokens);
        let calls = output.calls.into_iter().enumerate();
        let choice = ChunkChoice {
            delta: Delta {
                role: None,
                content: output.text,
                tool_calls: calls.map(ToolCallDelta::new).collect(),
            },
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

    fn message(&self, output: Output) -> AnswerMessage {
        let has_content = output.calls.is_empty() || !output.text.trim().is_empty();
        AnswerMessage {
            role: "assistant",
            content: has_content.then(|| format!("{}{}", self.echo, output.text)),
            reasoning: None,
            tool_calls: output.calls.into_iter().map(Into::into).collect(),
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
        let has_chosen_calls = generation.has_calls(index) && !generation.is_call_named();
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
