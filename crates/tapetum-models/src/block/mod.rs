//! The transformer block that the decoder and the vision tower share.

mod config;
mod linear;
mod mlp;
mod norm;
mod qkv;
mod share;
mod transformer;
mod workspace;

pub use self::config::{
    BlockConfig, BlockNames, HeadNormKind, HeadNorms, MlpConfig, MlpNames, QkvNames,
};
pub use self::mlp::{Mlp, MlpOptions};
pub use self::norm::NormConfig;
pub use self::share::Rank;
pub use self::transformer::{Block, Branch};
pub use self::workspace::Workspace;
