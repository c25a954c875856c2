//! The prompt that `mistral-common` builds for a version 3 tokenizer. Mistral's own checkpoints have no template.

use serde_json::{Map, Value, json};

use super::python_json::dumps;
use crate::tokenizer::BOUNDARY;

const PARAGRAPH: &str = "\n\n";

/// Consecutive messages of one role. `None` is a picture.
const PICTURE: &str = "[IMG]";

#[derive(PartialEq, Eq)]
enum Part {
    Text(String),
    Picture,
}

/// Consecutive messages of one role, whose neighbouring texts are joined as paragraphs.
struct Turn<'a> {
    role: &'a str,
    parts: Vec<Part>,
    messages: Vec<&'a Value>,
}

impl<'a> Turn<'a> {
    fn new(role: &'a str) -> Self {
        Self {
            role,
            parts: Vec::new(),
            messages: Vec::new(),
        }
    }

    fn add(&mut self, message: &'a Value) {
        self.messages.push(message);
        for part in items(message.get("content")) {
            match (part["text"].as_str(), self.parts.last_mut()) {
                (None, _) => self.parts.push(Part::Picture),
                (Some(""), _) => {}
                (Some(text), Some(Part::Text(earlier))) => {
                    *earlier += &format!("{PARAGRAPH}{text}")
                }
                (Some(text), _) => self.parts.push(Part::Text(text.to_owned())),
            }
        }
    }

    fn content(&self) -> String {
        let mut content = String::new();
        for part in &self.parts {
            match part {
                Part::Text(text) => content += text,
                Part::Picture => content += PICTURE,
            }
        }
        content
    }

    fn write_user(mut self, system: &str) -> String {
        // `mistral-common` puts a single picture before a single text.
        if matches!(self.parts[..], [Part::Text(_), Part::Picture]) {
            self.parts.reverse();
        }
        let mut opening = String::new();
        if !system.is_empty() {
            opening = format!("{system}{PARAGRAPH}");
            // In a turn with pictures, the system text is tokenized on its own.
            if self.parts.contains(&Part::Picture) {
                opening.push(BOUNDARY);
            }
        }
        format!("[INST]{opening}{}[/INST]", self.content())
    }

    fn write_assistant(&self) -> String {
        let mut calls = Vec::new();
        for message in &self.messages {
            for call in items(message.get("tool_calls")) {
                let mut written = call["function"].clone();
                if call["id"].is_string() {
                    written["id"] = call["id"].clone();
                }
                calls.push(written);
            }
        }
        let mut text = self.content().trim_end_matches(' ').to_owned();
        if !calls.is_empty() {
            text += "[TOOL_CALLS]";
            text += &dumps(&calls.into());
        }
        text + "</s>"
    }

    /// The format has no place for pictures in a result, so they follow it.
    fn write_tool(&self) -> String {
        let mut text = String::new();
        let mut pictures = String::new();
        for part in &self.parts {
            match part {
                Part::Text(part) => text += part,
                Part::Picture => pictures += PICTURE,
            }
        }
        let content = if text.is_empty() {
            json!({})
        } else {
            serde_json::from_str(&text).unwrap_or(Value::from(text))
        };
        let result = json!({"content": content, "call_id": self.messages[0]["tool_call_id"]});
        format!("[TOOL_RESULTS]{}{pictures}[/TOOL_RESULTS]", dumps(&result))
    }
}

/// Returns the items of a list, and none for anything else.
fn items(list: Option<&Value>) -> &[Value] {
    match list {
        Some(Value::Array(items)) => items,
        _ => &[],
    }
}

/// Returns the text of all the system messages, and the other messages as turns, of which the first is a user's.
fn group(messages: &[Value]) -> (String, Vec<Turn<'_>>) {
    let mut system = Turn::new("system");
    let mut turns: Vec<Turn<'_>> = Vec::new();
    let mut previous_role = "system";
    for message in messages {
        let role = message["role"].as_str().unwrap_or_default();
        match turns.last_mut() {
            _ if role == "system" => system.add(message),
            // Each tool result is a turn of its own.
            Some(turn) if role == previous_role && role != "tool" => turn.add(message),
            _ => {
                let mut turn = Turn::new(role);
                turn.add(message);
                turns.push(turn);
            }
        }
        previous_role = role;
    }
    if turns.first().is_none_or(|turn| turn.role != "user") {
        turns.insert(0, Turn::new("user"));
    }
    (system.content(), turns)
}

fn write_tools(tools: &[Value]) -> String {
    if tools.is_empty() {
        return String::new();
    }
    let describe = |tool: &Value| {
        let function = &tool["function"];
        json!({
            "type": "function",
            "function": {
                "name": function["name"],
                "description": function["description"].as_str().unwrap_or_default(),
                "parameters": function["parameters"],
            },
        })
    };
    let described: Value = tools.iter().map(describe).collect();
    format!("[AVAILABLE_TOOLS]{}[/AVAILABLE_TOOLS]", dumps(&described))
}

/// The system text and the tools go with the last user turn.
pub fn render(variables: &Map<String, Value>) -> Result<String, String> {
    let (system, turns) = group(items(variables.get("messages")));
    let last_user = turns.iter().rposition(|turn| turn.role == "user");
    let mut prompt = "<s>".to_owned();
    for (index, turn) in turns.into_iter().enumerate() {
        match turn.role {
            "user" if Some(index) == last_user => {
                prompt += &write_tools(items(variables.get("tools")));
                prompt += &turn.write_user(&system);
            }
            "assistant" => prompt += &turn.write_assistant(),
            "tool" => prompt += &turn.write_tool(),
            _ => prompt += &turn.write_user(""),
        }
    }
    Ok(prompt)
}
