//! Tokenizers, from `tokenizer.json`, SentencePiece, tiktoken and tekken files.

mod files;
mod json;
mod merge;
mod ranked;
mod sentencepiece;
mod shield;
mod tekken;
mod vocabulary;
mod whole;

pub(crate) use self::files::{check_added_tokens, read, read_tekken};
pub use self::shield::Shield;
pub(crate) use self::vocabulary::TekkenVersion;
pub use self::vocabulary::{BOUNDARY, Tokenizer};
