//! Prompts, scheduling, caches, sampling and stop rules. Knows no model family and no HTTP.
//!
//! Internal to tapetum: nothing here is a stable API.

mod beams;
mod engine;
mod events;
mod grammar;
mod key;
mod memory;
mod outputs;
mod pictures;
mod prompt;
mod request;
mod sampling;
mod scheduler;
mod sequence;
mod speculation;
mod text;
mod worker;

pub use engine::{Engine, EngineOptions, Load};
pub use events::{Choice, Event, Finish, Generation, Start, Token};
pub use grammar::{Constraint, Grammar, GrammarCompiler};
pub use memory::{MemoryShort, available_bytes};
pub use prompt::{End, PictureCost, PictureOptions, Prompt, PromptBuilder, PromptLimits};
pub use request::{
    Attached, Beams, Chat, Content, Input, Message, OwnSize, Part, Request, Sampling, Scoring, Stopping,
};
pub use tapetum_kernels::Score;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The sender's fault. The message says what was wrong and what to do.
    #[error("{0}")]
    Invalid(String),
    /// The prompt does not fit the context.
    #[error("{0}")]
    TooLong(String),
    /// The model's chat template refused the messages.
    #[error("{0}")]
    Template(String),
    #[error("{0}")]
    Internal(String),
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    /// `index` counts from 0, and the message from 1.
    pub fn picture(index: usize, problem: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("picture {} {problem}", index + 1))
    }
}
