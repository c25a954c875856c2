//! From a chat request's messages to a prompt.

use serde_json::{Map, Value, json};
use tapetum_engine::{OwnSize, Prompt};

use super::tools;
use crate::field::Field;
use crate::server::call::Call;
use crate::server::{Dialect, pictures, unsupported};
use crate::service::{Conversation, Piece, Result, Served, Source, Tools, Turn, split_markdown};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// Where Ollama's and LocalAI's clients list a message's pictures.
const PICTURE_LISTS: [&str; 2] = ["images", "string_images"];
const REASONING: [&str; 2] = ["reasoning_content", "reasoning"];
const MAX_PIXELS: usize = 1 << 30;

pub fn read_turn<'a>(message: &Field<'a>, dialect: Dialect) -> Result<Turn<'a>> {
    let (role, content) = (
        message.clone().section()?.get("role"),
        message.get("content"),
    );
    let role = role
        .one_of(&ROLES)?
        .ok_or_else(|| role.wrong(format!("one of: {}", ROLES.join(", "))))?;
    let mut turn = read_content(
        if role == "developer" { "system" } else { role },
        &content,
        dialect,
    )?;
    message.refuse(&["audio", "function_call", "tools"])?;
    unsupported::check_media(message, &PICTURE_LISTS)?;
    let beside = read_pictures_beside(message)?;
    let has_pictures_beside = !beside.is_empty();
    turn.plain &= !has_pictures_beside;
    turn.pieces.splice(..0, beside);
    if let Some(refusal) = message.get("refusal").text()?.filter(|_| content.is_off()) {
        turn.pieces.push(Piece::Text(refusal));
    }
    for key in ["name", "tool_call_id"] {
        turn.fields.extend(
            message
                .get(key)
                .text()?
                .map(|text| (key.to_owned(), text.into())),
        );
    }
    // Templates read it under either name.
    if let Some(reasoning) = message.first(&REASONING).text()? {
        turn.fields
            .extend(REASONING.map(|key| (key.to_owned(), reasoning.into())));
    }
    let calls: Vec<Value> = message
        .get("tool_calls")
        .items()?
        .iter()
        .map(read_call)
        .collect::<Result<_>>()?;
    if !calls.is_empty() {
        turn.fields.insert("tool_calls".to_owned(), calls.into());
    } else if !content.is_set() && role != "assistant" && !has_pictures_beside {
        return Err(content.wrong("a string or a list of parts"));
    }
    Ok(turn)
}

pub fn read_content<'a>(
    role: &'static str,
    content: &Field<'a>,
    dialect: Dialect,
) -> Result<Turn<'a>> {
    let text = |text| {
        if dialect == Dialect::Tgi {
            split_markdown(text)
        } else {
            vec![Piece::Text(text)]
        }
    };
    let mut pieces = Vec::new();
    match content.value {
        Value::Null => {}
        Value::String(whole) => pieces = text(whole),
        Value::Array(_) => {
            for part in content.items()? {
                match read_part(&part)? {
                    Piece::Text(part) => pieces.extend(text(part)),
                    picture => pieces.push(picture),
                }
            }
        }
        _ => return Err(content.wrong("a string or a list of parts")),
    }
    let plain = !content.value.is_array() && matches!(pieces[..], [] | [Piece::Text(_)]);
    Ok(Turn {
        plain,
        ..Turn::parts(role, pieces)
    })
}

/// They go before the message's content.
fn read_pictures_beside<'a>(message: &Field<'a>) -> Result<Vec<Piece<'a>>> {
    let mut pictures = Vec::new();
    for list in PICTURE_LISTS
        .map(|key| message.get(key))
        .into_iter()
        .filter(|list| !list.is_off())
    {
        for item in if list.value.is_array() {
            list.items()?
        } else {
            vec![list]
        } {
            pictures.push(match item.value {
                Value::Object(_) if item.get("image_url").is_set() => read_picture(&item)?,
                Value::Object(_) => Piece::picture(item.first(&["data", "url"]).required_text()?),
                _ => Piece::picture(item.required_text()?),
            });
        }
    }
    Ok(pictures)
}

