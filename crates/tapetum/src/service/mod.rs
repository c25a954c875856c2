//! The core that every way in calls: typed requests go in, and tokens and errors come out. It knows nothing of HTTP.
//!
//! A [`Request`] is an [`Input`] with [`GenerationOptions`], and its answers arrive through a [`Generation`]. Callers
//! in this process hand it to a [`LocalService`]. The server takes an [`Admission`] for each request
//! before it parses the body.

mod admission;
mod backlog;
mod downloads;
mod error;
mod fewest_tokens;
mod generation;
mod go_templates;
mod input;
mod instance;
mod lease;
mod local;
mod media;
mod metrics;
mod models;
mod options;
mod placeholders;
mod plan;
mod pooling;
mod predictions;
mod prompts;
mod request;
mod runtime;
mod scores;
mod settings;
mod sprig;
mod steering;
mod thinking;
mod tools;
mod turn_format;

pub use tapetum_models::chat::{Delta, Output, ToolCall};

pub use self::admission::{Admission, KeyNumber};
pub use self::error::{Error, Kind, Result};
pub use self::generation::{Generation, PromptProgress};
pub use self::go_templates::{GoTemplate, Templates};
pub use self::input::{
    Attachment, Conversation, EarlierCall, Formatting, Input, Piece, RawPrompt, Role, SentAs,
    Source, Thinking, Turn,
};
pub use self::instance::Service;
pub use self::local::{LocalService, block_on};
pub use self::metrics::{labels, record_arrival, record_refusal, register_metrics};
pub use self::models::{
    AdapterConfig, AdapterRequest, ModelConfig, Models, Profile, Refusals, Served,
};
pub use self::options::{Format, GenerationOptions, MediaOptions, SamplingOptions, Truncation};
pub use self::placeholders::{MAX_SPLITS, split_markdown};
pub use self::pooling::{
    Instruction, Item, Pairs, Pooled, Pooling, PoolingOptions, check_shared_bytes,
};
pub use self::request::Request;
pub use self::runtime::{OwnRuntime, new_runtime, prepare_on};
pub use self::scores::{RankedToken, finite_logprob, ranked_tokens};
pub use self::settings::{Limits, Settings};
pub use self::tools::{Function, ToolChoice, Tools};
