//! OpenAI's `prediction`: text that the answer is expected to repeat in part.

use schemars::JsonSchema;
use serde::Deserialize;

use super::content::{Content, TextRule};
use super::unsupported::OtherFields;
use crate::json::{FieldError, FieldResult, Keyword, Within, required};
use crate::service::Role;

#[derive(Deserialize, JsonSchema)]
pub struct Prediction {
    #[serde(rename = "type")]
    _kind: Option<Keyword<PredictionType>>,
    /// A string, or a list of text parts.
    #[schemars(required)]
    content: Option<Content>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum PredictionType {
    Content,
}

impl Prediction {
    pub fn into_text(self) -> FieldResult<String> {
        let content = required(self.content, "content", Content::ALLOWED)?;
        let turn = content.into_turn(Role::Assistant, TextRule::Verbatim);
        let turn = turn.within("content")?;
        if turn.pieces.iter().any(|piece| piece.text().is_none()) {
            return Err(FieldError::new("content", "may hold only text"));
        }
        Ok(turn.joined_text())
    }
}
