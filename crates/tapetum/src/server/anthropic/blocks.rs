//! The blocks of a message's content.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_untagged::UntaggedEnumVisitor;

use crate::fields::unsupported::{self, OtherFields};
use crate::json::{FieldError, FieldResult, Keyword, Within, convert_each, required};
use crate::service::{EarlierCall, Piece, Role, SentAs, Source, Turn};

/// No chat template has a field for a result that has failed, so its text says so.
const FAILURE_LABEL: &str = "Error: ";

#[derive(JsonSchema)]
#[schemars(untagged, rename = "AnthropicContent")]
pub enum Content {
    Text(String),
    Blocks(Vec<Block>),
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting(Self::ALLOWED)
            .string(|text| Ok(Self::Text(text.to_owned())))
            .seq(|blocks| blocks.deserialize().map(Self::Blocks))
            .deserialize(deserializer)
    }
}

impl Content {
    pub const ALLOWED: &str = "a string or a list of blocks";

    /// It may hold only texts and media.
    pub fn into_pieces(self) -> FieldResult<Vec<Piece>> {
        match self {
            Self::Text(text) => Ok(vec![Piece::Text(text)]),
            Self::Blocks(blocks) => {
                let groups = convert_each(blocks, Block::into_pieces)?;
                Ok(groups.into_iter().flatten().collect())
            }
        }
    }
}

