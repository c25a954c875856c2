//! The one decoder, which every family configures.
//!
//! Its tensors are `embed_tokens`, `layers`, `norm` and `lm_head`. A family maps its checkpoints' prefixes to those.

mod batch;
mod caches;
mod config;
mod cross;
mod draft;
mod forward;
mod gemma4;
mod head;
mod indexers;
mod layer_inputs;
mod lfm2;
mod loading;
mod qwen4;
mod qwen_models;
mod shard;
mod text_models;

pub use self::batch::{Batch, FeatureRows, PoolKind};
pub use self::config::{
    AttentionKind, CrossConfig, DecoderConfig, DraftConfig, HeadKind, QueryScaling, TokenAliases,
};
pub use self::cross::CrossKeys;
pub use self::forward::Decoder;
