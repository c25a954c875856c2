//! What the engine sees of a vision encoder.

use tapetum_kernels::Backend;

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
