//! From messages or raw text to tokens, with one layout a picture. No pixel is decoded here.

mod builder;
mod chat;
mod fitting;
mod repair;
mod shields;
mod tokenized;
mod too_long;

pub use self::builder::{PictureOptions, PromptBuilder, PromptLimits};
pub use self::tokenized::{End, PictureCost, Prompt};
