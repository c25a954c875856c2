//! Splits an answer, as it arrives, into text for the user and tool calls.

use serde_json::Value;
use tapetum_engine::Token;
use tapetum_models::tokenizer::Tokenizer;

use super::format::ToolFormat;
use crate::service::output::{Delta, Output, ToolCall};

const MARKERS: [&str; 5] = [
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<tool_call>",
    "</tool_call>",
];

/// What an answer may be.
#[derive(Clone, PartialEq, Eq)]
pub enum Expect {
    Text,
    /// Text, then perhaps calls that begin with the format's marker.
    Marked(ToolFormat),
    /// A JSON list of calls.
    List,
    /// The arguments of this function.
    Arguments(String),
}

impl ToolCall {
    fn new(name: &str, arguments: String) -> Self {
        // Mistral's templates accept only ids of nine letters and digits.
        let characters = std::iter::repeat_with(fastrand::alphanumeric);
        Self {
            id: characters.take(9).collect(),
            name: name.to_owned(),
            arguments,
        }
    }

    fn from_json(call: &Value) -> Option<Self> {
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            None => "{}".to_owned(),
            Some(Value::String(text)) => text.clone(),
            Some(arguments) => arguments.to_string(),
        };
        Some(Self::new(call["name"].as_str()?, arguments))
    }
}

#[derive(Clone)]
pub struct CallReader {
    expect: Expect,
    parallel: bool,
    /// Text that may yet turn out to be a call.
    held: String,
    pub has_calls: bool,
}

impl CallReader {
    pub fn new(expect: Expect, parallel: bool) -> Self {
        Self {
            expect,
            parallel,
            held: String::new(),
            has_calls: false,
        }
    }

    pub fn read(&mut self, tokens: &[Token], tokenizer: &Tokenizer) -> Vec<Delta> {
        for token in tokens {
            self.held += &token.text;
            // Special tokens are left out of an answer's text, but these ones give it its structure.
            let name = tokenizer.name(token.id);
            let is_skipped_marker = MARKERS.contains(&name)
                && tokenizer.is_special(token.id)
                && !token.text.ends_with(name);
            if is_skipped_marker && matches!(self.expect, Expect::Marked(_)) {
                self.held += name;
            }
        }
        let is_finished = tokens.last().is_some_and(|token| token.finish.is_some());
        let output = self.release(is_finished);
        let mut deltas = Vec::new();
        if !output.text.is_empty() {
            deltas.push(Delta::Text(output.text));
        }
        for (index, call) in output.calls.into_iter().enumerate() {
            self.has_calls = true;
            deltas.push(Delta::Call {
                index,
                id: call.id,
                name: call.name,
            });
            if !call.arguments.is_empty() {
                let text = call.arguments;
                deltas.push(Delta::Arguments { index, text });
            }
        }
        deltas
    }

    pub fn is_named(&self) -> bool {
        matches!(self.expect, Expect::Arguments(_))
    }

    /// How many bytes of the held text cannot be part of a call.
    fn certain_bytes(&self) -> usize {
        let marker = match &self.expect {
            Expect::Text => return self.held.len(),
            Expect::List | Expect::Arguments(_) => return 0,
            Expect::Marked(format) => format.marker(),
        };
        if let Some(start) = self.held.find(marker) {
            return start;
        }
        let begins_marker = |&length: &usize| self.held.ends_with(&marker[..length]);
        let partial = (1..marker.len()).rev().find(begins_marker);
        self.held.len() - partial.unwrap_or(0)
    }

    fn release(&mut self, is_finished: bool) -> Output {
        let mut output = Output {
            text: self.held.drain(..self.certain_bytes()).collect(),
            ..Output::default()
        };
        if !is_finished {
            return output;
        }
        let rest = std::mem::take(&mut self.held);
        output.calls = self.parse(&rest);
        if !self.parallel {
            output.calls.truncate(1);
        }
        if output.calls.is_empty() {
            // What is not a well-formed call is still the model's answer.
            output.text += &rest;
        }
        output
    }

    fn parse(&self, text: &str) -> Vec<ToolCall> {
        match &self.expect {
            Expect::Text => Vec::new(),
            Expect::Arguments(name) => vec![ToolCall::new(name, text.to_owned())],
            Expect::List => parse_list(text),
            Expect::Marked(format) => parse_marked(text, *format).unwrap_or_default(),
        }
    }
}

