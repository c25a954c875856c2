//! Runs vision-language models: pictures and text in, text out.
//!
//! ```no_run
//! use tapetum::{Message, Model, Options};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let model = Model::load("HuggingFaceTB/SmolVLM-256M-Instruct")?;
//! let question = Message::user("What is in the picture?").picture(std::fs::read("cat.jpg")?);
//! let answer = model.chat(&[question], &Options::default().max_tokens(100))?;
//! println!("{}", answer.text);
//! # Ok(())
//! # }
//! ```
//!
//! Calls block. A [`Model`] may be shared among threads, whose requests then run in one batch.

mod api;
mod cli;
mod config;
mod fields;
mod json;
mod server;
mod service;

pub use api::{Answer, Error, Message, Model, Options, PoolingOptions, Stream};

/// What the command and the Python package are built on. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::cli::{embed, fetch, reserve_closed_streams, run_command, start_service};
    pub use crate::fields::unsupported::check_unread_input;
    pub use crate::fields::{
        AnswerLength, ConversationFields, GenerationFields, PictureFields, PoolingFields, TextRule,
        read_clip_metadata, read_content,
    };
    pub use crate::json::{Count, Within, read as read_fields};
    pub use crate::server::{Embedded, Part, Reply};
    pub use crate::service::{
        AdapterRequest, Admission, Conversation, Delta, Error, Formatting, Generation,
        GenerationOptions, Input, Item, Kind, Limits, LocalService, Output, Pairs, Piece, Pooled,
        Pooling, RankedToken, RawPrompt, Request, Result, Served, Service, Source, prepare_on,
        ranked_tokens,
    };
}
