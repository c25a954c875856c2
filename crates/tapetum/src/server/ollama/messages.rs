//! The messages of a chat.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::fields::ToolCall;
use crate::fields::unsupported::{self, OtherFields};
use crate::json::{FieldError, FieldResult, Within, convert_each};
use crate::service::{Piece, Role, Source, Turn};

/// In a message's text, each of these is the place of the next picture.
const PICTURE_MARK: &str = "[img]";

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "OllamaInputMessage")]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    #[schemars(required)]
    role: Option<String>,
    content: Option<String>,
    /// Base64 or URLs. They go before the content, unless it has `[img]` for them.
    images: Option<Vec<String>>,
    thinking: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    /// The tool whose result this is.
    tool_name: Option<String>,
    /// Without it, results answer the calls in their order.
    tool_call_id: Option<String>,
    #[serde(flatten)]
    other: OtherFields,
}

/// Clients in Go send an empty string for what is not set.
pub fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

pub fn turn_with_pictures(role: Role, text: String, images: Vec<String>) -> Turn {
    if images.is_empty() {
        return Turn::text(role, text);
    }
    let mut texts = text.splitn(images.len() + 1, PICTURE_MARK);
    let first = texts.next().unwrap_or_default();
    let after_marks: Vec<&str> = texts.collect();

    // The first pictures go to the marks, and any others before the text.
    let pictures = images.into_iter().map(Source::Url).map(Piece::picture);
    let mut marked: Vec<Piece> = pictures.collect();
    let mut pieces = marked.split_off(after_marks.len());
    pieces.push(Piece::Text(first.to_owned()));
    for (picture, text) in marked.into_iter().zip(after_marks) {
        pieces.extend([picture, Piece::Text(text.to_owned())]);
    }
    pieces.retain(|piece| piece.text() != Some(""));
    Turn::parts(role, pieces)
}

fn read_role(sent: Option<String>) -> FieldResult<Role> {
    let name = sent.as_deref().unwrap_or_default();
    let mut roles = [Role::System, Role::User, Role::Assistant, Role::Tool].into_iter();
    match roles.find(|role| role.name().eq_ignore_ascii_case(name)) {
        Some(role) => Ok(role),
        None => {
            let allowed = "one of: system, user, assistant, tool";
            Err(FieldError::wrong("role", &Value::from(sent), allowed))
        }
    }
}

impl Message {
    pub fn into_turn(self) -> FieldResult<Turn> {
        unsupported::check_media(&self.other, &[])?;
        let role = read_role(self.role)?;
        let calls = self.tool_calls.unwrap_or_default();
        let text = self.content.unwrap_or_default();
        Ok(Turn {
            name: non_empty(self.tool_name),
            tool_call_id: non_empty(self.tool_call_id),
            reasoning: non_empty(self.thinking),
            calls: convert_each(calls, ToolCall::into_call).within("tool_calls")?,
            ..turn_with_pictures(role, text, self.images.unwrap_or_default())
        })
    }
}
