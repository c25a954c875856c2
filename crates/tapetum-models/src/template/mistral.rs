//! The prompt that `mistral-common` builds for a version 3 tokenizer. Mistral's own checkpoints have no template.

use serde_json::{Map, Value, json};

use super::python_json::dumps;
use crate::tokenizer::BOUNDARY;

const PARAGRAPH: &str = "\n\n";

/// Consecutive messages of one role. `None` is a picture.
struct Turn<'a> {
    role: &'a str,
    parts: Vec<Option<String>>,
    messages: Vec<&'a Value>,
}

impl<'a> Turn<'a> {
    fn add(&mut self, message: &'a Value) {
        self.messages.push(message);
        for part in message["content"].as_array().into_iter().flatten() {
            match (part["text"].as_str(), self.parts.last_mut()) {
                (Some(""), _) => {}
                (Some(text), Some(Some(earlier))) => *earlier += &format!("{PARAGRAPH}{text}"),
                (text, _) => self.parts.push(text.map(str::to_owned)),
            }
        }
    }

    fn content(&self) -> String {
        self.parts
            .iter()
            .map(|part| part.as_deref().unwrap_or("[IMG]"))
            .collect()
    }

    fn user(mut self, system: &str) -> String {
        if matches!(self.parts[..], [Some(_), None]) {
            self.parts.reverse();
        }
        let boundary = if self.parts.contains(&None) {
            BOUNDARY.to_string()
        } else {
            String::new()
        };
        let opening = if system.is_empty() {
            String::new()
        } else {
            format!("{system}{PARAGRAPH}{boundary}")
        };
        format!("[INST]{opening}{}[/INST]", self.content())
    }

    fn assistant(&self) -> String {
        let call = |call: &Value| {
            let mut written = call["function"].clone();
            if call["id"].is_string() {
                written["id"] = call["id"].clone();
            }
            written
        };
        let calls: Vec<Value> = self
            .messages
            .iter()
            .filter_map(|message| message["tool_calls"].as_array())
            .flatten()
            .map(call)
            .collect();
        let calls = if calls.is_empty() {
            String::new()
        } else {
            format!("[TOOL_CALLS]{}", dumps(&calls.into()))
        };
        format!("{}{calls}</s>", self.content().trim_end_matches(' '))
    }

    /// The format has no place for pictures in a result, so they follow it.
    fn tool(&self) -> String {
        let text: String = self.parts.iter().flatten().map(String::as_str).collect();
        let content = if text.is_empty() {
            json!({})
        } else {
            serde_json::from_str(&text).unwrap_or(Value::from(text))
        };
        let result = json!({"content": content, "call_id": self.messages[0]["tool_call_id"]});
        format!(
            "[TOOL_RESULTS]{}{}[/TOOL_RESULTS]",
            dumps(&result),
            "[IMG]".repeat(self.parts.iter().filter(|part| part.is_none()).count())
        )
    }
}

/// The system text and the tools go with the last user turn.
pub fn render(variables: &Map<String, Value>) -> Result<String, String> {
    let list = |key: &str| {
        variables
            .get(key)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
    };
    let new_turn = |role| Turn {
        role,
        parts: Vec::new(),
        messages: Vec::new(),
    };
    let (mut system, mut turns) = (new_turn("system"), Vec::<Turn<'_>>::new());
    let mut previous = "system";
    for message in list("messages") {
        let role = message["role"].as_str().unwrap_or_default();
        if (std::mem::replace(&mut previous, role) != role || role == "tool") && role != "system" {
            turns.push(new_turn(role));
        }
        turns
            .last_mut()
            .filter(|_| role != "system")
            .unwrap_or(&mut system)
            .add(message);
    }
    if turns.first().is_none_or(|turn| turn.role != "user") {
        turns.insert(0, new_turn("user"));
    }
    let tool = |tool: &Value| {
        let (function, description) = (
            &tool["function"],
            tool["function"]["description"].as_str().unwrap_or_default(),
        );
        json!({"type": "function", "function": {"name": function["name"], "description": description, "parameters": function["parameters"]}})
    };
    let tools: Vec<Value> = list("tools").map(tool).collect();
    let offer = if tools.is_empty() {
        String::new()
    } else {
        format!(
            "[AVAILABLE_TOOLS]{}[/AVAILABLE_TOOLS]",
            dumps(&tools.into())
        )
    };
    let last_user = turns.iter().rposition(|turn| turn.role == "user");
    let write = |(index, turn): (usize, Turn<'_>)| match turn.role {
        "user" if Some(index) == last_user => offer.clone() + &turn.user(&system.content()),
        "assistant" => turn.assistant(),
        "tool" => turn.tool(),
        _ => turn.user(""),
    };
    Ok(["<s>".to_owned()]
        .into_iter()
        .chain(turns.into_iter().enumerate().map(write))
        .collect())
}
