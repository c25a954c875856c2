//! A response object, as it stands before, during and after its answer.

use schemars::JsonSchema;
use serde::Serialize;

use super::answer::{Answer, Item, ItemKind};
use super::request::RepeatedFields;
use crate::server::app::now;
use crate::server::openai::logprobs::ChatLogprob;
use crate::server::openai::reply::new_id;
use crate::server::shrinking::Shrinking;
use crate::service::Generation;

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
    output: Vec<OutputItem<'a>>,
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
    Reasoning {
        id: &'a str,
        status: Status,
        summary: [(); 0],
        /// It has one part, or none when it has only just been added.
        content: Vec<OutputPart<'a>>,
    },
    Message {
        id: &'a str,
        role: &'static str,
        status: Status,
        /// It has one part, or none when it has only just been added.
        content: Vec<OutputPart<'a>>,
    },
    FunctionCall {
        id: &'a str,
        call_id: &'a str,
        name: &'a str,
        /// JSON text.
        arguments: &'a str,
        status: Status,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart<'a> {
    ReasoningText {
        text: &'a str,
    },
    OutputText {
        text: &'a str,
        annotations: [(); 0],
        logprobs: Vec<ChatLogprob<'a>>,
    },
}

impl<'a> OutputPart<'a> {
    /// While its item is in progress, it is shown as it began. A call has no part.
    pub fn new(answer: &'a Answer, item: &'a Item, status: Status) -> Option<Self> {
        let (text, tokens) = match status {
            Status::InProgress => ("", 0..0),
            Status::Completed | Status::Incomplete => (item.text.as_str(), item.tokens.clone()),
        };
        match item.kind {
            ItemKind::Reasoning => Some(Self::ReasoningText { text }),
            ItemKind::Message => Some(Self::OutputText {
                text,
                annotations: [],
                logprobs: answer.logprobs(tokens),
            }),
            ItemKind::Call { .. } => None,
        }
    }
}

impl<'a> OutputItem<'a> {
    /// While it is in progress, it is shown as it began.
    pub fn new(answer: &'a Answer, item: &'a Item, status: Status) -> Self {
        let id = &item.id;
        let mut content = Vec::new();
        let mut arguments = "";
        if status != Status::InProgress {
            content.extend(OutputPart::new(answer, item, status));
            arguments = &item.text;
        }
        match &item.kind {
            ItemKind::Reasoning => Self::Reasoning {
                id,
                status,
                summary: [],
                content,
            },
            ItemKind::Message => Self::Message {
                id,
                role: "assistant",
                status,
                content,
            },
            ItemKind::Call { call_id, name } => Self::FunctionCall {
                id,
                call_id,
                name,
                arguments,
                status,
            },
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

impl ResponseUsage {
    fn of(generation: &Generation) -> Self {
        let input_tokens = generation.prompt.tokens().len();
        let output_tokens = generation.generated;
        Self {
            input_tokens,
            output_tokens,
            total_tokens: input_tokens + output_tokens,
            input_tokens_details: InputTokensDetails {
                cached_tokens: generation.start.cached_tokens,
                cache_write_tokens: 0,
            },
            output_tokens_details: OutputTokensDetails {
                reasoning_tokens: generation.reasoning_tokens,
            },
        }
    }
}

impl Status {
    /// That of an item which is over. Only the last can have been cut off.
    pub fn of_item(answer: &Answer, index: usize) -> Self {
        if index + 1 == answer.items.len() && answer.cut_off_by().is_some() {
            Self::Incomplete
        } else {
            Self::Completed
        }
    }
}

/// What a response has apart from its answer.
pub struct ResponseWriter {
    id: String,
    created_at: u64,
    model: String,
    repeated: RepeatedFields,
}

impl ResponseWriter {
    pub fn new(model: String, repeated: RepeatedFields) -> Self {
        Self {
            id: new_id("resp_"),
            created_at: now(),
            model,
            repeated: repeated.with_defaults(),
        }
    }

    /// The response before any output.
    pub fn opening(&self, answer: &Answer) -> ResponseObject<'_> {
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
            shrinking: Shrinking::of(&answer.generation.prompt),
        }
    }

    pub fn finished<'a>(&'a self, answer: &'a Answer) -> ResponseObject<'a> {
        let reason = answer.cut_off_by();
        let describe =
            |(index, item)| OutputItem::new(answer, item, Status::of_item(answer, index));
        ResponseObject {
            status: match reason {
                Some(_) => Status::Incomplete,
                None => Status::Completed,
            },
            output: answer.items.iter().enumerate().map(describe).collect(),
            incomplete_details: reason.map(|reason| IncompleteDetails { reason }),
            usage: Some(ResponseUsage::of(&answer.generation)),
            ..self.opening(answer)
        }
    }
}
