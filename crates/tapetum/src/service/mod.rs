//! The core that every way in calls: typed requests go in, and tokens and errors come out. It knows nothing of HTTP.
//!
//! A caller asks the [`Service`] for an [`Admission`] and a model. With both it builds a prompt, makes a [`Plan`] from its
//! [`GenerationOptions`], and submits the two to get a [`Generation`].

mod admission;
mod backlog;
mod error;
mod generation;
mod go_templates;
mod instance;
mod lease;
mod metrics;
mod models;
mod pictures;
mod plan;
mod prompts;
mod settings;
mod sprig;
mod tools;
mod turn_format;

pub use self::admission::{Admission, Attachments, KeyNumber};
pub use self::error::{Error, Kind, Result};
pub use self::generation::Generation;
pub use self::go_templates::{GoTemplate, Templates};
pub use self::instance::Service;
pub use self::metrics::{labels, record_refusal};
pub use self::models::{ModelConfig, Models, Served};
pub use self::pictures::{MAX_SPLITS, Piece, Source, split_markdown, split_raw};
pub use self::plan::{Format, GenerationOptions, Plan, SamplingOptions, Truncation};
pub use self::prompts::{Conversation, Turn};
pub use self::settings::Settings;
pub use self::tools::{CallReader, Said, ToolCall, ToolChoice, ToolFormat, Tools};

/// Schemas and templates are compiled by recursion, so a thread that prepares requests needs this much. A stack takes
/// memory only as far as it is used.
pub const STACK_BYTES: usize = 64 << 20;
