//! Shows a request's tools, calls and results to the model.

use serde_json::{Value, json};
use tapetum_engine::{Chat, Content, Message, Part};
use tapetum_models::ModelSpec;

use super::format::ToolFormat;
use super::offer::{Function, ToolChoice, Tools};

/// Most vision models' templates know nothing of tools. For those, tools, calls and results are written as plain
/// messages, so that none of them is lost.
pub fn show_to_model(tools: &Tools, format: Option<ToolFormat>, chat: &mut Chat, spec: &ModelSpec) {
    let template = chat.template.as_deref().or(spec.template.as_ref());
    if template.is_none_or(|template| template.knows_tools) {
        pass_to_template(tools, chat);
        return;
    }
    for message in &mut chat.messages {
        write_calls(message, format);
    }
    chat.messages = with_results_as_user_turns(std::mem::take(&mut chat.messages));
    if tools.choice != ToolChoice::None
        && let Some(first) = chat.messages.first_mut()
    {
        append(first, instructions(tools, format));
    }
}

fn pass_to_template(tools: &Tools, chat: &mut Chat) {
    if tools.functions.is_empty() {
        return;
    }
    let wrap = |function: &Function| json!({"type": "function", "function": function.definition});
    let wrapped = tools.functions.iter().map(wrap).collect();
    chat.variables.insert("tools".to_owned(), wrapped);
}

fn append(message: &mut Message, text: String) {
    match &mut message.content {
        Content::Text(own) if own.is_empty() => *own = text,
        Content::Text(own) => *own += &format!("\n\n{text}"),
        Content::Parts(parts) => parts.push(Part::Text(text)),
    }
}

/// A call's JSON as the model would write it.
fn with_markers(call: &str, format: Option<ToolFormat>) -> String {
    match format {
        Some(ToolFormat::Hermes) => format!("<tool_call>\n{call}\n</tool_call>"),
        Some(ToolFormat::Mistral) => format!("[TOOL_CALLS][{call}]"),
        None => call.to_owned(),
    }
}

fn write_calls(message: &mut Message, format: Option<ToolFormat>) {
    let Some(Value::Array(calls)) = message.fields.shift_remove("tool_calls") else {
        return;
    };
    for call in calls {
        append(message, with_markers(&call["function"].to_string(), format));
    }
}

fn into_parts(content: Content) -> Vec<Part> {
    match content {
        Content::Text(text) => vec![Part::Text(text)],
        Content::Parts(parts) => parts,
    }
}

/// A result joins the results and the user's turns beside it, since many templates want the roles to alternate.
fn with_results_as_user_turns(messages: Vec<Message>) -> Vec<Message> {
    let joins = |first: &Message, second: &Message| {
        let roles = (first.role.as_str(), second.role.as_str());
        matches!(roles, ("tool", "tool" | "user") | ("user", "tool"))
    };
    let mut joined: Vec<Message> = Vec::new();
    for mut message in messages {
        if let Some(earlier) = joined.pop_if(|last| joins(last, &message)) {
            let mut parts = into_parts(earlier.content);
            parts.push(Part::Text("\n\n".to_owned()));
            parts.extend(into_parts(message.content));
            message = Message {
                fields: earlier.fields,
                ..Message::new("tool", Content::Parts(parts))
            };
        }
        joined.push(message);
    }
    for message in &mut joined {
        if message.role == "tool" {
            message.role = "user".to_owned();
        }
    }
    joined
}

fn instructions(tools: &Tools, format: Option<ToolFormat>) -> String {
    let definition = |function: &Function| function.definition.to_string();
    let definitions: Vec<String> = tools.functions.iter().map(definition).collect();
    let mut text = format!(
        "\nYou can call these functions:\n{}",
        definitions.join("\n")
    );
    if tools.choice == ToolChoice::Auto {
        let example = with_markers(r#"{"name": "...", "arguments": {...}}"#, format);
        text += &format!("\nTo call one, write:\n{example}");
    }
    text
}
