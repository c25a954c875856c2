//! The assistant's message in a chat reply, whole or in pieces.

use schemars::JsonSchema;
use serde::Serialize;

use crate::service::{Delta, Output, ToolCall};

#[derive(Serialize, JsonSchema)]
pub struct AnswerMessage {
    role: &'static str,
    /// It is null if the answer has only calls.
    content: Option<String>,
    reasoning: Option<String>,
    /// The same as `reasoning`, under the name that many clients read.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<MessageToolCall>,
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

impl AnswerMessage {
    /// `echo` goes before the text.
    pub fn new(output: Output, echo: &str, has_reasoning: bool) -> Self {
        let has_content = output.calls.is_empty() || !output.text.is_empty();
        let shows_reasoning = has_reasoning && !output.reasoning.is_empty();
        let reasoning = shows_reasoning.then_some(output.reasoning);
        Self {
            role: "assistant",
            content: has_content.then(|| format!("{echo}{}", output.text)),
            reasoning_content: reasoning.clone(),
            reasoning,
            tool_calls: output.calls.into_iter().map(Into::into).collect(),
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
pub struct MessageDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same as `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCallDelta>,
}

/// Only a call's first piece has its id, its type and its name.
#[derive(Default, Serialize, JsonSchema)]
struct ToolCallDelta {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: FunctionDelta,
}

#[derive(Default, Serialize, JsonSchema)]
struct FunctionDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl MessageDelta {
    pub fn opening(echo: &str) -> Self {
        Self {
            role: Some("assistant"),
            content: echo.to_owned(),
            ..Self::default()
        }
    }

    pub fn new(deltas: Vec<Delta>, has_reasoning: bool) -> Self {
        let mut message = Self::default();
        for delta in deltas {
            match delta {
                Delta::Reasoning(text) if has_reasoning => {
                    *message.reasoning.get_or_insert_default() += &text;
                }
                Delta::Reasoning(_) => {}
                Delta::Text(text) => message.content += &text,
                Delta::Call { index, id, name } => {
                    let call = message.call(index);
                    call.id = Some(id);
                    call.kind = Some("function");
                    call.function.name = Some(name);
                }
                Delta::Arguments { index, text } => message.call(index).function.arguments += &text,
            }
        }
        message.reasoning_content.clone_from(&message.reasoning);
        message
    }

    /// A chunk has one piece of each call.
    fn call(&mut self, index: usize) -> &mut ToolCallDelta {
        if self
            .tool_calls
            .last()
            .is_none_or(|call| call.index != index)
        {
            self.tool_calls.push(ToolCallDelta {
                index,
                ..ToolCallDelta::default()
            });
        }
        let last = self.tool_calls.len() - 1;
        &mut self.tool_calls[last]
    }
}
