//! A request's `system` and `messages`, as turns.

use schemars::JsonSchema;
use serde::Deserialize;

use super::blocks::{Block, BlockType, Content, turn_of};
use crate::fields::unsupported::{self, OtherFields};
use crate::json::{FieldError, FieldResult, Keyword, Within, convert_each, required};
use crate::service::{Piece, Role, Turn};

/// Claude Code begins its system prompt with a line for Anthropic's accounts. It differs in each request, so no prefix
/// would ever be found in the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, JsonSchema)]
pub struct MessageList {
    system: Option<Content>,
    /// A last message of the assistant's is continued.
    #[schemars(required, length(min = 1))]
    messages: Option<Vec<Message>>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicInputMessage")]
struct Message {
    #[schemars(required)]
    role: Option<Keyword<MessageRole>>,
    #[schemars(required)]
    content: Option<Content>,
    /// With `next_user_message`, a system message is left out once a user's message follows it.
    clear_at: Option<Keyword<ClearAt>>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MessageRole {
    User,
    Assistant,
    System,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ClearAt {
    NextUserMessage,
    Never,
}

/// Its blocks become paragraphs. It is `None` if it says nothing.
fn system_turn(content: Content) -> FieldResult<Option<Turn>> {
    let mut pieces = Vec::new();
    for piece in content.into_pieces()? {
        let Some(mut text) = piece.text() else {
            pieces.push(piece);
            continue;
        };
        if text.starts_with(BILLING_LINE) {
            text = text.split_once('\n').unwrap_or_default().1;
        }
        match pieces.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Text(earlier)) => earlier.extend(["\n\n", text]),
            _ => pieces.push(Piece::Text(text.to_owned())),
        }
    }
    Ok((!pieces.is_empty()).then(|| turn_of(Role::System, pieces)))
}

/// Each result of a tool is a turn of its own, and they come before the user's words.
fn user_turns(blocks: Vec<Block>) -> FieldResult<Vec<Turn>> {
    let mut turns = Vec::new();
    let mut pieces = Vec::new();
    convert_each(blocks, |block| {
        match block.kind()? {
            BlockType::ToolResult => turns.push(block.into_result()?),
            _ => pieces.extend(block.into_pieces()?),
        }
        Ok(())
    })?;
    if turns.is_empty() || !pieces.is_empty() {
        turns.push(turn_of(Role::User, pieces));
    }
    Ok(turns)
}

fn assistant_turn(blocks: Vec<Block>) -> FieldResult<Turn> {
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    let mut pieces = Vec::new();
    convert_each(blocks, |block| {
        match block.kind()? {
            BlockType::Thinking => reasoning += &block.into_thinking()?,
            // Only Anthropic has the key to it.
            BlockType::RedactedThinking => {}
            BlockType::ToolUse => calls.push(block.into_call()?),
            _ => pieces.extend(block.into_pieces()?),
        }
        Ok(())
    })?;
    Ok(Turn {
        reasoning: (!reasoning.is_empty()).then_some(reasoning),
        calls,
        ..turn_of(Role::Assistant, pieces)
    })
}

impl Message {
    fn into_turns(self, precedes_user: bool) -> FieldResult<Vec<Turn>> {
        let Some(Keyword(role)) = self.role else {
            let allowed = Keyword::<MessageRole>::allowed();
            return Err(FieldError::missing("role", allowed));
        };
        unsupported::refuse(&self.other, &["output_config", "tool_calls"])?;
        unsupported::check_media(&self.other, &[])?;
        let is_cleared = precedes_user && self.clear_at == Some(Keyword(ClearAt::NextUserMessage));
        let turns = match (role, required(self.content, "content", Content::ALLOWED)?) {
            (MessageRole::System, _) if is_cleared => Ok(Vec::new()),
            (MessageRole::System, content) => system_turn(content).map(Vec::from_iter),
            (MessageRole::User, Content::Text(text)) => Ok(vec![Turn::text(Role::User, text)]),
            (MessageRole::User, Content::Blocks(blocks)) => user_turns(blocks),
            (MessageRole::Assistant, Content::Text(text)) => {
                Ok(vec![Turn::text(Role::Assistant, text)])
            }
            (MessageRole::Assistant, Content::Blocks(blocks)) => {
                assistant_turn(blocks).map(|turn| vec![turn])
            }
        };
        turns.within("content")
    }
}

impl MessageList {
    pub fn into_turns(self) -> FieldResult<Vec<Turn>> {
        let allowed = "a list of at least one message";
        let messages = required(self.messages, "messages", allowed)?;
        if messages.is_empty() {
            return Err(FieldError::wrong_length("messages", 0, allowed));
        }
        let mut turns = Vec::new();
        if let Some(content) = self.system {
            turns.extend(system_turn(content).within("system")?);
        }
        let is_users = |message: &Message| message.role == Some(Keyword(MessageRole::User));
        let last_of_user = messages.iter().rposition(is_users).unwrap_or(0);
        let numbered = messages.into_iter().enumerate().collect();
        let groups = convert_each(numbered, |(index, message): (usize, Message)| {
            message.into_turns(index < last_of_user)
        });
        turns.extend(groups.within("messages")?.into_iter().flatten());
        Ok(turns)
    }
}