/// If the list was cut off, the calls that are whole still count.
fn parse_list(mut text: &str) -> Vec<ToolCall> {
    let mut calls = Vec::new();
    while let Some(item) = take_json(&mut text, "[, ")
        && let Some(call) = ToolCall::from_json(&item)
    {
        calls.push(call);
    }
    calls
}

/// `None` if any marker is not followed by a well-formed call.
fn parse_marked(mut text: &str, format: ToolFormat) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while let Some((_, after_marker)) = text.split_once(format.marker()) {
        let start = after_marker.find(['[', '{'])?;
        // Mistral's newer models write the name before the arguments, outside the JSON.
        let name = after_marker[..start].trim();
        text = &after_marker[start..];
        // Some of them make up an id for the call, which is not kept.
        if text.starts_with("[CALL_ID]") {
            text = &text[text.find("[ARGS]")?..];
        }
        text = text.trim_start_matches("[ARGS]");
        match take_json(&mut text, "")? {
            arguments if !name.is_empty() && format == ToolFormat::Mistral => {
                calls.push(ToolCall::new(name, arguments.to_string()));
            }
            Value::Array(list) => {
                for call in &list {
                    calls.push(ToolCall::from_json(call)?);
                }
            }
            call => calls.push(ToolCall::from_json(&call)?),
        }
    }
    Some(calls)
}

/// Reads one JSON value from the start of `text`, after any of the `skipped` characters.
fn take_json(text: &mut &str, skipped: &str) -> Option<Value> {
    let rest = text.trim_start_matches(|character| skipped.contains(character));
    let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
    let value = values.next()?.ok()?;
    *text = &rest[values.byte_offset()..];
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds one character at a time, and gives the text and each call's name and arguments.
    fn read(expect: Expect, answer: &str) -> (String, Vec<String>) {
        let mut reader = CallReader::new(expect, true);
        let mut text = String::new();
        for character in answer.chars() {
            reader.held.push(character);
            text += &reader.release(false).text;
        }
        let last = reader.release(true);
        (
            text + &last.text,
            last.calls
                .iter()
                .map(|call| format!("{} {}", call.name, call.arguments))
                .collect(),
        )
    }

    #[test]
    fn calls_are_found_in_each_format() {
        let hermes = Expect::Marked(ToolFormat::Hermes);
        let mistral = Expect::Marked(ToolFormat::Mistral);
        for (expect, answer) in [
            (
                hermes,
                "So <b>.<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": \"<tool_call>\"}}\n</tool_call>\n<tool_call>{\"name\": \"b\"}",
            ),
            (
                mistral.clone(),
                r#"So <b>.[TOOL_CALLS] [{"name": "a", "arguments": {"x": "<tool_call>"}}, {"name": "b", "arguments": {}}]"#,
            ),
            (
                mistral.clone(),
                r#"So <b>.[TOOL_CALLS]a[ARGS]{"x": "<tool_call>"}[TOOL_CALLS]b{}"#,
            ),
            (
                mistral,
                r#"So <b>.[TOOL_CALLS]a[ARGS]{"x": "<tool_call>"}[TOOL_CALLS]b[CALL_ID]a1b2c3d4e[ARGS]{}"#,
            ),
        ] {
            assert_eq!(
                read(expect, answer),
                (
                    "So <b>.".to_owned(),
                    vec![r#"a {"x":"<tool_call>"}"#.to_owned(), "b {}".to_owned()]
                )
            );
        }
    }

    #[test]
    fn what_is_not_a_call_stays_text() {
        for answer in [
            "a <tool",
            "a <tool_call>{\"name\": \"cut",
            "<tool_call>{\"x\": 1}</tool_call>",
            "<tool_call> is a tag",
        ] {
            assert_eq!(
                read(Expect::Marked(ToolFormat::Hermes), answer),
                (answer.to_owned(), Vec::new())
            );
        }
    }

    #[test]
    fn a_list_that_is_cut_off_keeps_its_whole_calls() {
        assert_eq!(
            read(
                Expect::List,
                r#"[{"name":"a","arguments":{}}, {"name":"b","argu"#
            ),
            (String::new(), vec!["a {}".to_owned()])
        );
    }
}
