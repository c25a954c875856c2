//! Checkpoints, tokenizers, chat templates, and the model families built on one decoder and one vision transformer.
//!
//! Internal to tapetum: nothing here is a stable API.

mod block;
pub mod checkpoint;
mod decoder;
mod end_tokens;
mod families;
mod features;
mod hidden_tokens;
mod layout;
mod model;
mod spec;
pub mod template;
pub mod tokenizer;
mod vision;

pub use decoder::{Batch, Decoder, DecoderConfig, FeatureRows};
pub use families::{Attachment, Markers, Vision};
pub use features::{FeatureMatrix, FeatureStore, Features};
pub use layout::{Layout, LayoutOptions, Piece, Tile, View};
pub use model::{Capacity, Footprint, Model, Needs, Weights};
pub use spec::{GenerationDefaults, ModelSpec, SpecOverrides};
pub use vision::Encoder;
