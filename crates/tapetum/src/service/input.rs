//! What a request's prompt is made from. Its media are not loaded yet.

use serde_json::{Map, Value};
use tapetum_engine::OwnSize;
use tapetum_media::{ClipMetadata, Medium, Rgb};
use tapetum_models::VideoOptions;

use super::tools::Tools;

pub enum Input {
    Chat(Conversation),
    Raw(RawPrompt),
    Tokens(Vec<u32>),
}

/// Where a picture, a document or a clip comes from. Only its bytes tell which of them it is.
#[derive(Clone)]
pub enum Source {
    /// A URL of any kind, or bare base64.
    Url(String),
    /// A file's content.
    Bytes(Vec<u8>),
    /// A picture that the caller has decoded.
    Pixels(Rgb),
    /// The caller has opened it already, within the model's limit on pixels.
    Opened(Medium),
    /// A clip whose frames are pictures.
    Frames {
        frames: Vec<Source>,
        metadata: ClipMetadata,
    },
}

impl Source {
    /// The frames of a list, or else the source itself.
    pub fn files_mut(&mut self) -> &mut [Source] {
        match self {
            Self::Frames { frames, .. } => frames,
            single => std::slice::from_mut(single),
        }
    }
}

/// The kind of part that has brought a medium. It names the medium in errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SentAs {
    Picture,
    File,
    Video,
}

impl SentAs {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Picture => "picture",
            Self::File => "file",
            Self::Video => "video",
        }
    }
}

#[derive(Clone)]
pub struct Attachment {
    pub source: Source,
    pub sent_as: SentAs,
    /// It applies to each page of a document, and to each frame of a clip.
    pub size: OwnSize,
    /// These come before the request's own.
    pub video: VideoOptions,
}

#[derive(Clone)]
pub enum Piece {
    Text(String),
    Medium(Attachment),
}

impl Piece {
    pub fn medium(sent_as: SentAs, source: Source) -> Self {
        Self::Medium(Attachment {
            source,
            sent_as,
            size: OwnSize::default(),
            video: VideoOptions::default(),
        })
    }

    pub fn picture(source: Source) -> Self {
        Self::medium(SentAs::Picture, source)
    }

    pub fn file(source: Source) -> Self {
        Self::medium(SentAs::File, source)
    }

    /// `None` for a medium.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Medium(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    /// As chat templates spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// A call of a tool in an earlier answer.
#[derive(Clone)]
pub struct EarlierCall {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Value,
}

/// One message of a conversation.
#[derive(Clone)]
pub struct Turn {
    pub role: Role,
    pub pieces: Vec<Piece>,
    /// Whether the template is given a string instead of a list of parts. Some treat the two differently.
    pub is_plain_text: bool,
    /// The speaker's name.
    pub name: Option<String>,
    /// The call that a tool's turn answers.
    pub tool_call_id: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<EarlierCall>,
}

impl Turn {
    pub fn empty(role: Role) -> Self {
        Self {
            role,
            pieces: Vec::new(),
            is_plain_text: true,
            name: None,
            tool_call_id: None,
            reasoning: None,
            calls: Vec::new(),
        }
    }

    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self {
            pieces: vec![Piece::Text(text.into())],
            ..Self::empty(role)
        }
    }

    pub fn parts(role: Role, pieces: Vec<Piece>) -> Self {
        Self {
            pieces,
            is_plain_text: false,
            ..Self::empty(role)
        }
    }

    /// All its text, without the media.
    pub fn joined_text(&self) -> String {
        self.pieces.iter().filter_map(Piece::text).collect()
    }
}

/// What a request asks of a model's reasoning. It has no effect on a model that does not reason.
#[derive(Clone, Debug, Default)]
pub struct Thinking {
    pub enabled: Option<bool>,
    /// `none` turns reasoning off and any other turns it on, unless `enabled` says otherwise.
    pub effort: Option<String>,
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    pub tools: Tools,
    pub thinking: Thinking,
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    /// Whether a last turn of the assistant's is continued where neither of those two says.
    pub continues_assistant: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
    /// The source of a template, in place of the model's.
    pub template: Option<String>,
    pub add_special_tokens: bool,
}

impl Conversation {
    pub fn new(turns: Vec<Turn>) -> Self {
        Self {
            turns,
            ..Self::default()
        }
    }

    /// Whether the answer goes on with the last turn's text.
    pub(super) fn continues_last_turn(&self) -> bool {
        if let Some(continues) = self.continue_final_message {
            return continues;
        }
        let last_role = self.turns.last().map(|turn| turn.role);
        self.continues_assistant
            && last_role == Some(Role::Assistant)
            && self.add_generation_prompt != Some(true)
    }
}

/// Text to which no chat template applies. `![](source)` in it is a picture.
pub struct RawPrompt {
    pub text: String,
    /// Each needs a placeholder in the text. That of a document stands for all its pages.
    pub pictures: Vec<Source>,
    /// Each needs a placeholder for a clip.
    pub videos: Vec<Source>,
    pub add_special_tokens: bool,
    pub formatting: Formatting,
}

/// What may be written around a raw prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Formatting {
    /// Nothing.
    AsWritten,
    /// The completion template of the model's LocalAI file, if it has one.
    CompletionTemplate,
    /// A user's turn, if the prompt has a picture and none of the model's turn markers.
    TurnIfUnmarked,
}
