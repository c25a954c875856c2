//! Splits an answer, as it arrives, into text for the user and tool calls.

use serde_json::{Value, json};
use tapetum_engine::Token;
use tapetum_models::tokenizer::Tokenizer;

use super::format::ToolFormat;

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

impl ToolCall {
    fn new(name: &str, arguments: String) -> Self {
        // Mistral's templates accept only nine letters and digits.
        Self {
            id: std::iter::repeat_with(fastrand::alphanumeric)
                .take(9)
                .collect(),
            name: name.to_owned(),
            arguments,
        }
    }

    fn from_json(call: &Value) -> Option<Self> {
        let arguments = call
            .get("arguments")
            .or(call.get("parameters"))
            .cloned()
            .unwrap_or(json!({}));
        Some(Self::new(
            call["name"].as_str()?,
            arguments
                .as_str()
                .map_or_else(|| arguments.to_string(), str::to_owned),
        ))
    }

    pub fn json(&self) -> Value {
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

#[derive(Default, Debug, PartialEq, Eq)]
pub struct Said {
    pub text: String,
    /// Calls come whole, with the last token.
    pub calls: Vec<ToolCall>,
}

#[derive(Clone)]
pub struct CallReader {
    expect: Expect,
    parallel: bool,
    held: String,
}

impl CallReader {
    pub fn new(expect: Expect, parallel: bool) -> Self {
        Self {
            expect,
            parallel,
            held: String::new(),
        }
    }

    /// A call to a function that the request named finishes with `stop`, as in OpenAI's API.
    pub fn model_chose(&self) -> bool {
        !matches!(self.expect, Expect::Arguments(_))
    }

    pub fn read(&mut self, tokens: &[Token], tokenizer: &Tokenizer) -> Said {
        for token in tokens {
            self.held += &token.text;
            // Special tokens are left out of an answer's text, but these ones give it its structure.
            let name = tokenizer.name(token.id);
            let is_marker =
                ["[TOOL_CALLS]", "[ARGS]", "<tool_call>", "</tool_call>"].contains(&name);
            if matches!(self.expect, Expect::Marked(_))
                && is_marker
                && tokenizer.is_special(token.id)
                && !token.text.ends_with(name)
            {
                self.held += name;
            }
        }
        self.release(tokens.last().is_some_and(|token| token.finish.is_some()))
    }

    fn release(&mut self, finished: bool) -> Said {
        let certain = match &self.expect {
            Expect::Text => self.held.len(),
            Expect::List | Expect::Arguments(_) => 0,
            Expect::Marked(format) => {
                let (marker, held) = (format.marker(), &self.held);
                let partial = (1..marker.len())
                    .rev()
                    .find(|&length| held.ends_with(&marker[..length]))
                    .unwrap_or(0);
                held.find(marker).unwrap_or(held.len() - partial)
            }
        };
        let mut said = Said {
            text: self.held.drain(..certain).collect(),
            calls: Vec::new(),
        };
        if finished {
            let rest = std::mem::take(&mut self.held);
            match self.parse(&rest).filter(|calls| !calls.is_empty()) {
                Some(calls) => {
                    said.calls = calls
                        .into_iter()
                        .take(if self.parallel { usize::MAX } else { 1 })
                        .collect()
                }
                // What is not a well-formed call is still the model's answer.
                None => said.text += &rest,
            }
        }
        said
    }

    fn parse(&self, text: &str) -> Option<Vec<ToolCall>> {
        match &self.expect {
            Expect::Text => None,
            Expect::Arguments(name) => Some(vec![ToolCall::new(name, text.to_owned())]),
            // If the answer was cut off, the calls that are whole still count.
            Expect::List => {
                let mut rest = text;
                let calls =
                    std::iter::from_fn(|| ToolCall::from_json(&take_json(&mut rest, "[, ")?));
                Some(calls.collect())
            }
            Expect::Marked(format) => {
                let (mut rest, mut calls) = (text, Vec::new());
                while let Some((_, after)) = rest.split_once(format.marker()) {
                    rest = after;
                    let start = rest.find(['[', '{'])?;
                    let name = rest[..start].trim();
                    rest = rest[start..].trim_start_matches("[ARGS]");
                    match take_json(&mut rest, "")? {
                        arguments if !name.is_empty() && *format == ToolFormat::Mistral => {
                            calls.push(ToolCall::new(name, arguments.to_string()))
                        }
                        Value::Array(list) => calls.extend(
                            list.iter()
                                .map(ToolCall::from_json)
                                .collect::<Option<Vec<_>>>()?,
                        ),
                        call => calls.push(ToolCall::from_json(&call)?),
                    }
                }
                Some(calls)
            }
        }
    }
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
        let (mut reader, mut text) = (CallReader::new(expect, true), String::new());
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
        let (hermes, mistral) = (
            Expect::Marked(ToolFormat::Hermes),
            Expect::Marked(ToolFormat::Mistral),
        );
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
                mistral,
                r#"So <b>.[TOOL_CALLS]a[ARGS]{"x": "<tool_call>"}[TOOL_CALLS]b{}"#,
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
