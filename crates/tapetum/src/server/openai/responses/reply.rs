//! A response object, as it stands before, during and after its answer.

use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::{Finish, Token};

use super::request::RepeatedFields;
use crate::server::app::now;
use crate::server::openai::logprobs::{ChatLogprob, Logprobs};
use crate::server::openai::reply::new_id;
use crate::server::shrinking::Shrinking;
use crate::service::{Generation, ToolCall};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
}

#[derive(Serialize, JsonSchema)]
pub struct ResponseObject<'a> {
    id: &'a str,
    object: &'static str,
    created_at: u64,
    model: &'a str,
    pub(super) status: Status,
    pub(super) output: Vec<OutputItem<'a>>,
    error: (),
    incomplete_details: Option<IncompleteDetails>,
    usage: Option<ResponseUsage>,
    store: bool,
    #[serde(flatten)]
    repeated: &'a RepeatedFields,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem<'a> {
    Message(OutputMessage<'a>),
    FunctionCall(OutputCall<'a>),
}

#[derive(Serialize, JsonSchema)]
pub struct OutputMessage<'a> {
    id: &'a str,
    role: &'static str,
    status: Status,
    /// It has one part, or none when it has only just been added.
    pub content: Vec<OutputText<'a>>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct OutputCall<'a> {
    pub id: String,
    call_id: &'a str,
    pub name: &'a str,
    /// JSON text.
    pub arguments: &'a str,
    pub status: Status,
}

#[derive(Serialize, JsonSchema)]
pub struct OutputText<'a> {
    #[serde(rename = "type")]
    kind: &'static str,
    pub text: &'a str,
    annotations: [(); 0],
    pub logprobs: Vec<ChatLogprob<'a>>,
}

impl<'a> OutputText<'a> {
    pub fn new(text: &'a str, logprobs: Vec<ChatLogprob<'a>>) -> Self {
        Self {
            kind: "output_text",
            text,
            annotations: [],
            logprobs,
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    output_tokens: usize,
    total_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens_details: OutputTokensDetails,
}

#[derive(Serialize, JsonSchema)]
struct InputTokensDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputTokensDetails {
    reasoning_tokens: usize,
}

/// One request's answer, as far as it has come.
pub struct Answer {
    pub generation: Generation,
    pub message_id: String,
    pub text: String,
    pub tokens: Vec<Token>,
    calls: Vec<ToolCall>,
    id: String,
    created_at: u64,
    model: String,
    repeated: RepeatedFields,
}

impl Answer {
    pub fn new(generation: Generation, model: String, repeated: RepeatedFields) -> Self {
        Self {
            generation,
            message_id: new_id("msg_"),
            text: String::new(),
            tokens: Vec::new(),
            calls: Vec::new(),
            id: new_id("resp_"),
            created_at: now(),
            model,
            repeated: repeated.with_defaults(),
        }
    }

    /// Returns the text that the tokens have added.
    pub fn extend(&mut self, tokens: Vec<Token>) -> String {
        let output = self.generation.read_output(0, &tokens);
        self.tokens.extend(tokens);
        self.calls.extend(output.calls);
        self.text += &output.text;
        output.text
    }

    /// Those of the tokens from `first` on. There are none unless the request has asked for them.
    pub fn logprobs(&self, first: usize) -> Vec<ChatLogprob<'_>> {
        let logprobs = Logprobs {
            tokenizer: &self.generation.spec.tokenizer,
            as_ids: false,
        };
        logprobs.chat(&self.tokens[first..])
    }

    pub fn message<'a>(&'a self, status: Status, content: Vec<OutputText<'a>>) -> OutputItem<'a> {
        OutputItem::Message(OutputMessage {
            id: &self.message_id,
            role: "assistant",
            status,
            content,
        })
    }

    /// The response before any output.
    pub fn opening(&self) -> ResponseObject<'_> {
        ResponseObject {
            id: &self.id,
            object: "response",
            created_at: self.created_at,
            model: &self.model,
            status: Status::InProgress,
            output: Vec::new(),
            error: (),
            incomplete_details: None,
            usage: None,
            store: false,
            repeated: &self.repeated,
            shrinking: Shrinking::of(&self.generation.prompt),
        }
    }

    pub fn finished(&self) -> ResponseObject<'_> {
        let finish = self.tokens.last().and_then(|token| token.finish.as_ref());
        let reason = match finish {
            Some(Finish::Length) => Some("max_output_tokens"),
            Some(Finish::Repetition) => Some("repetition"),
            _ => None,
        };
        let status = match reason {
            Some(_) => Status::Incomplete,
            None => Status::Completed,
        };
        ResponseObject {
            status,
            output: self.output(status),
            incomplete_details: reason.map(|reason| IncompleteDetails { reason }),
            usage: Some(self.usage()),
            ..self.opening()
        }
    }

    fn output(&self, status: Status) -> Vec<OutputItem<'_>> {
        let mut items = Vec::new();
        if self.calls.is_empty() || !self.text.is_empty() {
            let text = OutputText::new(&self.text, self.logprobs(0));
            items.push(self.message(status, vec![text]));
        }
        for call in &self.calls {
            items.push(OutputItem::FunctionCall(OutputCall {
                id: format!("fc_{}", call.id),
                call_id: &call.id,
                name: &call.name,
                arguments: &call.arguments,
                status,
            }));
        }
        items
    }

    fn usage(&self) -> ResponseUsage {
        let input_tokens = self.generation.prompt.tokens().len();
        let output_tokens = self.generation.generated;
        ResponseUsage {
            input_tokens,
            output_tokens,
            total_tokens: input_tokens + output_tokens,
            input_tokens_details: InputTokensDetails {
                cached_tokens: self.generation.start.cached_tokens,
                cache_write_tokens: 0,
            },
            output_tokens_details: OutputTokensDetails {
                reasoning_tokens: 0,
            },
        }
    }
}
