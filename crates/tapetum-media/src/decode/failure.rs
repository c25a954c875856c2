//! Builds the errors of decoding, which tell a damaged file from one of a kind that is not read.

use crate::error::Error;

const MAX_MESSAGE_CHARACTERS: usize = 200;

/// Puts a library's message on one line, and bounds its length.
fn brief(message: impl ToString) -> String {
    let message = message.to_string();
    let words: Vec<&str> = message.split_whitespace().collect();
    words
        .join(" ")
        .chars()
        .take(MAX_MESSAGE_CHARACTERS)
        .collect()
}

pub fn damaged(error: impl ToString) -> Error {
    Error::Damaged(brief(error))
}

/// Refuses a sound file of a kind that is not read. In the message, `name` follows the word "is".
pub fn unsupported(name: impl ToString) -> Error {
    Error::Unsupported(brief(name))
}

pub fn decoder_failed() -> Error {
    damaged("its decoder failed")
}
