//! Renders a chat with its template, and makes sure that all of it reaches the model.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::json;
use tapetum_models::template::ChatTemplate;
use tapetum_models::{Markers, ModelSpec};

use super::repair::{Pictures, REPAIRS, RESULT_REPAIRS};
use super::shields::Shields;
use super::text::PromptText;
use super::writer::{Turn, Writer};
use crate::error::Error;
use crate::input::{Chat, Content, Message, Part};

/// This is appended to a text that is to be continued, to find its end in what the template writes.
/// Its final space shows whether the template trims.
const CONTINUE_MARK: &str = "TAPETUM_CONTINUES_HERE ";

/// With a number and a full stop, this stands for each text while we test what a template shows.
/// It is made of digits because no template filter changes those.
const PROBE: &str = "3141592653";

pub fn render(spec: &ModelSpec, chat: &Chat) -> Result<PromptText, Error> {
    let template = choose_template(spec, chat)?;
    check_documents(template, chat)?;
    let markers = spec.vision().map(|vision| vision.markers());
    let shields = Shields::new(spec, chat)?;
    let writer = Writer {
        template,
        shields: &shields,
        markers,
        clip_placeholder: spec.clip_placeholder().unwrap_or_default(),
        chat,
        typed_placeholders: has_typed_placeholders(template, markers, &chat.messages),
    };

    let messages = arrange(writer)?;
    let turns: Vec<Turn<'_>> = messages.iter().map(Turn::new).collect();
    let text = if chat.continue_final_message {
        write_up_to_last_text(writer, turns)?
    } else {
        writer.write(&turns)?
    };

    let mut pictures: Vec<Part> = pictures_of(&messages).cloned().collect();
    if let Some(markers) = markers
        && markers.numbered.is_some()
    {
        pictures = in_order_of_placeholders(&pictures, &text, markers)?;
    }
    Ok(PromptText {
        text,
        pictures,
        clips: messages.iter().flat_map(Message::clips).cloned().collect(),
        shield: Some(shields.general),
        add_special_tokens: chat.add_special_tokens || spec.vision().is_some(),
    })
}

fn pictures_of(messages: &[Message]) -> impl Iterator<Item = &Part> {
    messages.iter().flat_map(Message::pictures)
}

fn choose_template<'a>(spec: &'a ModelSpec, chat: &'a Chat) -> Result<&'a ChatTemplate, Error> {
    let template = chat.template.as_deref().or(spec.template.as_ref());
    template.ok_or_else(|| {
        Error::Template(format!(
            "{} has no chat template; send a raw prompt, or give --chat-template",
            spec.checkpoint.name()
        ))
    })
}

fn check_documents(template: &ChatTemplate, chat: &Chat) -> Result<(), Error> {
    let documents = chat.variables.get("documents");
    let has_documents = documents.is_some_and(|documents| *documents != json!([]));
    if has_documents && !template.mentions("documents") {
        return Err(Error::Template(
            "the chat template leaves out `documents`; put them in a message".to_owned(),
        ));
    }
    Ok(())
}

/// Where a template takes only strings, a user may place the pictures by typing one placeholder for
/// each. Any other number of typed placeholders is plain text.
fn has_typed_placeholders(
    template: &ChatTemplate,
    markers: Option<&Markers>,
    messages: &[Message],
) -> bool {
    let Some(markers) = markers else {
        return false;
    };
    let picture_count = pictures_of(messages).count();
    if template.forms("user").list || picture_count == 0 {
        return false;
    }
    let texts = messages.iter().flat_map(Message::texts);
    let typed: usize = texts.map(|text| count_placeholders(markers, text)).sum();
    typed == picture_count
}

fn count_placeholders(markers: &Markers, text: &str) -> usize {
    let (_, indices) = markers.split(text);
    indices.len()
}

