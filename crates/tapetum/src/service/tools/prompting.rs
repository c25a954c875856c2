//! Shows a request's tools, calls and results to the model.

use serde_json::{Value, json};
use tapetum_engine::{Chat, Content, Message, Part};
use tapetum_models::ModelSpec;

use super::format::ToolFormat;
use super::offer::{ToolChoice, Tools};

fn append(message: &mut Message, text: String) {
    match &mut message.content {
        Content::Text(own) if own.is_empty() => *own = text,
        Content::Text(own) => *own += &format!("\n\n{text}"),
        Content::Parts(parts) => parts.push(Part::Text(text)),
    }
}

/// Most vision models' templates know nothing of tools. For those, tools, calls and results are written as plain
/// messages, so that none of them is lost.
pub fn show_to_model(tools: &Tools, format: Option<ToolFormat>, chat: &mut Chat, spec: &ModelSpec) {
    if chat
        .template
        .as_deref()
        .or(spec.template.as_ref())
        .is_none_or(|template| template.knows_tools)
    {
        if !tools.functions.is_empty() {
            let wrapped = tools
                .functions
                .iter()
                .map(|function| json!({"type": "function", "function": function}));
            chat.variables.insert("tools".to_owned(), wrapped.collect());
        }
        return;
    }
    let written = |call: String| match format {
        Some(ToolFormat::Hermes) => format!("<tool_call>\n{call}\n</tool_call>"),
        Some(ToolFormat::Mistral) => format!("[TOOL_CALLS][{call}]"),
        None => call,
    };
    for message in &mut chat.messages {
        for call in message
            .fields
            .shift_remove("tool_calls")
            .as_ref()
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
        {
            append(message, written(call["function"].to_string()));
        }
    }
    // Results join the user's turn, since many templates want the roles to alternate.
    chat.messages.dedup_by(|next, message| {
        let joins = [&message.role, &next.role]
            .iter()
            .any(|role| *role == "tool")
            && [&message.role, &next.role]
                .iter()
                .all(|role| ["tool", "user"].contains(&role.as_str()));
        if joins {
            let parts = |content: &Content| match content {
                Content::Text(text) => vec![Part::Text(text.clone())],
                Content::Parts(parts) => parts.clone(),
            };
            let mut joined = match &mut message.content {
                Content::Parts(own) => std::mem::take(own),
                text => parts(text),
            };
            joined.extend(
                [Part::Text("\n\n".to_owned())]
                    .into_iter()
                    .chain(parts(&next.content)),
            );
            (message.role, message.content) = ("tool".to_owned(), Content::Parts(joined));
        }
        joins
    });
    chat.messages
        .iter_mut()
        .filter(|message| message.role == "tool")
        .for_each(|message| message.role = "user".to_owned());
    if let Some(first) = chat
        .messages
        .first_mut()
        .filter(|_| tools.choice != ToolChoice::None)
    {
        let list: Vec<String> = tools.functions.iter().map(Value::to_string).collect();
        let example = written(r#"{"name": "...", "arguments": {...}}"#.to_owned());
        let how = if tools.choice == ToolChoice::Auto {
            format!("\nTo call one, write:\n{example}")
        } else {
            String::new()
        };
        append(
            first,
            format!("\nYou can call these functions:\n{}{how}", list.join("\n")),
        );
    }
}
