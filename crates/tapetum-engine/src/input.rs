//! What a prompt is built from: messages, raw text or tokens, with their pictures.

use std::sync::Arc;

use serde_json::{Map, Value};
use tapetum_media::Picture;
use tapetum_models::template::ChatTemplate;

/// A picture in a prompt, with what the request says about its size.
#[derive(Clone, Debug)]
pub struct Attached {
    pub picture: Picture,
    pub size: OwnSize,
}

impl From<Picture> for Attached {
    fn from(picture: Picture) -> Self {
        Self {
            picture,
            size: OwnSize::default(),
        }
    }
}

/// What a request says about the size of one picture.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnSize {
    pub low_detail: bool,
    pub min_pixels: Option<usize>,
    pub max_pixels: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    Picture(Attached),
}

impl Part {
    fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Picture(_) => None,
        }
    }

    fn as_picture(&self) -> Option<&Attached> {
        match self {
            Self::Text(_) => None,
            Self::Picture(picture) => Some(picture),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: String,
    pub content: Content,
    /// Further fields, such as `tool_calls`, are passed to the template as they are.
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: Content) -> Self {
        Self {
            role: role.to_owned(),
            content,
            fields: Map::new(),
        }
    }

    pub(crate) fn texts(&self) -> Vec<&str> {
        match &self.content {
            Content::Text(text) => vec![text],
            Content::Parts(parts) => parts.iter().filter_map(Part::as_text).collect(),
        }
    }

    pub(crate) fn pictures(&self) -> impl Iterator<Item = &Attached> {
        let parts = match &self.content {
            Content::Text(_) => &[],
            Content::Parts(parts) => parts.as_slice(),
        };
        parts.iter().filter_map(Part::as_picture)
    }
}

#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub add_generation_prompt: bool,
    /// Whether the answer goes on from the last message's text.
    pub continue_final_message: bool,
    /// More variables for the template, such as `tools`.
    pub variables: Map<String, Value>,
    /// This template is used in place of the model's.
    pub template: Option<Arc<ChatTemplate>>,
    /// Whether the tokenizer may add a BOS token that the template left out. A vision model's
    /// processor always does.
    pub add_special_tokens: bool,
}

impl Chat {
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            add_generation_prompt: true,
            continue_final_message: false,
            variables: Map::new(),
            template: None,
            add_special_tokens: false,
        }
    }
}

#[derive(Clone)]
pub enum Input {
    /// Special tokens typed in a message stay text.
    Chat(Chat),
    /// The author has written the model's turn format, so special tokens count.
    Raw {
        parts: Vec<Part>,
        add_special_tokens: bool,
    },
    Tokens(Vec<u32>),
}
