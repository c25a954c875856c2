//! Turns messages or raw text into tokens, with a layout for each picture, page or group of
//! frames. No pixel is decoded here, except for a preview.

mod builder;
mod chat;
mod clips;
mod fitting;
mod layouts;
mod limits;
mod media;
mod repair;
mod shields;
mod shrinking;
mod slots;
mod text;
mod tokenized;
mod tokenizing;
mod too_long;
mod views;
mod writer;

pub use self::builder::PromptBuilder;
pub use self::limits::{PictureOptions, PromptLimits};
pub use self::tokenized::{End, PictureCost, Prompt};
pub use self::views::MediumView;
