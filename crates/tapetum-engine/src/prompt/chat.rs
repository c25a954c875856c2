//! Runs messages through the chat template, in the form that the template takes.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::{Map, Value, json};
use tapetum_models::template::{ChatTemplate, ContentForms};
use tapetum_models::tokenizer::Shield;
use tapetum_models::{Markers, ModelSpec};

use super::repair::REPAIRS;
use super::shields::{Shields, cover_entries};
use crate::error::Error;
use crate::input::{Attached, Chat, Content, Message, Part};

/// Follows the text that is to be continued, to find its end in what the template writes. Its space shows whether
/// the template trims.
const CONTINUE_MARK: &str = "TAPETUM_CONTINUES_HERE ";
/// With a number and a full stop, this stands for each text while we see what a template shows. No filter changes digits.
const PROBE: &str = "3141592653";

/// Text in which each picture is the family's placeholder.
pub(super) struct Draft {
    pub text: String,
    pub pictures: Vec<Attached>,
    pub shield: Option<Shield>,
    pub add_special_tokens: bool,
}

pub fn pictures(parts: &[Part]) -> impl Iterator<Item = Attached> {
    parts.iter().filter_map(|part| {
        if let Part::Picture(picture) = part {
            Some(picture.clone())
        } else {
            None
        }
    })
}

/// Empty content is one empty text: templates index the first part.
fn parts(message: &Message) -> Vec<Part> {
    match &message.content {
        Content::Text(text) => vec![Part::Text(text.clone())],
        Content::Parts(parts) if parts.is_empty() => vec![Part::Text(String::new())],
        Content::Parts(parts) => parts.clone(),
    }
}

#[derive(Clone, Copy)]
struct Writer<'a> {
    template: &'a ChatTemplate,
    shields: &'a Shields,
    markers: Option<&'a Markers>,
    chat: &'a Chat,
    /// The user has typed the placeholder once for each picture.
    typed_placeholders: bool,
}

impl Writer<'_> {
    fn refusal(&self, reason: &str) -> Error {
        Error::Template(format!(
            "the chat template refused these messages: {}",
            self.shields.general.uncover(reason)
        ))
    }

    /// `contents` has the parts of each message.
    fn write(&self, messages: &[Message], contents: &[Vec<Part>]) -> Result<String, Error> {
        let mut written = Vec::new();
        let mut first_picture = 0;
        for (message, parts) in messages.iter().zip(contents) {
            written.push(self.message(message, parts, first_picture));
            first_picture += pictures(parts).count();
        }
        let mut variables = cover_entries(&self.shields.general, &self.chat.variables);
        variables.insert("messages".into(), written.into());
        variables.insert(
            "add_generation_prompt".into(),
            self.chat.add_generation_prompt.into(),
        );
        self.template
            .render(variables)
            .map_err(|reason| self.refusal(&reason))
    }

    /// Fails unless the template shows every text and every picture.
    ///
    /// It is given probes for the texts, since it may rightly change the real ones, as by dropping earlier reasoning.
    fn check_complete(&self, messages: &[Message]) -> Result<(), Error> {
        let mut contents: Vec<Vec<Part>> = messages.iter().map(parts).collect();
        let mut roles_of_probes = Vec::new();
        for (message, parts) in messages.iter().zip(&mut contents) {
            for part in parts
                .iter_mut()
                .filter(|part| matches!(part, Part::Text(text) if !text.trim().is_empty()))
            {
                *part = Part::Text(format!("{PROBE}{}.", roles_of_probes.len()));
                roles_of_probes.push(&message.role);
            }
        }
        let text = Writer {
            typed_placeholders: false,
            ..*self
        }
        .write(messages, &contents)?;
        let numbers = text
            .split(PROBE)
            .skip(1)
            .filter_map(|rest| rest.split_once('.')?.0.parse().ok());
        let shown: HashSet<usize> = numbers.collect();
        if let Some((_, role)) = roles_of_probes
            .iter()
            .enumerate()
            .find(|(number, _)| !shown.contains(number))
        {
            return Err(Error::Template(format!(
                "the chat template leaves out the text of a {role} message"
            )));
        }
        let sent = contents.iter().flat_map(|parts| pictures(parts)).count();
        match self.markers.map(|markers| markers.split(&text).1.len()) {
            Some(shown) if shown < sent => Err(Error::Template(format!(
                "the chat template shows only {shown} of the {sent} picture(s); send them in user messages"
            ))),
            _ => Ok(()),
        }
    }

    /// The conversation as it is if the template shows all of it, or else rearranged until it does.
    fn arrange(&self) -> Result<Cow<'_, [Message]>, Error> {
        let unchanged = Ok(Cow::Borrowed(&self.chat.messages[..]));
        // One that never shows a user's text is not a chat format: its author builds the prompt from other variables.
        if self.template.forms("user")
            == (ContentForms {
                string: false,
                list: false,
            })
        {
            return unchanged;
        }
        let Err(mut problem) = self.check_complete(&self.chat.messages) else {
            return unchanged;
        };
        let mut messages = self.chat.messages.clone();
        for repair in REPAIRS {
            if repair(&mut messages) {
                let Err(left) = self.check_complete(&messages) else {
                    return Ok(Cow::Owned(messages));
                };
                problem = left;
            }
        }
        Err(problem)
    }

    fn message(&self, message: &Message, parts: &[Part], first_picture: usize) -> Value {
        let shield = self.shields.for_role(&message.role);
        let forms = self.template.forms(&message.role);
        let is_plain = matches!(message.content, Content::Text(_))
            || message.role == "tool" && pictures(parts).count() == 0;
        let as_string = if is_plain {
            forms.string || !forms.list
        } else {
            forms.string && !forms.list
        };
        let part = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": shield.cover(text)}),
            Part::Picture(_) => json!({"type": "image"}),
        };
        let content = if as_string {
            self.string(shield, parts, first_picture).into()
        } else {
            parts.iter().map(part).collect()
        };
        let mut entries = Map::from_iter([
            ("role".into(), shield.cover(&message.role).into()),
            ("content".into(), content),
        ]);
        entries.extend(cover_entries(shield, &message.fields));
        entries.into()
    }

    /// As vLLM has it: the placeholders go first, unless they were typed, and each part takes a line.
    fn string(&self, shield: &Shield, parts: &[Part], first_picture: usize) -> String {
        let mut indices = first_picture..;
        let mut ordered: Vec<&Part> = parts.iter().collect();
        ordered.sort_by_key(|part| {
            matches!(part, Part::Text(_))
                && !self.markers.is_some_and(|markers| markers.keeps_order)
        });
        let line = |part: &Part| match (part, self.markers) {
            (Part::Text(text), Some(markers)) if self.typed_placeholders => {
                let (texts, indices) = markers.split(text);
                let placeholders = indices
                    .into_iter()
                    .map(|index| markers.placeholder_of(index.unwrap_or(0).min(usize::MAX - 1)));
                let placeholders = placeholders.chain([String::new()]);
                Some(
                    texts
                        .into_iter()
                        .zip(placeholders)
                        .map(|(text, placeholder)| shield.cover(text) + &placeholder)
                        .collect(),
                )
            }
            (Part::Text(text), _) => Some(shield.cover(text)),
            (Part::Picture(_), markers) => Some(
                markers
                    .filter(|_| !self.typed_placeholders)?
                    .placeholder_of(indices.next()?),
            ),
        };
        ordered
            .into_iter()
            .filter_map(line)
            .collect::<Vec<_>>()
            .join("\n")
    }
}

