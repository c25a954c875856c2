//! Checkpoints, tokenizers, chat templates, and the model families built on one decoder and one vision transformer.
//!
//! Internal to tapetum: nothing here is a stable API.

mod adapter;
mod block;
pub mod chat;
pub mod checkpoint;
mod decoder;
mod end_tokens;
mod families;
mod features;
mod footprint;
mod generation_defaults;
mod hidden_tokens;
mod layout;
mod model;
mod options;
pub mod pooling;
mod processor_kwargs;
mod rope;
mod spec;
mod summary;
pub mod template;
pub mod tokenizer;
mod video;
mod vision;

pub use adapter::{AdaptableLayers, Adapter, AdapterFiles, AdapterNeeds};
pub use decoder::{Batch, Decoder, DecoderConfig, FeatureRows, PoolKind};
pub use families::{Attachment, Markers, Vision, processor_options};
pub use features::{FeatureMatrix, FeatureStore, Features};
pub use footprint::{CacheSize, Capacity, Footprint, Needs};
pub use generation_defaults::GenerationDefaults;
pub use layout::{GridPositions, Layout, Piece, Tile, View};
pub use model::{Model, Weights, load_adapter};
pub use options::{LayoutOptions, OptionKind, OptionValue, ProcessorOption, VideoOptions};
pub use processor_kwargs::OptionError;
pub use spec::{ModelSpec, SpecOverrides};
pub use summary::{ModelSummary, Readiness};
pub use video::{SampledClip, Video};
pub use vision::Encoder;