/// Clients put a picture's settings beside `image_url`, or inside it.
fn read_picture<'a>(part: &Field<'a>) -> Result<Piece<'a>> {
    let image = part.get("image_url");
    let setting = |key: &str| {
        Some(part.get(key))
            .filter(Field::is_set)
            .unwrap_or_else(|| image.get(key))
    };
    unsupported::check_media(part, &["image_url"])?;
    if !part.get("text").is_off() {
        return Err(part
            .get("text")
            .error("stands in a picture's part, where it is not read; give it a part of its own"));
    }
    for holder in [part, &image] {
        holder.refuse(&[
            "resized_height",
            "resized_width",
            "max_dynamic_patch",
            "min_dynamic_patch",
            "max_long_side_pixel",
        ])?;
    }
    let size = OwnSize {
        low_detail: setting("detail").one_of(&["auto", "low", "high", "original"])? == Some("low"),
        min_pixels: setting("min_pixels").count(1..=MAX_PIXELS)?,
        max_pixels: setting("max_pixels").count(1..=MAX_PIXELS)?,
    };
    let url = if image.value.is_object() {
        image.get("url")
    } else {
        image.clone()
    };
    Ok(Piece::Picture {
        source: Source::Url(url.required_text()?),
        size,
    })
}

/// The parts of chat completions, and those of responses.
fn read_part<'a>(part: &Field<'a>) -> Result<Piece<'a>> {
    if let Value::String(text) = part.value {
        return Ok(Piece::Text(text));
    }
    let kind = part.clone().section()?.get("type");
    let text_key = match kind.text()?.unwrap_or(if part.get("image_url").is_set() {
        "image_url"
    } else {
        "text"
    }) {
        "text" | "input_text" | "output_text" => "text",
        "refusal" => "refusal",
        "image_url" | "input_image" => return read_picture(part),
        _ => return Err(kind.wrong("text or image_url; video, audio and files are not read")),
    };
    unsupported::check_media(part, &[])?;
    Ok(Piece::Text(part.get(text_key).required_text()?))
}

/// Templates expect a call's arguments as an object, and clients send them as a string of JSON.
pub fn call_json(id: Option<&str>, function: &Field<'_>) -> Result<Value> {
    let arguments = match function.get("arguments").value {
        Value::String(text) if !text.trim().is_empty() => {
            serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into())
        }
        Value::Null | Value::String(_) => json!({}),
        other => other.clone(),
    };
    Ok(
        json!({"id": id, "type": "function", "function": {"name": function.get("name").required_text()?, "arguments": arguments}}),
    )
}

fn read_call(call: &Field<'_>) -> Result<Value> {
    call_json(call.get("id").text()?, &call.get("function"))
}

pub fn read_turns<'a>(call: &'a Call) -> Result<Vec<Turn<'a>>> {
    let field = call.body().get("messages");
    pictures::check_markdown(&field, call.app.settings.dialect)?;
    let turns: Vec<Turn<'_>> = field
        .items()?
        .iter()
        .map(|message| read_turn(message, call.app.settings.dialect))
        .collect::<Result<_>>()?;
    if turns.is_empty() {
        Err(field.wrong("a list of at least one message"))
    } else {
        Ok(turns)
    }
}

pub fn chat_prompt(call: &Call, model: &Served) -> Result<Prompt> {
    build_prompt(call, model, read_turns(call)?, tools::read(&call.body())?)
}

/// TGI continues any last message of the assistant's, and responses one that is marked as unfinished.
fn continues_assistant(call: &Call) -> bool {
    let last_item = call.body().value["input"]
        .as_array()
        .and_then(|items| items.last());
    let is_unfinished = last_item
        .is_some_and(|item| item["status"] == "in_progress" || item["status"] == "incomplete");
    call.app.settings.dialect == Dialect::Tgi || is_unfinished
}

fn read_variables(body: &Field<'_>) -> Result<Map<String, Value>> {
    let mut variables = body
        .get("chat_template_kwargs")
        .object()?
        .cloned()
        .unwrap_or_default();
    if body.get("documents").is_set() {
        variables.insert("documents".to_owned(), body.get("documents").value.clone());
    }
    if let Some(effort) = body
        .get("reasoning_effort")
        .text()?
        .or(body.get("reasoning").get("effort").text()?)
    {
        variables.insert("reasoning_effort".to_owned(), effort.into());
        variables
            .entry("enable_thinking")
            .or_insert((effort != "none").into());
    }
    Ok(variables)
}

pub fn build_prompt(
    call: &Call,
    model: &Served,
    turns: Vec<Turn<'_>>,
    tools: Tools,
) -> Result<Prompt> {
    let body = call.body();
    unsupported::check_media(&body, &[])?;
    let conversation = Conversation {
        turns,
        tools,
        continue_final_message: body.get("continue_final_message").boolean()?,
        add_generation_prompt: body.get("add_generation_prompt").boolean()?,
        continues_assistant: continues_assistant(call),
        variables: read_variables(&body)?,
        template: body.get("chat_template").text()?,
        add_special_tokens: body.get("add_special_tokens").flag()?,
    };
    call.admission
        .chat_prompt(model, conversation, &pictures::read_options(call, &body)?)
}
