//! The interface of a connector, which turns a vision tower's states into the decoder's features.

use tapetum_kernels::{Backend, Matrix, Placement};

use super::patches::PatchGrid;
use crate::{FeatureStore, Features};

/// The tile whose states a connector is given, and where its features go.
pub struct TileContext<'a> {
    pub backend: &'a dyn Backend,
    pub grid: &'a PatchGrid,
    pub store: &'a FeatureStore,
}

impl TileContext<'_> {
    /// Stores a matrix as features that have one depth.
    pub fn keep(&self, rows: &Matrix) -> Features {
        Features {
            depths: vec![self.store.keep(self.backend, rows)],
        }
    }
}

/// A connector sees one tile at a time, with one row of states for each patch.
pub trait Connector: Send {
    /// Makes the features from the tower's final states.
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features;

    /// Whether [`Connector::connect_layer`] gives anything for this layer.
    fn reads_layer(&self, _layer: usize) -> bool {
        false
    }

    /// Makes further depths of features from the states after a layer, which it leaves as they are.
    fn connect_layer(
        &mut self,
        _tile: &TileContext<'_>,
        _layer: usize,
        _states: &mut Matrix,
    ) -> Features {
        Features::default()
    }
}

/// Puts `rows` after the first `kept` rows of `out`, such as a separator after a tile's features.
pub fn append_rows(backend: &dyn Backend, kept: usize, rows: &Matrix, out: &mut Matrix) {
    out.reshape(kept + rows.rows(), rows.width());
    let targets: Vec<u32> = (kept as u32..out.rows() as u32).collect();
    backend.scatter_rows(rows, &targets, Placement::Replace, out);
}
