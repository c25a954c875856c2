//! A reply as a stream of events, in which each block of content is started, written and stopped in turn.

use std::slice;

use axum::response::sse;
use futures_util::{Stream, StreamExt};
use schemars::JsonSchema;
use serde::Serialize;

use super::reply::{Answer, Block, Message, SIGNATURE, Stop, Usage};
use crate::server::arguments::Arguments;
use crate::server::error::AnthropicError;
use crate::server::events::named;
use crate::service::{Delta, Result};

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "AnthropicEvent")]
pub enum Event<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: Block },
    ContentBlockDelta { index: usize, delta: BlockDelta },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Stop<'a>, usage: Usage },
    MessageStop,
    Error { error: AnthropicError },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
#[schemars(rename = "AnthropicBlockDelta")]
pub enum BlockDelta {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'static str },
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: String },
}

impl Event<'_> {
    /// Clients go by an event's name, and not by its `type`.
    fn encode(&self) -> sse::Event {
        let name = match self {
            Self::MessageStart { .. } => "message_start",
            Self::ContentBlockStart { .. } => "content_block_start",
            Self::ContentBlockDelta { .. } => "content_block_delta",
            Self::ContentBlockStop { .. } => "content_block_stop",
            Self::MessageDelta { .. } => "message_delta",
            Self::MessageStop => "message_stop",
            Self::Error { .. } => "error",
        };
        named(name, self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BlockKind {
    Thinking,
    Text,
    ToolUse,
}

/// Turns deltas into the events of blocks.
#[derive(Default)]
struct BlockWriter {
    /// That of the open block, or else of the next.
    index: usize,
    open: Option<BlockKind>,
    unsent: Vec<Event<'static>>,
}

impl BlockWriter {
    fn start(&mut self, kind: BlockKind, content_block: Block) {
        self.stop();
        self.open = Some(kind);
        self.unsent.push(Event::ContentBlockStart {
            index: self.index,
            content_block,
        });
    }

    fn start_text(&mut self) {
        let text = String::new();
        self.start(BlockKind::Text, Block::Text { text });
    }

    fn write(&mut self, delta: BlockDelta) {
        let index = self.index;
        self.unsent.push(Event::ContentBlockDelta { index, delta });
    }

    fn stop(&mut self) {
        let Some(kind) = self.open.take() else {
            return;
        };
        if kind == BlockKind::Thinking {
            self.write(BlockDelta::Signature {
                signature: SIGNATURE,
            });
        }
        let index = self.index;
        self.unsent.push(Event::ContentBlockStop { index });
        self.index += 1;
    }

    fn add(&mut self, delta: Delta) {
        match delta {
            Delta::Reasoning(thinking) => {
                if self.open != Some(BlockKind::Thinking) {
                    let empty = Block::Thinking {
                        thinking: String::new(),
                        signature: "",
                    };
                    self.start(BlockKind::Thinking, empty);
                }
                self.write(BlockDelta::Thinking { thinking });
            }
            Delta::Text(text) => {
                if self.open != Some(BlockKind::Text) {
                    self.start_text();
                }
                self.write(BlockDelta::Text { text });
            }
            Delta::Call { id, name, .. } => {
                let input = Arguments::default();
                self.start(BlockKind::ToolUse, Block::ToolUse { id, name, input });
            }
            Delta::Arguments { text, .. } => self.write(BlockDelta::Input { partial_json: text }),
        }
    }

    /// Like a whole message, an empty one has one block.
    fn finish(&mut self) {
        if self.open.is_none() {
            self.start_text();
        }
        self.stop();
    }
}

fn events(mut answer: Answer) -> impl Stream<Item = Result<sse::Event>> {
    async_stream::try_stream! {
        let opening = Event::MessageStart { message: answer.opening() }.encode();
        yield opening;
        let mut writer = BlockWriter::default();
        while let Some(token) = answer.generation.next().await? {
            for delta in answer.generation.read_deltas(0, slice::from_ref(&token)) {
                writer.add(delta);
            }
            if token.finish.is_some() {
                writer.finish();
            }
            for event in std::mem::take(&mut writer.unsent) {
                yield event.encode();
            }
            if let Some(finish) = &token.finish {
                let delta = answer.stop(Some(finish));
                let closing = Event::MessageDelta { delta, usage: answer.usage() };
                yield closing.encode();
            }
        }
        yield Event::MessageStop.encode();
    }
}

/// An error after the stream has begun is its last event.
pub fn stream(answer: Answer) -> impl Stream<Item = sse::Event> {
    events(answer).map(|event| {
        event.unwrap_or_else(|error| {
            let error = AnthropicError::new(&error);
            Event::Error { error }.encode()
        })
    })
}