/// A string is short for one block of text, so the two give the same prompt.
pub fn turn_of(role: Role, pieces: Vec<Piece>) -> Turn {
    Turn {
        is_plain_text: matches!(pieces[..], [] | [Piece::Text(_)]),
        ..Turn::parts(role, pieces)
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BlockType {
    Text,
    Image,
    Document,
    SearchResult,
    Thinking,
    RedactedThinking,
    ToolUse,
    ToolResult,
    ToolReference,
}

/// Its `type` tells which of the other fields are read.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicBlock")]
pub struct Block {
    #[serde(rename = "type")]
    #[schemars(required)]
    kind: Option<Keyword<BlockType>>,
    text: Option<String>,
    /// That of a picture or a document, or the address of a search result.
    source: Option<SourceField>,
    /// It stands before a document or a search result.
    title: Option<String>,
    /// It stands before a document.
    context: Option<String>,
    thinking: Option<String>,
    /// That of a call.
    id: Option<String>,
    /// The tool that is called.
    name: Option<String>,
    /// The arguments of a call.
    input: Option<Map<String, Value>>,
    /// The call that a result answers.
    tool_use_id: Option<String>,
    /// That of a tool's result or a search result.
    content: Option<Content>,
    is_error: Option<bool>,
    /// `failed` is the same as `is_error`.
    status: Option<Keyword<ResultStatus>>,
    /// The tool to which a `tool_reference` refers.
    tool_name: Option<String>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ResultStatus {
    Completed,
    Failed,
}

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
enum SourceField {
    Address(String),
    Object(Box<SourceFields>),
}

impl<'de> Deserialize<'de> for SourceField {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("an object")
            .string(|address| Ok(Self::Address(address.to_owned())))
            .map(|fields| fields.deserialize().map(Self::Object))
            .deserialize(deserializer)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum SourceType {
    Base64,
    Url,
    Text,
    Content,
    File,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicSource")]
struct SourceFields {
    /// `file` is refused, since the server stores no files.
    #[serde(rename = "type")]
    #[schemars(required)]
    kind: Option<Keyword<SourceType>>,
    /// Base64, or a document's text. A file's bytes tell its format, whatever `media_type` says.
    data: Option<String>,
    url: Option<String>,
    content: Option<Content>,
}

impl SourceFields {
    fn into_pieces(self, sent_as: SentAs) -> FieldResult<Vec<Piece>> {
        let Some(Keyword(kind)) = self.kind else {
            let allowed = Keyword::<SourceType>::allowed();
            return Err(FieldError::missing("type", allowed));
        };
        let url = match kind {
            SourceType::Base64 => required(self.data, "data", "a string")?,
            SourceType::Url => required(self.url, "url", "a string")?,
            SourceType::File => {
                let problem = "names an uploaded file, and this server stores none; send its content or its URL";
                return Err(FieldError::new("file_id", problem));
            }
            SourceType::Text | SourceType::Content if sent_as == SentAs::Picture => {
                let problem = "must be base64 or url for a picture";
                return Err(FieldError::new("type", problem));
            }
            SourceType::Text => {
                let text = required(self.data, "data", "a string")?;
                return Ok(vec![Piece::Text(text)]);
            }
            SourceType::Content => {
                let content = required(self.content, "content", Content::ALLOWED)?;
                return content.into_pieces().within("content");
            }
        };
        Ok(vec![Piece::medium(sent_as, Source::Url(url))])
    }
}

/// Most templates write a message's texts back to back, so each text of a document ends in a blank line.
fn as_paragraphs(headings: [Option<String>; 2], body: Vec<Piece>) -> Vec<Piece> {
    let headings = headings.into_iter().flatten().map(Piece::Text);
    let mut pieces = Vec::new();
    for piece in headings.chain(body) {
        match (pieces.last_mut(), piece) {
            (Some(Piece::Text(earlier)), Piece::Text(text)) => *earlier += &(text + "\n\n"),
            (_, Piece::Text(text)) => pieces.push(Piece::Text(text + "\n\n")),
            (_, medium) => pieces.push(medium),
        }
    }
    pieces
}

fn read_source(source: Option<SourceField>, sent_as: SentAs) -> FieldResult<Vec<Piece>> {
    match source {
        Some(SourceField::Object(fields)) => fields.into_pieces(sent_as).within("source"),
        Some(SourceField::Address(text)) => {
            Err(FieldError::wrong("source", &text.into(), "an object"))
        }
        None => Err(FieldError::missing("source", "an object")),
    }
}

impl Block {
    pub fn kind(&self) -> FieldResult<BlockType> {
        let missing = || FieldError::missing("type", Keyword::<BlockType>::allowed());
        self.kind.map(|Keyword(kind)| kind).ok_or_else(missing)
    }

    fn refuse_unimplemented(&self) -> FieldResult<()> {
        let setting = |key: &str, inner: &str| self.other.get(key)?.get(inner);
        if setting("citations", "enabled") == Some(&Value::Bool(true)) {
            return Err(FieldError::unimplemented("citations"));
        }
        if setting("transformations", "oversized_image").is_some_and(|action| action == "error") {
            return Err(FieldError::unimplemented("transformations"));
        }
        unsupported::check_media(&self.other, &["citations"])
    }

    /// For a block that is a text or a medium.
    pub fn into_pieces(self) -> FieldResult<Vec<Piece>> {
        self.refuse_unimplemented()?;
        match self.kind()? {
            BlockType::Text => Ok(vec![Piece::Text(required(self.text, "text", "a string")?)]),
            BlockType::Image => read_source(self.source, SentAs::Picture),
            BlockType::Document => {
                let body = read_source(self.source, SentAs::File)?;
                Ok(as_paragraphs([self.title, self.context], body))
            }
            BlockType::SearchResult => {
                let Some(SourceField::Address(address)) = self.source else {
                    return Err(FieldError::new("source", "must be a string"));
                };
                let content = required(self.content, "content", Content::ALLOWED)?;
                let body = content.into_pieces().within("content")?;
                Ok(as_paragraphs([self.title, Some(address)], body))
            }
            // The model has been shown every tool, so a name is enough.
            BlockType::ToolReference => {
                let name = required(self.tool_name, "tool_name", "a string")?;
                Ok(vec![Piece::Text(name + "\n")])
            }
            BlockType::Thinking | BlockType::RedactedThinking | BlockType::ToolUse => Err(
                FieldError::new("", "belongs in the `content` of an assistant's message"),
            ),
            BlockType::ToolResult => Err(FieldError::new(
                "",
                "belongs in the `content` of a user's message",
            )),
        }
    }

    pub fn into_thinking(self) -> FieldResult<String> {
        required(self.thinking, "thinking", "a string")
    }

    pub fn into_call(self) -> FieldResult<EarlierCall> {
        Ok(EarlierCall {
            id: self.id,
            name: required(self.name, "name", "a string")?,
            arguments: self.input.unwrap_or_default().into(),
        })
    }

    pub fn into_result(self) -> FieldResult<Turn> {
        self.refuse_unimplemented()?;
        let mut pieces = match self.content {
            Some(content) => content.into_pieces().within("content")?,
            None => Vec::new(),
        };
        if self.is_error == Some(true) || self.status == Some(Keyword(ResultStatus::Failed)) {
            match pieces.first_mut() {
                Some(Piece::Text(text)) => text.insert_str(0, FAILURE_LABEL),
                _ => pieces.insert(0, Piece::Text(FAILURE_LABEL.to_owned())),
            }
        }
        Ok(Turn {
            tool_call_id: Some(required(self.tool_use_id, "tool_use_id", "a string")?),
            ..turn_of(Role::Tool, pieces)
        })
    }
}
