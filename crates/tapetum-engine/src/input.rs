//! What a prompt is built from: messages, raw text or tokens, with their pictures and clips.

use std::sync::Arc;

use serde_json::{Map, Value};
use tapetum_media::{Clip, Picture};
use tapetum_models::VideoOptions;
use tapetum_models::template::ChatTemplate;

use crate::pictures::FrameGroup;

/// A picture in a prompt, with what the request says about its size.
#[derive(Clone, Debug)]
pub struct Attached {
    pub picture: Picture,
    pub size: OwnSize,
    /// For a page, this is its document's place among those of the prompt, from 0.
    pub document: usize,
}

impl From<Picture> for Attached {
    fn from(picture: Picture) -> Self {
        Self {
            picture,
            size: OwnSize::default(),
            document: 0,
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

/// A clip in a prompt, with what the request says about this one alone.
#[derive(Clone, Debug)]
pub struct AttachedClip {
    pub clip: Clip,
    /// This applies to each frame.
    pub size: OwnSize,
    pub video: VideoOptions,
}

impl From<Clip> for AttachedClip {
    fn from(clip: Clip) -> Self {
        Self {
            clip,
            size: OwnSize::default(),
            video: VideoOptions::default(),
        }
    }
}

/// One frame of a clip, which is shown to the model as a picture.
#[derive(Clone, Debug)]
pub struct Frame {
    /// Its clip's place among those of the prompt.
    pub(crate) clip_index: usize,
    pub(crate) size: OwnSize,
    pub(crate) group: FrameGroup,
}

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    /// A picture, or a page of a document.
    Picture(Attached),
    Clip(AttachedClip),
    /// The prompt builder puts these in place of a clip, for a family with no form for video.
    Frame(Frame),
}

impl Part {
    fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn as_clip(&self) -> Option<&AttachedClip> {
        match self {
            Self::Clip(clip) => Some(clip),
            _ => None,
        }
    }

    pub(crate) fn is_text(&self) -> bool {
        matches!(self, Self::Text(_))
    }

    /// Whether a picture's placeholder stands for it.
    pub(crate) fn is_picture(&self) -> bool {
        matches!(self, Self::Picture(_) | Self::Frame(_))
    }

    pub(crate) fn is_page(&self) -> bool {
        matches!(self, Self::Picture(attached) if attached.picture.page_number().is_some())
    }
}

#[derive(Clone, Debug)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

impl Content {
    pub fn into_parts(self) -> Vec<Part> {
        match self {
            Self::Text(text) => vec![Part::Text(text)],
            Self::Parts(parts) => parts,
        }
    }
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

    /// Content that is one text has none.
    pub(crate) fn parts(&self) -> &[Part] {
        match &self.content {
            Content::Text(_) => &[],
            Content::Parts(parts) => parts,
        }
    }

    pub(crate) fn pictures(&self) -> impl Iterator<Item = &Part> {
        self.parts().iter().filter(|part| part.is_picture())
    }

    pub(crate) fn clips(&self) -> impl Iterator<Item = &Part> {
        self.parts().iter().filter(|part| part.as_clip().is_some())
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

impl Input {
    pub(crate) fn parts(&self) -> impl Iterator<Item = &Part> {
        let lists: Vec<&[Part]> = match self {
            Self::Chat(chat) => chat.messages.iter().map(Message::parts).collect(),
            Self::Raw { parts, .. } => vec![parts],
            Self::Tokens(_) => Vec::new(),
        };
        lists.into_iter().flatten()
    }

    /// Puts any number of parts in the place of each, in order.
    pub(crate) fn replace_parts(mut self, mut replace: impl FnMut(Part) -> Vec<Part>) -> Self {
        let mut replace_all = |parts: &mut Vec<Part>| {
            *parts = parts.drain(..).flat_map(&mut replace).collect();
        };
        match &mut self {
            Self::Chat(chat) => {
                for message in &mut chat.messages {
                    if let Content::Parts(parts) = &mut message.content {
                        replace_all(parts);
                    }
                }
            }
            Self::Raw { parts, .. } => replace_all(parts),
            Self::Tokens(_) => {}
        }
        self
    }
}
