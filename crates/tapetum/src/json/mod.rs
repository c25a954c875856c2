//! Reads a request's JSON into serde types. Every error names the field, its value and what is allowed.
//!
//! Each field of such a type is an `Option` or has a default, since clients send null for "not set". A field that must
//! be there is checked with [`required`], and marked `#[schemars(required)]`.

mod deferred;
mod error;
mod keyword;
mod numbers;
mod read;

pub use self::deferred::{Count, Texts};
pub use self::error::{FieldError, FieldResult, Within, convert_each, required};
pub use self::keyword::Keyword;
pub use self::numbers::{Number, Positive, Seed, TokenId, Whole, token_ids, whole_number};
pub use self::read::{depth, expected, is_off, object, read};
