//! The `context` of `/api/generate`: a list of numbers that a client sends back so that a conversation goes on.
//!
//! Ollama's numbers are the tokens so far. Ours spell the turns, so that the next prompt goes through the chat template
//! like any other: each turn is its role's mark and then its text's code points. As in Ollama, pictures are not kept.

use crate::json::{FieldError, FieldResult};
use crate::service::{Role, Turn};

/// The marks are the numbers from here on, which are neither characters nor any model's tokens.
const FIRST_MARK: u32 = char::MAX as u32 + 1;
const ROLES: [Role; 4] = [Role::System, Role::User, Role::Assistant, Role::Tool];

fn role_of(mark: u32) -> Option<Role> {
    ROLES.get(mark.checked_sub(FIRST_MARK)? as usize).copied()
}

pub fn append(context: &mut Vec<u32>, role: Role, text: &str) {
    let index = ROLES.iter().position(|&marked| marked == role);
    context.push(FIRST_MARK + index.unwrap_or(0) as u32);
    context.extend(text.chars().map(u32::from));
}

pub fn read(context: &[u32]) -> FieldResult<Vec<Turn>> {
    let read_turn = |numbers: &[u32]| {
        let (&mark, code_points) = numbers.split_first()?;
        let characters = code_points.iter().copied().map(char::from_u32);
        let text: String = characters.collect::<Option<_>>()?;
        Some(Turn::text(role_of(mark)?, text))
    };
    let turns = context
        .chunk_by(|_, &next| next < FIRST_MARK)
        .map(read_turn);
    turns.collect::<Option<_>>().ok_or_else(|| {
        let problem = "is not one that this server has returned; leave it out to begin again";
        FieldError::new("context", problem)
    })
}
