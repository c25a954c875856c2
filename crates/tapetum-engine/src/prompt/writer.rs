//! Gives messages to a chat template, each in the form that the template takes for its role.

use serde_json::{Map, Value, json};
use tapetum_models::Markers;
use tapetum_models::template::ChatTemplate;
use tapetum_models::tokenizer::Shield;

use super::shields::{Shields, cover_entries};
use crate::error::Error;
use crate::input::{Chat, Content, Message, Part};

/// A message with its content as a list of parts, which the caller may change before it is written.
pub struct Turn<'a> {
    pub message: &'a Message,
    pub parts: Vec<Part>,
}

impl<'a> Turn<'a> {
    /// Empty content becomes one empty text, since templates index the first part.
    pub fn new(message: &'a Message) -> Self {
        let parts = match &message.content {
            Content::Text(text) => vec![Part::Text(text.clone())],
            Content::Parts(parts) if parts.is_empty() => vec![Part::Text(String::new())],
            Content::Parts(parts) => parts.clone(),
        };
        Self { message, parts }
    }
}

#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub template: &'a ChatTemplate,
    pub shields: &'a Shields,
    /// A model that reads only text has no markers.
    pub markers: Option<&'a Markers>,
    /// A family with no form of its own for video has an empty one, and gets frames in place of clips.
    pub clip_placeholder: &'a str,
    pub chat: &'a Chat,
    /// Whether the user has typed the placeholder once for each picture.
    pub typed_placeholders: bool,
}

impl Writer<'_> {
    pub fn write(&self, turns: &[Turn<'_>]) -> Result<String, Error> {
        let mut messages = Vec::new();
        let mut first_picture = 0;
        for turn in turns {
            messages.push(self.message(turn, first_picture));
            first_picture += turn.message.pictures().count();
        }
        let mut variables = cover_entries(&self.shields.general, &self.chat.variables);
        variables.insert("messages".into(), messages.into());
        variables.insert(
            "add_generation_prompt".into(),
            self.chat.add_generation_prompt.into(),
        );
        self.template
            .render(variables)
            .map_err(|reason| self.refusal(&reason))
    }

    pub fn refusal(&self, reason: &str) -> Error {
        Error::Template(format!(
            "the chat template refused these messages: {}",
            self.shields.general.uncover(reason)
        ))
    }

    /// `first_picture` is the number of pictures in the turns before this one.
    fn message(&self, turn: &Turn<'_>, first_picture: usize) -> Value {
        let message = turn.message;
        let shield = self.shields.for_role(&message.role);
        let content = if self.takes_string(message) {
            self.content_string(shield, &turn.parts, first_picture)
                .into()
        } else {
            self.content_list(shield, &turn.parts)
        };
        let mut entries = Map::new();
        entries.insert("role".into(), shield.cover(&message.role).into());
        entries.insert("content".into(), content);
        entries.extend(cover_entries(shield, &message.fields));
        entries.into()
    }

    /// Content keeps the form in which it was sent, unless the template takes only the other one.
    fn takes_string(&self, message: &Message) -> bool {
        let forms = self.template.forms(&message.role);
        if forms.string != forms.list {
            return forms.string;
        }
        let is_text_from_tool = message.role == "tool" && message.parts().iter().all(Part::is_text);
        is_text_from_tool || matches!(message.content, Content::Text(_))
    }

    /// As in vLLM, each part takes a line, and the placeholders go first unless they were typed.
    fn content_string(&self, shield: &Shield, parts: &[Part], first_picture: usize) -> String {
        let mut ordered: Vec<&Part> = parts.iter().collect();
        let keeps_order = self.markers.is_some_and(|markers| markers.keeps_order);
        if !keeps_order {
            ordered.sort_by_key(|part| matches!(part, Part::Text(_)));
        }
        let mut lines = Vec::new();
        let mut next_picture = first_picture;
        for part in ordered {
            match (part, self.markers) {
                (Part::Text(text), Some(markers)) if self.typed_placeholders => {
                    lines.push(cover_around_placeholders(shield, markers, text));
                }
                (Part::Text(text), _) => lines.push(shield.cover(text)),
                (Part::Clip(_), _) => lines.push(self.clip_placeholder.to_owned()),
                (Part::Picture(_) | Part::Frame(_), Some(markers)) if !self.typed_placeholders => {
                    lines.push(markers.placeholder_of(next_picture));
                    next_picture += 1;
                }
                (Part::Picture(_) | Part::Frame(_), _) => {}
            }
        }
        lines.join("\n")
    }

    /// A template that knows no video, such as SmolVLM2's published one, gets a clip's placeholder as text.
    fn content_list(&self, shield: &Shield, parts: &[Part]) -> Value {
        let to_json = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": shield.cover(text)}),
            Part::Picture(_) | Part::Frame(_) => json!({"type": "image"}),
            Part::Clip(_) if self.template.mentions(self.clip_placeholder) => {
                json!({"type": "video"})
            }
            Part::Clip(_) => json!({"type": "text", "text": self.clip_placeholder}),
        };
        parts.iter().map(to_json).collect()
    }
}

/// Shields a text, except for the picture placeholders that are typed in it.
fn cover_around_placeholders(shield: &Shield, markers: &Markers, text: &str) -> String {
    let (texts, indices) = markers.split(text);
    let mut covered = shield.cover(texts[0]);
    for (index, following) in indices.into_iter().zip(&texts[1..]) {
        // A placeholder with the number 0 has the index `usize::MAX`, to which 1 cannot be added.
        // It names no picture, and is refused once the whole text is written.
        let index = index.unwrap_or(0).min(usize::MAX - 1);
        covered += &markers.placeholder_of(index);
        covered += &shield.cover(following);
    }
    covered
}
