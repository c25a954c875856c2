//! The prompt that `mistral-common` builds for each version of tokenizer. Mistral's own checkpoints have no template.

use serde_json::{Map, Value, json};

use super::python_json::dumps;
use crate::tokenizer::{BOUNDARY, TekkenVersion};

const PARAGRAPH: &str = "\n\n";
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

    fn calls(&self) -> impl Iterator<Item = &'a Value> {
        self.messages
            .iter()
            .flat_map(|message| items(message.get("tool_calls")))
    }

    /// Returns the id of the call that a tool's turn answers.
    fn call_id(&self) -> &'a Value {
        &self.messages[0]["tool_call_id"]
    }

    fn write_assistant(&self, version: TekkenVersion) -> String {
        let mut text = self.content().trim_end_matches(' ').to_owned();
        if version >= TekkenVersion::V11 {
            text.extend(self.calls().map(|call| write_call(call, version)));
        } else if self.calls().next().is_some() {
            text += "[TOOL_CALLS]";
            text += &dumps(&self.calls().map(call_with_id).collect());
        }
        text + "</s>"
    }

    /// The format has no place for pictures in a result, so they follow it.
    fn write_tool(&self, version: TekkenVersion) -> String {
        let mut text = String::new();
        let mut pictures = String::new();
        for part in &self.parts {
            match part {
                Part::Text(part) => text += part,
                Part::Picture => pictures += PICTURE,
            }
        }
        let result = match version {
            TekkenVersion::V3 => {
                let content = if text.is_empty() {
                    json!({})
                } else {
                    serde_json::from_str(&text).unwrap_or(Value::from(text))
                };
                dumps(&json!({"content": content, "call_id": self.call_id()}))
            }
            TekkenVersion::V7 | TekkenVersion::V11 => {
                let id = self.call_id().as_str().unwrap_or_default();
                format!("{id}[TOOL_CONTENT]{text}")
            }
            TekkenVersion::V13 => text,
        };
        format!("[TOOL_RESULTS]{result}{pictures}[/TOOL_RESULTS]")
    }
}

fn call_with_id(call: &Value) -> Value {
    let mut written = call["function"].clone();
    if call["id"].is_string() {
        written["id"] = call["id"].clone();
    }
    written
}

/// From version 11 on, each call stands alone, with its name outside the JSON.
fn write_call(call: &Value, version: TekkenVersion) -> String {
    let function = &call["function"];
    let name = function["name"].as_str().unwrap_or_default();
    let id = match call["id"].as_str() {
        Some(id) if version == TekkenVersion::V11 => format!("[CALL_ID]{id}"),
        _ => String::new(),
    };
    format!(
        "[TOOL_CALLS]{name}{id}[ARGS]{}",
        dumps(&function["arguments"])
    )
}

/// Returns the items of a list, and none for anything else.
fn items(list: Option<&Value>) -> &[Value] {
    match list {
        Some(Value::Array(items)) => items,
        _ => &[],
    }
}

/// Joins consecutive messages of a user's or of the assistant's. Any other message is a turn of its own.
fn group(messages: &[Value]) -> Vec<Turn<'_>> {
    let mut turns: Vec<Turn<'_>> = Vec::new();
    for message in messages {
        let role = message["role"].as_str().unwrap_or_default();
        let joins = role != "system" && role != "tool";
        match turns.last_mut() {
            Some(turn) if joins && turn.role == role => turn.add(message),
            _ => {
                let mut turn = Turn::new(role);
                turn.add(message);
                turns.push(turn);
            }
        }
    }
    turns
}

/// Version 3 has no system turns, and starts with a user's. This returns the text of those that it takes out.
fn take_system_text(turns: &mut Vec<Turn<'_>>) -> String {
    let mut system = Turn::new("system");
    for turn in turns.extract_if(.., |turn| turn.role == "system") {
        system.add(turn.messages[0]);
    }
    if turns.first().is_none_or(|turn| turn.role != "user") {
        turns.insert(0, Turn::new("user"));
    }
    system.content()
}

/// Puts each run of tool results in the order of the calls before it.
fn sort_results(turns: &mut [Turn<'_>]) {
    let mut ids: Vec<&Value> = Vec::new();
    for run in turns.chunk_by_mut(|first, second| first.role == second.role) {
        if run[0].role != "tool" {
            ids.extend(run.iter().flat_map(Turn::calls).map(|call| &call["id"]));
            continue;
        }
        // Pictures fill their placeholders in the order of their messages, so a run that has any stays as it is.
        if run.iter().all(|turn| !turn.parts.contains(&Part::Picture)) {
            run.sort_by_key(|turn| {
                let place = ids.iter().position(|&id| id == turn.call_id());
                place.unwrap_or(usize::MAX)
            });
        }
        ids.clear();
    }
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

pub fn render(variables: &Map<String, Value>, version: TekkenVersion) -> String {
    let mut turns = group(items(variables.get("messages")));
    let mut system = String::new();
    if version == TekkenVersion::V3 {
        system = take_system_text(&mut turns);
    }
    if version >= TekkenVersion::V11 {
        sort_results(&mut turns);
    }
    // The tools go with one of the user's turns, and so does version 3's system text.
    let is_user = |turn: &Turn<'_>| turn.role == "user";
    let turn_with_tools = if version >= TekkenVersion::V13 {
        turns.iter().position(is_user)
    } else {
        turns.iter().rposition(is_user)
    };
    let mut prompt = "<s>".to_owned();
    for (index, turn) in turns.into_iter().enumerate() {
        match turn.role {
            "user" if Some(index) == turn_with_tools => {
                prompt += &write_tools(items(variables.get("tools")));
                prompt += &turn.write_user(&system);
            }
            "system" => prompt += &format!("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", turn.content()),
            "assistant" => prompt += &turn.write_assistant(version),
            "tool" => prompt += &turn.write_tool(version),
            _ => prompt += &turn.write_user(""),
        }
    }
    prompt
}
