//! The typed events in which a response is streamed.

use axum::response::sse;
use schemars::JsonSchema;
use serde::Serialize;

use super::reply::{Answer, OutputCall, OutputItem, OutputText, ResponseObject, Status};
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
    /// A message is the first item, and has one part.
    Text {
        item_id: &'a str,
        output_index: usize,
        content_index: usize,
        logprobs: &'a [ChatLogprob<'a>],
        #[serde(flatten)]
        change: TextChange<'a>,
    },
    Arguments {
        output_index: usize,
        item_id: &'a str,
        name: &'a str,
        #[serde(flatten)]
        change: ArgumentsChange<'a>,
    },
    Error {
        code: Option<&'a str>,
        message: &'a str,
        param: Option<&'a str>,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TextChange<'a> {
    Part(&'a OutputText<'a>),
    Delta(&'a str),
    Text(&'a str),
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ArgumentsChange<'a> {
    Delta(&'a str),
    Arguments(&'a str),
}

fn about_text<'a>(
    answer: &'a Answer,
    change: TextChange<'a>,
    logprobs: &'a [ChatLogprob<'a>],
) -> Subject<'a> {
    Subject::Text {
        item_id: &answer.message_id,
        output_index: 0,
        content_index: 0,
        logprobs,
        change,
    }
}

/// Numbers one response's events, and holds them until they are taken.
#[derive(Default)]
pub struct EventWriter {
    pending: Vec<sse::Event>,
    count: usize,
    is_message_open: bool,
    /// How many tokens have had their log-probabilities sent.
    reported_tokens: usize,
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

    pub fn open(&mut self, answer: &Answer) {
        let response = &answer.opening();
        self.push("response.created", Subject::Response { response });
        self.push("response.in_progress", Subject::Response { response });
    }

    /// The message is announced only once it is certain that there is one.
    fn open_message(&mut self, answer: &Answer) {
        if self.is_message_open {
            return;
        }
        self.is_message_open = true;
        let added = Subject::Item {
            output_index: 0,
            item: &answer.message(Status::InProgress, Vec::new()),
        };
        self.push("response.output_item.added", added);
        let part = OutputText::new("", Vec::new());
        let added = about_text(answer, TextChange::Part(&part), &[]);
        self.push("response.content_part.added", added);
    }

    pub fn add_text(&mut self, answer: &Answer, text: &str) {
        if text.is_empty() {
            return;
        }
        self.open_message(answer);
        let logprobs = answer.logprobs(self.reported_tokens);
        self.reported_tokens = answer.tokens.len();
        let delta = about_text(answer, TextChange::Delta(text), &logprobs);
        self.push("response.output_text.delta", delta);
    }

    fn close_text(&mut self, answer: &Answer, part: &OutputText<'_>) {
        self.open_message(answer);
        let text = about_text(answer, TextChange::Text(part.text), &part.logprobs);
        self.push("response.output_text.done", text);
        let part = about_text(answer, TextChange::Part(part), &[]);
        self.push("response.content_part.done", part);
    }

    /// A call is known only when the answer has ended, so its arguments come in one piece.
    fn add_call(&mut self, output_index: usize, call: &OutputCall<'_>) {
        let mut begun = call.clone();
        begun.arguments = "";
        begun.status = Status::InProgress;
        let item = &OutputItem::FunctionCall(begun);
        self.push(
            "response.output_item.added",
            Subject::Item { output_index, item },
        );

        let about_call = |change| Subject::Arguments {
            output_index,
            item_id: &call.id,
            name: call.name,
            change,
        };
        let delta = about_call(ArgumentsChange::Delta(call.arguments));
        self.push("response.function_call_arguments.delta", delta);
        let done = about_call(ArgumentsChange::Arguments(call.arguments));
        self.push("response.function_call_arguments.done", done);
    }

    pub fn close(&mut self, answer: &Answer) {
        let response = &answer.finished();
        for (output_index, item) in response.output.iter().enumerate() {
            match item {
                OutputItem::Message(message) => self.close_text(answer, &message.content[0]),
                OutputItem::FunctionCall(call) => self.add_call(output_index, call),
            }
            self.push(
                "response.output_item.done",
                Subject::Item { output_index, item },
            );
        }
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
