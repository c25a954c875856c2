//! The engine builds prompts, schedules and caches their work, samples, and applies stop rules. It
//! knows no model family and no HTTP.
//!
//! Internal to tapetum: nothing here is a stable API.

mod adapters;
mod banned;
mod cache;
mod engine;
mod error;
mod events;
mod grammar;
mod host_limits;
mod input;
mod medium;
mod memory;
mod options;
mod output;
mod owner;
mod pictures;
mod prompt;
mod reply_memory;
mod request;
mod runner;
mod scheduler;
mod speculation;
mod startup;
mod step;
mod tasks;

pub use adapters::{AdapterOptions, Adapters};
pub use banned::BannedSequences;
pub use engine::{Engine, Load};
pub use error::Error;
pub use events::{Choice, Event, Finish, Generation, PredictionCounts, Start, Token};
pub use grammar::{Callable, Calls, Constraint, Grammar, GrammarCompiler, Guidance};
pub use host_limits::{addresses_for_stacks, available_bytes};
pub use input::{Attached, AttachedClip, Chat, Content, Frame, Input, Message, OwnSize, Part};
pub use medium::MediumName;
pub use memory::MemoryShort;
pub use options::EngineOptions;
pub use owner::Owner;
pub use prompt::{
    End, MediumView, PictureCost, PictureOptions, Prompt, PromptBuilder, PromptLimits,
};
pub use reply_memory::ReplyMemory;
pub use request::{Beams, RepetitionDetection, Request, Sampling, Scoring, Stopping};
pub use speculation::{MAX_PREDICTION_BYTES, PredictedText};
pub use tapetum_kernels::Score;
