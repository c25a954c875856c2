//! The encoders and connectors that turn a tile's pixels into the features that the decoder reads.

mod channels;
mod connector;
mod convolution;
mod encoder;
mod framing;
mod patches;
mod pixels;
mod pooling;
mod positions;
mod projector;
mod quantizer;
mod resampler;
mod smart_resize;
mod tower;
mod tower_config;
mod window_merger;

pub use self::channels::to_channels_last;
pub use self::connector::{Connector, TileContext, append_rows};
pub use self::encoder::Encoder;
pub use self::framing::Framing;
pub use self::patches::PatchOrder;
pub use self::pixels::PixelSettings;
pub use self::pooling::{Pooling, PoolingConfig};
pub use self::positions::{PositionConfig, PositionKind};
pub use self::projector::{
    Projection, Projector, ProjectorConfig, ProjectorLayers, ProjectorNorm, ProjectorSpace,
};
pub use self::quantizer::{Quantizer, QuantizerConfig};
pub use self::resampler::{Resampler, ResamplerConfig, ResamplerNames};
pub use self::smart_resize::{ShortSide, SmartResize};
pub use self::tower::Tower;
pub use self::tower_config::{TowerConfig, TowerNames};
pub use self::window_merger::WindowMergerConfig;