/// Returns the conversation as it is if the template shows all of it, or else repairs it until the
/// template does.
fn arrange(writer: Writer<'_>) -> Result<Cow<'_, [Message]>, Error> {
    let original = writer.chat.messages.as_slice();
    // A template that never shows a user's text builds its prompt from other variables on purpose.
    let user_forms = writer.template.forms("user");
    if !user_forms.string && !user_forms.list {
        return Ok(Cow::Borrowed(original));
    }
    let Err(problem) = check_complete(writer, original) else {
        return Ok(Cow::Borrowed(original));
    };
    let mut messages = original.to_vec();
    let mut outcome = repaired(writer, messages.clone(), problem);
    // These change what the model is told, so each is tried only where all the others fail.
    for repair in RESULT_REPAIRS {
        if outcome.is_err() && repair(&mut messages) {
            outcome = match check_complete(writer, &messages) {
                Ok(()) => Ok(messages.clone()),
                Err(problem) => repaired(writer, messages.clone(), problem),
            };
        }
    }
    outcome.map(Cow::Owned)
}

/// `problem` is what the template has against the messages as they are.
fn repaired(
    writer: Writer<'_>,
    mut messages: Vec<Message>,
    mut problem: Error,
) -> Result<Vec<Message>, Error> {
    let pictures = if moves_pictures(writer) {
        Pictures::Moved
    } else {
        Pictures::InPlace
    };
    for repair in REPAIRS {
        let has_changed = repair(&mut messages, pictures);
        if has_changed {
            match check_complete(writer, &messages) {
                Ok(()) => return Ok(messages),
                Err(remaining) => problem = remaining,
            }
        }
    }
    Err(problem)
}

/// Tests whether the template takes a picture out from between two texts of a user's. For a chat
/// without pictures the answer does not matter, and is false.
fn moves_pictures(mut writer: Writer<'_>) -> bool {
    let Some(markers) = writer.markers else {
        return false;
    };
    let Some(picture) = pictures_of(&writer.chat.messages).next() else {
        return false;
    };
    let parts = vec![
        Part::Text(PROBE.to_owned()),
        picture.clone(),
        Part::Text(PROBE.to_owned()),
    ];
    let message = Message::new("user", Content::Parts(parts));
    writer.typed_placeholders = false;
    let Ok(text) = writer.write(&[Turn::new(&message)]) else {
        return false;
    };
    let pieces: Vec<&str> = text.split(PROBE).collect();
    match pieces[..] {
        [_before, between, _after] => count_placeholders(markers, between) == 0,
        _ => false,
    }
}

/// Fails unless the template shows every text, picture and clip.
///
/// The template is given probes in place of the texts, since it may rightly change the real ones,
/// for example by dropping earlier reasoning.
fn check_complete(mut writer: Writer<'_>, messages: &[Message]) -> Result<(), Error> {
    let mut turns: Vec<Turn<'_>> = messages.iter().map(Turn::new).collect();
    let mut probe_roles = Vec::new();
    for turn in &mut turns {
        for part in &mut turn.parts {
            if let Part::Text(text) = part
                && !text.trim().is_empty()
            {
                *text = format!("{PROBE}{}.", probe_roles.len());
                probe_roles.push(&turn.message.role);
            }
        }
    }
    // Any typed placeholders have gone with the real texts.
    writer.typed_placeholders = false;
    let text = writer.write(&turns)?;

    let shown_probes = probe_numbers(&text);
    for (number, role) in probe_roles.into_iter().enumerate() {
        if !shown_probes.contains(&number) {
            return Err(Error::Template(format!(
                "the chat template leaves out the text of a {role} message"
            )));
        }
    }
    if let Some(markers) = writer.markers {
        let sent = pictures_of(messages).count();
        let shown = count_placeholders(markers, &text);
        if shown < sent {
            return Err(Error::Template(format!(
                "the chat template shows only {shown} of the {sent} picture(s); send them in user \
                 messages"
            )));
        }
    }
    let sent = messages.iter().flat_map(Message::clips).count();
    if sent > 0 && text.matches(writer.clip_placeholder).count() < sent {
        return Err(Error::Template(
            "the chat template leaves out a video; send it in a user message".to_owned(),
        ));
    }
    Ok(())
}

fn probe_numbers(text: &str) -> HashSet<usize> {
    let read_number = |after_probe: &str| {
        let (digits, _) = after_probe.split_once('.')?;
        digits.parse().ok()
    };
    text.split(PROBE).skip(1).filter_map(read_number).collect()
}

/// Writes the conversation and cuts it off after the last message's text, for the answer to
/// continue.
fn write_up_to_last_text(writer: Writer<'_>, mut turns: Vec<Turn<'_>>) -> Result<String, Error> {
    let last_text = turns.last_mut().and_then(|turn| {
        let mut parts = turn.parts.iter_mut();
        parts.rfind(|part| matches!(part, Part::Text(_)))
    });
    let Some(Part::Text(last_text)) = last_text else {
        return Err(Error::Invalid(
            "continue_final_message is set, but the last message has no text".to_owned(),
        ));
    };
    last_text.push_str(CONTINUE_MARK);

    let mut text = writer.write(&turns)?;
    let Some(mut end) = text.rfind(CONTINUE_MARK.trim_end()) else {
        return Err(writer.refusal("it does not show the last one"));
    };
    let template_trims = !text[end..].starts_with(CONTINUE_MARK);
    if template_trims {
        end = text[..end].trim_end().len();
    }
    text.truncate(end);
    Ok(text)
}

/// Placeholders that have numbers may name the pictures in any order.
fn in_order_of_placeholders(
    pictures: &[Part],
    text: &str,
    markers: &Markers,
) -> Result<Vec<Part>, Error> {
    let (_, indices) = markers.split(text);
    let indices: Vec<usize> = indices.into_iter().flatten().collect();
    let names_all = (0..pictures.len()).all(|index| indices.contains(&index));
    if indices.len() != pictures.len() || !names_all {
        return Err(Error::Invalid(format!(
            "the placeholders must name each of the {} picture(s) once, from {} on",
            pictures.len(),
            markers.placeholder
        )));
    }
    let ordered = indices.into_iter().map(|index| pictures[index].clone());
    Ok(ordered.collect())
}
