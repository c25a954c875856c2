//! A reply of chat or generate. A whole one and each line of a stream have the same shape.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::{Finish, Token};

use super::context;
use crate::server::arguments::Arguments;
use crate::server::openai::logprobs::{ChatLogprob, ChatLogprobs, Logprobs};
use crate::server::shrinking::Shrinking;
use crate::service::{Generation, Output, Role, ToolCall};

pub fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}

pub fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaReply")]
pub struct Reply<'a> {
    model: &'a str,
    created_at: String,
    /// Chat has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    /// Generate has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<DoneReason>,
    /// Generate takes it back, and goes on with the conversation. Its numbers are not tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<ChatLogprob<'a>>>")]
    logprobs: Option<ChatLogprobs<'a>>,
    #[serde(flatten)]
    metrics: Option<Metrics>,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum DoneReason {
    Stop,
    Length,
    Load,
    Unload,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaMessage")]
struct Message {
    role: &'static str,
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    /// Each comes whole. One that was cut off is left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<MessageCall>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct MessageCall {
    id: String,
    function: CalledFunction,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct CalledFunction {
    index: usize,
    name: String,
    arguments: Arguments,
}

impl MessageCall {
    /// `None` if its arguments are incomplete.
    fn new((index, call): (usize, ToolCall)) -> Option<Self> {
        Some(Self {
            id: call.id,
            function: CalledFunction {
                index,
                name: call.name,
                arguments: Arguments::parse(&call.arguments)?,
            },
        })
    }
}

/// Durations are in nanoseconds.
#[derive(Serialize, JsonSchema)]
struct Metrics {
    total_duration: u64,
    /// The time taken to read the media and build the prompt.
    load_duration: u64,
    /// It includes the tokens that were in the cache.
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

impl Metrics {
    fn of(generation: &Generation) -> Self {
        let total = generation.arrived.elapsed();
        let preparation = generation.submitted - generation.arrived;
        Self {
            total_duration: nanoseconds(total),
            load_duration: nanoseconds(preparation),
            prompt_eval_count: generation.prompt.tokens().len(),
            prompt_eval_duration: nanoseconds(generation.first_token.saturating_sub(preparation)),
            eval_count: generation.generated,
            eval_duration: nanoseconds(total.saturating_sub(generation.first_token)),
        }
    }
}

/// The route whose reply it is.
pub enum Shape {
    Chat,
    /// The context has the turns before the answer. A raw prompt has none.
    Generate {
        context: Option<Vec<u32>>,
    },
}

/// Writes the reply to one request.
pub struct Writer {
    pub model: String,
    pub shape: Shape,
}

impl Writer {
    /// A reply that is not done.
    pub fn part(&self, output: Output) -> Reply<'_> {
        let mut reply = Reply {
            model: &self.model,
            created_at: timestamp(Utc::now()),
            message: None,
            response: None,
            thinking: String::new(),
            done: false,
            done_reason: None,
            context: None,
            logprobs: None,
            metrics: None,
            shrinking: Shrinking::default(),
        };
        match self.shape {
            Shape::Chat => {
                let calls = output.calls.into_iter().enumerate();
                reply.message = Some(Message {
                    role: "assistant",
                    content: output.text,
                    thinking: output.reasoning,
                    tool_calls: calls.filter_map(MessageCall::new).collect(),
                });
            }
            Shape::Generate { .. } => {
                reply.response = Some(output.text);
                reply.thinking = output.reasoning;
            }
        }
        reply
    }

    /// The reply to a request that has nothing to answer.
    pub fn empty(&self, reason: DoneReason) -> Reply<'_> {
        Reply {
            done: true,
            done_reason: Some(reason),
            ..self.part(Output::default())
        }
    }

    /// Makes `reply` the last, of an answer whose whole text is `text`.
    pub fn finish<'a>(
        &self,
        reply: Reply<'a>,
        generation: &Generation,
        finish: Option<&Finish>,
        text: &str,
    ) -> Reply<'a> {
        let reason = match finish {
            Some(Finish::Length | Finish::Repetition) => DoneReason::Length,
            _ => DoneReason::Stop,
        };
        let mut context = match &self.shape {
            Shape::Chat => None,
            Shape::Generate { context } => context.clone(),
        };
        if let Some(context) = &mut context {
            context::append(context, Role::Assistant, text);
        }
        Reply {
            done: true,
            done_reason: Some(reason),
            context,
            metrics: Some(Metrics::of(generation)),
            shrinking: Shrinking::of(&generation.prompt),
            ..reply
        }
    }
}

impl<'a> Reply<'a> {
    /// Adds the log-probabilities of `tokens`, if they were asked for.
    pub fn scored(mut self, generation: &'a Generation, tokens: &'a [Token]) -> Self {
        if generation.scoring.answer.is_some() {
            let logprobs = Logprobs {
                tokenizer: &generation.spec.tokenizer,
                as_ids: false,
            };
            self.logprobs = Some(ChatLogprobs { logprobs, tokens });
        }
        self
    }
}
