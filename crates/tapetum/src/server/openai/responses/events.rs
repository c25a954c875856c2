//! The typed events in which a response is streamed.

use axum::response::sse;
use schemars::JsonSchema;
use serde::Serialize;

use super::answer::{Answer, Growth, ItemKind};
use super::reply::{OutputItem, OutputPart, ResponseObject, Status};
use crate::server::events::data;
use crate::server::openai::logprobs::ChatLogprob;
use crate::service::Error;

#[derive(Serialize, JsonSchema)]
pub struct ResponseEvent<'a> {
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(flatten)]
    subject: Subject<'a>,
    sequence_number: usize,
}

/// What an event is about.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Subject<'a> {
    Response {
        response: &'a ResponseObject<'a>,
    },
    Item {
        output_index: usize,
        item: &'a OutputItem<'a>,
    },
    /// A message or reasoning has one part.
    Text {
        item_id: &'a str,
        output_index: usize,
        content_index: usize,
        logprobs: &'a [ChatLogprob<'a>],
        #[serde(flatten)]
        change: Change<'a>,
    },
    Arguments {
        output_index: usize,
        item_id: &'a str,
        name: &'a str,
        #[serde(flatten)]
        change: Change<'a>,
    },
    Error {
        code: Option<&'a str>,
        message: &'a str,
        param: Option<&'a str>,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Change<'a> {
    Part(&'a OutputPart<'a>),
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
}

fn about<'a>(
    answer: &'a Answer,
    output_index: usize,
    change: Change<'a>,
    logprobs: &'a [ChatLogprob<'a>],
) -> Subject<'a> {
    let item = &answer.items[output_index];
    match &item.kind {
        ItemKind::Reasoning | ItemKind::Message => Subject::Text {
            item_id: &item.id,
            output_index,
            content_index: 0,
            logprobs,
            change,
        },
        ItemKind::Call { name, .. } => Subject::Arguments {
            output_index,
            item_id: &item.id,
            name,
            change,
        },
    }
}

/// Numbers one response's events, and holds them until they are taken.
#[derive(Default)]
pub struct EventWriter {
    pending: Vec<sse::Event>,
    count: usize,
    /// The item that has been announced, and is not done.
    open_item: Option<usize>,
}

impl EventWriter {
    pub fn take(&mut self) -> Vec<sse::Event> {
        std::mem::take(&mut self.pending)
    }

    fn push(&mut self, kind: &'static str, subject: Subject<'_>) {
        let event = ResponseEvent {
            kind,
            subject,
            sequence_number: self.count,
        };
        self.pending.push(data(&event).event(kind));
        self.count += 1;
    }

    pub fn open(&mut self, response: &ResponseObject<'_>) {
        self.push("response.created", Subject::Response { response });
        self.push("response.in_progress", Subject::Response { response });
    }

    pub fn add(&mut self, answer: &Answer, growth: Growth) {
        if self.open_item != Some(growth.item) {
            self.close_item(answer);
            self.begin_item(answer, growth.item);
        }
        if growth.text.is_empty() {
            return;
        }
        let (kind, logprobs) = match answer.items[growth.item].kind {
            ItemKind::Reasoning => ("response.reasoning_text.delta", Vec::new()),
            ItemKind::Message => ("response.output_text.delta", answer.logprobs(growth.tokens)),
            ItemKind::Call { .. } => ("response.function_call_arguments.delta", Vec::new()),
        };
        self.push(
            kind,
            about(answer, growth.item, Change::Delta(&growth.text), &logprobs),
        );
    }

    fn begin_item(&mut self, answer: &Answer, output_index: usize) {
        self.open_item = Some(output_index);
        let begun = &answer.items[output_index];
        let item = &OutputItem::new(answer, begun, Status::InProgress);
        self.push(
            "response.output_item.added",
            Subject::Item { output_index, item },
        );
        if let Some(part) = OutputPart::new(answer, begun, Status::InProgress) {
            let added = about(answer, output_index, Change::Part(&part), &[]);
            self.push("response.content_part.added", added);
        }
    }

    fn close_item(&mut self, answer: &Answer) {
        let Some(output_index) = self.open_item.take() else {
            return;
        };
        let ended = &answer.items[output_index];
        let status = Status::of_item(answer, output_index);
        let part = OutputPart::new(answer, ended, status);
        let (kind, change, logprobs) = match &part {
            Some(OutputPart::ReasoningText { text }) => {
                ("response.reasoning_text.done", Change::Text(text), &[][..])
            }
            Some(OutputPart::OutputText { text, logprobs, .. }) => (
                "response.output_text.done",
                Change::Text(text),
                &logprobs[..],
            ),
            None => (
                "response.function_call_arguments.done",
                Change::Arguments(&ended.text),
                &[][..],
            ),
        };
        self.push(kind, about(answer, output_index, change, logprobs));
        if let Some(part) = &part {
            let done = about(answer, output_index, Change::Part(part), &[]);
            self.push("response.content_part.done", done);
        }
        let item = &OutputItem::new(answer, ended, status);
        self.push(
            "response.output_item.done",
            Subject::Item { output_index, item },
        );
    }

    pub fn close(&mut self, answer: &Answer, response: &ResponseObject<'_>) {
        self.close_item(answer);
        let kind = match response.status {
            Status::Incomplete => "response.incomplete",
            Status::InProgress | Status::Completed => "response.completed",
        };
        self.push(kind, Subject::Response { response });
    }

    pub fn fail(&mut self, error: &Error) {
        let subject = Subject::Error {
            code: None,
            message: &error.message,
            param: error.param.as_deref(),
        };
        self.push("error", subject);
    }
}
