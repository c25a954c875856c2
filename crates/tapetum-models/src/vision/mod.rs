//! From a tile's pixels to the features that the decoder reads.

mod connectors;
mod framing;
mod patches;
mod pixels;
mod pooling;
mod positions;
mod quantizer;
mod resampler;
mod tower;
mod tower_config;

use tapetum_kernels::Backend;

pub use self::connectors::{
    Connector, Projection, Projector, ProjectorConfig, ProjectorLayers, ProjectorSpace,
    TileContext, join_rows,
};
pub use self::framing::Framing;
pub use self::patches::{PatchGrid, PatchOrder};
pub use self::pixels::PixelSettings;
pub use self::pooling::{Pooling, PoolingConfig};
pub use self::positions::PositionKind;
pub use self::quantizer::{Quantizer, QuantizerConfig};
pub use self::resampler::{Resampler, ResamplerConfig};
pub use self::tower::Tower;
pub use self::tower_config::TowerConfig;
use crate::{FeatureStore, Features, Tile};

/// Encodes some tiles in one pass, in slices, so that other requests' tokens can be computed in between.
pub trait Encoder: Send {
    /// Starts a pass over as many of the tiles, from the first on, as can share one. Returns their number, which is at
    /// least 1. It abandons any pass in progress.
    fn start(&mut self, backend: &dyn Backend, tiles: &[&Tile]) -> usize;

    /// Does the next slice. Returns its cost in multiply-adds and, after the last one, each tile's features.
    fn advance(
        &mut self,
        backend: &dyn Backend,
        store: &FeatureStore,
    ) -> (usize, Option<Vec<Features>>);
}
