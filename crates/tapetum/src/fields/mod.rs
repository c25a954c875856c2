//! The fields of OpenAI's and vLLM's requests, as serde types that convert to the service's.
//!
//! They know nothing of HTTP. The routes share them with the Python package, whose messages and parameters have the
//! same names. The doc comment of a field is its description in the OpenAPI document.

mod attachments;
mod content;
mod conversation;
mod formats;
mod frames;
mod generation;
mod media_io;
mod messages;
mod parts;
mod pictures;
mod pooling;
mod prediction;
mod sampling;
mod stopping;
mod tools;
pub mod unsupported;

pub use self::attachments::file_url_of;
pub use self::content::{Content, TextRule};
pub use self::conversation::{ConversationFields, TemplateFields};
pub use self::formats::TgiGrammar;
pub use self::frames::read_clip_metadata;
pub use self::generation::GenerationFields;
pub use self::media_io::MediaIoKwargs;
pub use self::messages::{FunctionCall, Message, ToolCall, check_markdown_pictures};
pub use self::pictures::PictureFields;
pub use self::pooling::{PoolingContent, PoolingFields, read_content, read_contents, take_items};
pub use self::stopping::{AnswerLength, check_stop_texts};
pub use self::tools::ToolFields;