/// Where placeholders have numbers, they may name the pictures in any order.
fn in_order_of_placeholders(
    pictures: Vec<Attached>,
    text: &str,
    markers: Option<&Markers>,
) -> Result<Vec<Attached>, Error> {
    let Some(markers) = markers.filter(|markers| markers.numbered.is_some()) else {
        return Ok(pictures);
    };
    let indices: Vec<usize> = markers.split(text).1.into_iter().flatten().collect();
    if indices.len() == pictures.len() && (0..pictures.len()).all(|index| indices.contains(&index))
    {
        return Ok(indices
            .into_iter()
            .map(|index| pictures[index].clone())
            .collect());
    }
    Err(Error::Invalid(format!(
        "the placeholders must name each of the {} picture(s) once, from {} on",
        pictures.len(),
        markers.placeholder
    )))
}

pub fn render(spec: &ModelSpec, chat: &Chat) -> Result<Draft, Error> {
    let template = chat
        .template
        .as_deref()
        .or(spec.template.as_ref())
        .ok_or_else(|| {
            Error::Template(format!(
                "{} has no chat template; send a raw prompt, or give --chat-template",
                spec.checkpoint.name()
            ))
        })?;
    if chat
        .variables
        .get("documents")
        .is_some_and(|documents| *documents != json!([]))
        && !template.mentions("documents")
    {
        return Err(Error::Template(
            "the chat template leaves out `documents`; put them in a message".to_owned(),
        ));
    }
    let contents: Vec<Vec<Part>> = chat.messages.iter().map(parts).collect();
    let picture_count = contents.iter().flat_map(|parts| pictures(parts)).count();
    let all_texts = || chat.messages.iter().flat_map(Message::texts);

    let markers = spec.vision().map(|vision| vision.markers());
    let shields = Shields::new(spec, chat)?;

    let typed_placeholders = !template.forms("user").list
        && picture_count > 0
        && all_texts()
            .map(|text| markers.map_or(0, |markers| markers.split(text).1.len()))
            .sum::<usize>()
            == picture_count;
    let writer = Writer {
        template,
        shields: &shields,
        markers,
        chat,
        typed_placeholders,
    };

    let messages = writer.arrange()?;
    let mut contents: Vec<Vec<Part>> = messages.iter().map(parts).collect();
    if chat.continue_final_message {
        let last_text = contents
            .last_mut()
            .into_iter()
            .flatten()
            .rfind(|part| matches!(part, Part::Text(_)));
        let Some(Part::Text(text)) = last_text else {
            return Err(Error::Invalid(
                "continue_final_message is set, but the last message has no text".to_owned(),
            ));
        };
        *text += CONTINUE_MARK;
    }
    let pictures: Vec<Attached> = contents.iter().flat_map(|parts| pictures(parts)).collect();
    let mut text = writer.write(&messages, &contents)?;
    if chat.continue_final_message {
        let end = text
            .rfind(CONTINUE_MARK.trim_end())
            .ok_or_else(|| writer.refusal("it does not show the last one"))?;
        text.truncate(if text[end..].starts_with(CONTINUE_MARK) {
            end
        } else {
            text[..end].trim_end().len()
        });
    }
    Ok(Draft {
        pictures: in_order_of_placeholders(pictures, &text, markers)?,
        text,
        shield: Some(shields.general),
        add_special_tokens: chat.add_special_tokens || spec.vision().is_some(),
    })
}
