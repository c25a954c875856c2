//! The transformer block that the decoder and the vision tower share.

mod attention;
mod clipped;
mod config;
mod convolution;
mod delta_net;
mod experts;
mod layer_input;
mod linear;
mod mlp;
mod norm;
mod paired_experts;
mod qkv;
mod share;
mod streams;
mod transformer;
mod workspace;

pub use self::config::{
    BlockConfig, BlockNames, DeltaNetConfig, ExpertNames, ExpertsConfig, FeedForwardSpec,
    HeadNormKind, HeadNorms, KeySource, LayerSpec, MixerSpec, MlpConfig, MlpNames, QkvNames,
    StreamsConfig,
};
pub use self::mlp::{Mlp, MlpOptions};
pub use self::norm::NormConfig;
pub use self::qkv::rotary_order;
pub use self::share::Rank;
pub use self::streams::StreamReader;
pub use self::transformer::{Block, Branch};
pub use self::workspace::Workspace;
