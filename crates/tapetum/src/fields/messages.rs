//! One message of a conversation.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::content::{Content, MediaList, TextRule};
use super::unsupported::{self, OtherFields};
use crate::json::{FieldError, FieldResult, Keyword, Within, convert_each, required};
use crate::service::{EarlierCall, MAX_SPLITS, Piece, Role, SentAs, Turn};

#[derive(Deserialize, JsonSchema)]
pub struct Message {
    #[schemars(required)]
    role: Option<Keyword<MessageRole>>,
    content: Option<Content>,
    /// Pictures that go before the content.
    images: Option<MediaList>,
    /// LocalAI's name for `images`.
    string_images: Option<MediaList>,
    /// Clips that go before the content.
    videos: Option<MediaList>,
    /// LocalAI's name for `videos`.
    string_videos: Option<MediaList>,
    /// It stands for the content if that is empty.
    refusal: Option<String>,
    name: Option<String>,
    /// The call that a tool's message answers.
    tool_call_id: Option<String>,
    reasoning_content: Option<String>,
    /// Another name for `reasoning_content`.
    reasoning: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MessageRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl From<MessageRole> for Role {
    fn from(role: MessageRole) -> Self {
        match role {
            MessageRole::System | MessageRole::Developer => Self::System,
            MessageRole::User => Self::User,
            MessageRole::Assistant => Self::Assistant,
            MessageRole::Tool => Self::Tool,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "EarlierToolCall")]
pub struct ToolCall {
    id: Option<String>,
    #[schemars(required)]
    function: Option<FunctionCall>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "EarlierFunctionCall")]
pub struct FunctionCall {
    #[schemars(required)]
    name: Option<String>,
    /// An object, or a string that holds one.
    #[serde(default)]
    arguments: Value,
    #[serde(flatten)]
    _other: OtherFields,
}

impl FunctionCall {
    /// Templates expect the arguments as an object, and clients send them as a string of JSON.
    pub fn into_call(self, id: Option<String>) -> FieldResult<EarlierCall> {
        let arguments = match self.arguments {
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
            other => other,
        };
        Ok(EarlierCall {
            id,
            name: required(self.name, "name", "a string")?,
            arguments,
        })
    }
}

impl ToolCall {
    /// Clients in Go send an empty id where they have none.
    pub fn into_call(self) -> FieldResult<EarlierCall> {
        let id = self.id.filter(|id| !id.is_empty());
        let function = self.function.unwrap_or_default();
        function.into_call(id).within("function")
    }
}

impl Message {
    pub fn texts(&self) -> Vec<&str> {
        self.content.as_ref().map_or(Vec::new(), Content::texts)
    }

    pub fn into_turn(self, rule: TextRule) -> FieldResult<Turn> {
        let Some(Keyword(role)) = self.role else {
            return Err(FieldError::missing(
                "role",
                Keyword::<MessageRole>::allowed(),
            ));
        };
        let role = Role::from(role);
        unsupported::refuse(&self.other, &["audio", "function_call", "tools"])?;
        unsupported::check_media(&self.other, &[])?;

        let mut media = Vec::new();
        for (path, sent_as, list) in [
            ("images", SentAs::Picture, self.images),
            ("string_images", SentAs::Picture, self.string_images),
            ("videos", SentAs::Video, self.videos),
            ("string_videos", SentAs::Video, self.string_videos),
        ] {
            if let Some(list) = list {
                media.extend(list.into_pieces(sent_as).within(path)?);
            }
        }
        let calls = self.tool_calls.unwrap_or_default();
        let calls = convert_each(calls, ToolCall::into_call).within("tool_calls")?;

        let has_content = self
            .content
            .as_ref()
            .is_some_and(|content| !content.is_empty());
        let may_lack_content = role == Role::Assistant || !calls.is_empty() || !media.is_empty();
        let mut turn = match self.content {
            Some(content) => content.into_turn(role, rule).within("content")?,
            None if may_lack_content => Turn::empty(role),
            None => return Err(FieldError::missing("content", Content::ALLOWED)),
        };
        if !media.is_empty() {
            turn.is_plain_text = false;
            turn.pieces.splice(..0, media);
        }
        if let Some(refusal) = self.refusal
            && !has_content
        {
            turn.pieces.push(Piece::Text(refusal));
        }
        Ok(Turn {
            name: self.name,
            tool_call_id: self.tool_call_id,
            reasoning: self.reasoning_content.or(self.reasoning),
            calls,
            ..turn
        })
    }
}

/// Where every text of a conversation is split at its pictures, they are limited together before that is done.
pub fn check_markdown_pictures<'a>(
    texts: impl Iterator<Item = &'a str>,
    rule: TextRule,
) -> FieldResult<()> {
    if rule == TextRule::Verbatim {
        return Ok(());
    }
    let count: usize = texts.map(|text| text.matches("![](").count()).sum();
    if count > MAX_SPLITS {
        let problem = format!("has more than {MAX_SPLITS} pictures; send fewer");
        return Err(FieldError::new("", problem));
    }
    Ok(())
}
