//! The content of a message: a text or a list of parts, and the media that are listed beside it.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_untagged::UntaggedEnumVisitor;

use super::parts::Part;
use crate::json::{self, FieldResult, convert_each};
use crate::service::{Piece, Role, SentAs, Turn, split_markdown};

/// What `![](URL)` in a message's text means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TextRule {
    /// It stays text.
    Verbatim,
    /// It is a picture, as in TGI.
    MarkdownPictures,
}

impl TextRule {
    fn split(self, text: String) -> Vec<Piece> {
        match self {
            Self::Verbatim => vec![Piece::Text(text)],
            Self::MarkdownPictures => split_markdown(&text),
        }
    }
}

#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting(Self::ALLOWED)
            .string(|text| Ok(Self::Text(text.to_owned())))
            .seq(|parts| parts.deserialize().map(Self::Parts))
            .deserialize(deserializer)
    }
}

impl Content {
    pub const ALLOWED: &str = "a string or a list of parts";

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.is_empty(),
        }
    }

    /// Its texts, before they are checked.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Parts(parts) => parts.iter().flat_map(Part::texts).collect(),
        }
    }

    pub fn into_turn(self, role: Role, rule: TextRule) -> FieldResult<Turn> {
        match self {
            Self::Text(text) => {
                let pieces = rule.split(text);
                let is_plain_text = matches!(pieces[..], [] | [Piece::Text(_)]);
                Ok(Turn {
                    is_plain_text,
                    ..Turn::parts(role, pieces)
                })
            }
            Self::Parts(parts) => {
                let mut pieces = Vec::new();
                for piece in convert_each(parts, Part::into_piece)? {
                    match piece {
                        Piece::Text(text) => pieces.extend(rule.split(text)),
                        medium => pieces.push(medium),
                    }
                }
                Ok(Turn::parts(role, pieces))
            }
        }
    }
}

/// Where Ollama's and LocalAI's clients list a message's media: one source, or several.
#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum MediaList {
    One(Part),
    Many(Vec<Part>),
}

impl<'de> Deserialize<'de> for MediaList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a string")
            .string(|url| match url {
                "" => Ok(Self::Many(Vec::new())),
                url => Ok(Self::One(Part::Text(url.to_owned()))),
            })
            .bool(|is_set| match is_set {
                false => Ok(Self::Many(Vec::new())),
                true => Err(json::expected("a string")),
            })
            .map(|fields| fields.deserialize().map(Self::One))
            .seq(|items| items.deserialize().map(Self::Many))
            .deserialize(deserializer)
    }
}

impl MediaList {
    pub fn into_pieces(self, sent_as: SentAs) -> FieldResult<Vec<Piece>> {
        match self {
            Self::One(item) => Ok(vec![item.into_listed(sent_as)?]),
            Self::Many(items) => convert_each(items, |item| item.into_listed(sent_as)),
        }
    }
}
