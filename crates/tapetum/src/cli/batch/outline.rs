//! The few fields of a reply that a batch reads. The others are skipped, since log-probabilities can make a reply tens
//! of megabytes long, and a JSON tree of it would take many times that.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::ending::Ending;

/// It fits the reply of every route: chat and completions have `choices`, and responses have `status` and `output`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReplyOutline {
    pub model: Option<String>,
    choices: Vec<Choice>,
    status: Option<String>,
    output: Vec<OutputItem>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    finish_reason: Option<String>,
    /// The stop text or token that has ended the answer.
    stop_reason: Option<IgnoredAny>,
    /// Completions have this in place of `message`.
    text: Option<String>,
    message: Message,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    content: Option<String>,
    tool_calls: Vec<ToolCall>,
}

#[derive(Deserialize)]
struct ToolCall {
    function: CalledFunction,
}

#[derive(Deserialize)]
struct CalledFunction {
    arguments: String,
}

#[derive(Deserialize)]
struct OutputItem {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    content: Vec<OutputText>,
}

#[derive(Deserialize)]
struct OutputText {
    text: String,
}

impl ReplyOutline {
    pub fn read(reply: &RawValue) -> serde_json::Result<Self> {
        serde_json::from_str(reply.get())
    }

    /// The worst among its answers' endings.
    pub fn ending(&self) -> Ending {
        if self.status.as_deref() == Some("incomplete") {
            return self.ending_of_incomplete_output();
        }
        let endings = self.choices.iter().map(Choice::ending);
        endings.max().unwrap_or(Ending::Whole)
    }

    fn ending_of_incomplete_output(&self) -> Ending {
        if self.output.iter().any(|item| item.kind == "function_call") {
            return Ending::InJson;
        }
        let parts = self.output.iter().flat_map(|item| &item.content);
        let text: String = parts.map(|part| part.text.as_str()).collect();
        Ending::at_limit(&text)
    }
}

impl Choice {
    fn ending(&self) -> Ending {
        let text = self.message.content.as_deref().or(self.text.as_deref());
        let text = text.unwrap_or_default();
        let first_call = self.message.tool_calls.first();
        if self.finish_reason.as_deref() == Some("length") {
            return match first_call {
                Some(_) => Ending::InJson,
                None => Ending::at_limit(text),
            };
        }
        if self.stop_reason.is_none() {
            return Ending::Whole;
        }
        match first_call {
            Some(call) => Ending::at_stop(&call.function.arguments),
            None => Ending::at_stop(text),
        }
    }
}
