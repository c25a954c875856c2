//! The few fields of a reply that a batch reads. The others are skipped, since log-probabilities can make a reply tens
//! of megabytes long, and a JSON tree of it would take many times that.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::ending::Ending;
use super::loops;

/// It fits the reply of every route: chat and completions have `choices`, and responses have `status` and `output`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReplyOutline {
    pub model: Option<String>,
    choices: Vec<Choice>,
    status: Option<String>,
    incomplete_details: Option<IncompleteDetails>,
    output: Vec<OutputItem>,
    /// A pooling model's replies have one of these two.
    data: Vec<PooledItem>,
    results: Vec<PooledItem>,
}

#[derive(Deserialize)]
struct PooledItem {
    index: usize,
    #[serde(alias = "embedding", alias = "score", alias = "relevance_score")]
    value: Box<RawValue>,
}

#[derive(Deserialize)]
struct IncompleteDetails {
    reason: String,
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
    reasoning: Option<IgnoredAny>,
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
    /// Only a call of a function has them.
    arguments: Option<String>,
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

    /// Whether an answer has run into the limit on tokens while it was repeating itself.
    pub fn was_cut_off_in_loop(&self) -> bool {
        if self.status.as_deref() == Some("incomplete") {
            return loops::was_cut_off_in_loop(&self.first_answer());
        }
        self.choices.iter().any(|choice| {
            choice.finish_reason.as_deref() == Some("length")
                && loops::was_cut_off_in_loop(choice.answer())
        })
    }

    /// The text of its first answer, or the arguments of the tool that it calls. Embeddings and scores are JSON, with
    /// several in a list in the order of their inputs.
    pub fn first_answer(&self) -> String {
        let mut pooled: Vec<&PooledItem> = self.data.iter().chain(&self.results).collect();
        pooled.sort_by_key(|item| item.index);
        let values: Vec<&str> = pooled.iter().map(|item| item.value.get()).collect();
        match values[..] {
            [] => {}
            [value] => return value.to_owned(),
            _ => return format!("[{}]", values.join(",")),
        }
        if let Some(choice) = self.choices.first() {
            return choice.answer().to_owned();
        }
        let arguments = self.output.iter().find_map(|item| item.arguments.clone());
        arguments.unwrap_or_else(|| self.output_text())
    }

    fn output_text(&self) -> String {
        let messages = self.output.iter().filter(|item| item.kind == "message");
        let parts = messages.flat_map(|item| &item.content);
        parts.map(|part| part.text.as_str()).collect()
    }

    fn ending_of_incomplete_output(&self) -> Ending {
        let details = self.incomplete_details.as_ref();
        if details.is_some_and(|details| details.reason == "repetition") {
            return Ending::InLoop;
        }
        if self.output.iter().any(|item| item.kind == "function_call") {
            return Ending::InJson;
        }
        if self
            .output
            .last()
            .is_some_and(|item| item.kind == "reasoning")
        {
            return Ending::InReasoning;
        }
        Ending::at_limit(&self.output_text())
    }
}

impl Choice {
    fn answer(&self) -> &str {
        if let Some(call) = self.message.tool_calls.first() {
            return &call.function.arguments;
        }
        let text = self.message.content.as_deref().or(self.text.as_deref());
        text.unwrap_or_default()
    }

    fn ending(&self) -> Ending {
        let message = &self.message;
        let has_only_reasoning =
            message.reasoning.is_some() && message.content.as_deref() == Some("");
        match self.finish_reason.as_deref() {
            Some("repetition") => Ending::InLoop,
            Some("length") if has_only_reasoning => Ending::InReasoning,
            Some("length") if self.message.tool_calls.is_empty() => Ending::at_limit(self.answer()),
            Some("length") => Ending::InJson,
            _ if self.stop_reason.is_some() => Ending::at_stop(self.answer()),
            _ => Ending::Whole,
        }
    }
}
