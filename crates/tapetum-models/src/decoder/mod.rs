//! The one decoder, which every family configures.
//!
//! Its tensors are `embed_tokens`, `layers`, `norm` and `lm_head`. A family maps its checkpoints' prefixes to those.

mod batch;
mod config;
mod cross;
mod forward;
mod head;
mod loading;
mod shard;
mod text_models;

pub use self::batch::{Batch, FeatureRows};
pub use self::config::{AttentionKind, CrossConfig, DecoderConfig};
pub use self::cross::CrossKeys;
pub use self::forward::Decoder;
