//! The HTTP server. Each dialect only translates to and from the service's types.

mod access;
mod anthropic;
mod app;
mod arguments;
mod body;
mod call;
mod embedded;
mod error;
mod events;
mod guards;
mod listen;
mod lobby;
mod metrics;
mod ollama;
mod openai;
mod openapi;
mod playground;
mod prefill;
mod route;
mod routes;
mod settings;
mod shrinking;
mod stall;
mod tgi;
mod tls;
mod whole;

pub use self::access::Access;
pub use self::embedded::{Embedded, Part, Reply};
pub use self::error::OpenAiError;
pub use self::listen::serve;
pub use self::openai::chat::ChatWriter;
pub use self::openai::pooling::{EmbeddingList, Encoding, ScoreList};
pub use self::settings::{Dialect, Limits, Settings};
pub use self::tls::Tls;
