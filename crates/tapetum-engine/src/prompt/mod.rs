//! Turns messages or raw text into tokens, with one layout a picture. No pixel is decoded here.

mod builder;
mod chat;
mod fitting;
mod layouts;
mod limits;
mod repair;
mod shields;
mod slots;
mod text;
mod tokenized;
mod too_long;
mod writer;

pub use self::builder::PromptBuilder;
pub use self::limits::{PictureOptions, PromptLimits};
pub use self::tokenized::{End, PictureCost, Prompt};
