//! A reply's message.

use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::{Choice, Finish};

use crate::server::arguments::Arguments;
use crate::server::openai::new_id;
use crate::server::shrinking::Shrinking;
use crate::service::{Delta, Generation};

/// Clients send back only the thinking that has a signature. Nothing checks it.
pub const SIGNATURE: &str = "tapetum";

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicMessage")]
pub struct Message<'a> {
    id: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<Block>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: Usage,
    #[serde(flatten)]
    shrinking: Shrinking,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "AnthropicOutputBlock")]
pub enum Block {
    Thinking {
        thinking: String,
        signature: &'static str,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        /// It is empty if the answer was cut off inside the call.
        input: Arguments,
    },
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "AnthropicStop")]
pub struct Stop<'a> {
    stop_reason: Option<StopReason>,
    /// The entry of `stop_sequences` that has ended the answer.
    stop_sequence: Option<&'a str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "AnthropicStopReason")]
enum StopReason {
    EndTurn,
    MaxTokens,
    StopSequence,
    ToolUse,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicUsage")]
pub struct Usage {
    /// Those of the prompt that were not in the cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// It is 0, since every prompt is cached unasked.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct OutputDetails {
    thinking_tokens: usize,
}

fn blocks_of(deltas: Vec<Delta>) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut arguments = Vec::new();
    for delta in deltas {
        match (blocks.last_mut(), delta) {
            (Some(Block::Thinking { thinking, .. }), Delta::Reasoning(more)) => *thinking += &more,
            (_, Delta::Reasoning(thinking)) => blocks.push(Block::Thinking {
                thinking,
                signature: SIGNATURE,
            }),
            (Some(Block::Text { text }), Delta::Text(more)) => *text += &more,
            (_, Delta::Text(text)) => blocks.push(Block::Text { text }),
            (_, Delta::Call { id, name, .. }) => {
                let input = Arguments::default();
                blocks.push(Block::ToolUse { id, name, input });
                arguments.push(String::new());
            }
            (_, Delta::Arguments { index, text }) => arguments[index] += &text,
        }
    }
    let inputs = blocks.iter_mut().filter_map(|block| match block {
        Block::ToolUse { input, .. } => Some(input),
        _ => None,
    });
    for (input, text) in inputs.zip(arguments) {
        *input = Arguments::parse(&text).unwrap_or_default();
    }
    // Clients read the first block without looking whether there is one.
    if blocks.is_empty() {
        let text = String::new();
        blocks.push(Block::Text { text });
    }
    blocks
}

/// One request's answer, with what its reply calls it.
pub struct Answer {
    pub generation: Generation,
    id: String,
    model: String,
}

impl Answer {
    pub fn new(generation: Generation, model: String) -> Self {
        Self {
            generation,
            id: new_id("msg_"),
            model,
        }
    }

    /// The message before it has any content.
    pub fn opening(&self) -> Message<'_> {
        Message {
            id: &self.id,
            kind: "message",
            role: "assistant",
            model: &self.model,
            content: Vec::new(),
            stop: Stop::default(),
            usage: self.usage(),
            shrinking: Shrinking::of(&self.generation.prompt),
        }
    }

    pub fn whole<'a>(&'a mut self, choice: &'a Choice) -> Message<'a> {
        let deltas = self.generation.read_deltas(0, &choice.tokens);
        Message {
            content: blocks_of(deltas),
            stop: self.stop(choice.finish()),
            ..self.opening()
        }
    }

    pub fn stop<'a>(&self, finish: Option<&'a Finish>) -> Stop<'a> {
        let (reason, stop_sequence) = match finish {
            Some(Finish::Length | Finish::Repetition) => (StopReason::MaxTokens, None),
            Some(Finish::StopText(text)) => (StopReason::StopSequence, Some(text.as_str())),
            _ if self.generation.has_calls(0) => (StopReason::ToolUse, None),
            _ => (StopReason::EndTurn, None),
        };
        Stop {
            stop_reason: Some(reason),
            stop_sequence,
        }
    }

    pub fn usage(&self) -> Usage {
        let generation = &self.generation;
        let cached_tokens = generation.start.cached_tokens;
        Usage {
            input_tokens: generation.prompt.tokens().len() - cached_tokens,
            cache_read_input_tokens: cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: generation.generated,
            output_tokens_details: OutputDetails {
                thinking_tokens: generation.reasoning_tokens,
            },
        }
    }
}
