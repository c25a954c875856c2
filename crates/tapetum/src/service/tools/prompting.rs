//! Shows a request's tools, calls and results to the model.

use serde_json::{Value, json};
use tapetum_engine::{Chat, Content, Message, Part};
use tapetum_models::ModelSpec;
use tapetum_models::chat::CallFormat;

use super::offer::{Function, ToolChoice, Tools};

/// Most vision models' templates know nothing of tools. For those, tools, calls and results are written as plain
/// messages, so that none of them is lost.
pub fn show_to_model(tools: &Tools, format: &CallFormat, chat: &mut Chat, spec: &ModelSpec) {
    let template = chat.template.as_deref().or(spec.template.as_ref());
    if template.is_none_or(|template| template.knows_tools) {
        pass_to_template(tools, chat);
        return;
    }
    // LFM2's first templates show tools and results, and expect calls in the assistant's text.
    let lacks_only_calls =
        template.is_some_and(|template| template.mentions("<|tool_list_start|>"));
    for message in &mut chat.messages {
        write_calls(message, format);
    }
    if lacks_only_calls {
        pass_to_template(tools, chat);
        return;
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

fn write_calls(message: &mut Message, format: &CallFormat) {
    let Some(Value::Array(calls)) = message.fields.shift_remove("tool_calls") else {
        return;
    };
    let functions = calls.iter().map(|call| &call["function"]);
    let calls = functions.map(|function| {
        (
            function["name"].as_str().unwrap_or_default(),
            &function["arguments"],
        )
    });
    append(message, format.write(calls));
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
            let mut parts = earlier.content.into_parts();
            parts.push(Part::Text("\n\n".to_owned()));
            parts.extend(message.content.into_parts());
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

fn instructions(tools: &Tools, format: &CallFormat) -> String {
    let definition = |function: &Function| function.definition.to_string();
    let definitions: Vec<String> = tools.functions.iter().map(definition).collect();
    let mut text = format!(
        "\nYou can call these functions:\n{}",
        definitions.join("\n")
    );
    if tools.choice == ToolChoice::Auto {
        let example = format.write([("function_name", &json!({"argument_name": "value"}))]);
        text += &format!("\nIf you need one, call it like this, and else just answer:\n{example}");
    }
    text
}
