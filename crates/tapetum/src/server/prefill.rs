//! Anthropic and Ollama take a last message of the assistant's for the start of the answer.

use crate::service::{Conversation, Role, Turn};

/// Apps add a blank message for the answer that is to come, so that is left out. One with calls is complete.
pub fn with_prefill(mut turns: Vec<Turn>) -> Conversation {
    let is_open = |turn: &Turn| turn.role == Role::Assistant && turn.calls.is_empty();
    let is_blank = |turn: &Turn| turn.pieces.iter().all(|piece| piece.text() == Some(""));
    if turns.len() > 1 {
        turns.pop_if(|turn| is_open(turn) && is_blank(turn) && turn.reasoning.is_none());
    }
    let is_begun = |turn: &Turn| is_open(turn) && !turn.joined_text().is_empty();
    Conversation {
        continues_assistant: turns.last().is_some_and(is_begun),
        ..Conversation::new(turns)
    }
}
