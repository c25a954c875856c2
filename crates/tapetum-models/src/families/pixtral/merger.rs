//! Mistral 3's connector, which normalises the patches and merges each square of them into one before the projector.

use anyhow::Result;
use tapetum_kernels::{Finish, Matrix, Norm, Tensor, Weights};

use crate::Features;
use crate::block::NormConfig;
use crate::checkpoint::Loader;
use crate::vision::{Connector, Projector, TileContext};

#[derive(Clone, Copy)]
pub struct MergerConfig {
    /// The number of patches along the side of a square.
    pub side: usize,
    pub norm_name: &'static str,
    pub norm: NormConfig,
    pub layer_name: &'static str,
}

pub struct Merger {
    side: usize,
    norm: Norm,
    layer: Weights,
    projector: Projector,
    gathered: Matrix,
    normed: Matrix,
    merged: Matrix,
}

/// The stored layer takes a square's values channel by channel. This returns one that takes them patch by patch.
fn with_inputs_by_patch(stored: &Tensor, patches: usize) -> Tensor {
    let mut values = Vec::with_capacity(stored.rows() * stored.width());
    for row in stored.to_f32().chunks_exact(stored.width()) {
        for patch in 0..patches {
            values.extend(row[patch..].iter().step_by(patches));
        }
    }
    Tensor::from_f32(stored.dtype(), &values, stored.width())
}

impl Merger {
    /// `width` is that of a patch, and also that of a merged square.
    pub fn load(
        loader: &Loader<'_>,
        config: MergerConfig,
        width: usize,
        max_tokens: usize,
        projector: Projector,
    ) -> Result<Self> {
        let patches = config.side.pow(2);
        let inputs = patches * width;
        let stored = loader
            .at(config.layer_name)
            .tensor("weight", &[width, inputs])?;
        let layer = loader.pack(&with_inputs_by_patch(&stored, patches), None)?;
        let origin = loader.origin(config.layer_name, width, inputs);
        Ok(Self {
            side: config.side,
            norm: config.norm.load(loader, config.norm_name, width)?,
            layer: loader.adaptable(layer, vec![origin.with_inputs_transposed(width)]),
            projector,
            gathered: loader.matrix(max_tokens * inputs)?,
            normed: loader.activations(max_tokens * inputs)?,
            merged: loader.activations(max_tokens * width)?,
        })
    }

    /// Lists a grid's patches square by square. Those at its edges that fill no square are left out.
    fn patches_by_square(&self, columns: usize, rows: usize) -> Vec<u32> {
        let side = self.side;
        let mut patches = Vec::new();
        for top in (0..rows / side).map(|square| square * side) {
            for left in (0..columns / side).map(|square| square * side) {
                for row in top..top + side {
                    let first = (row * columns + left) as u32;
                    patches.extend(first..first + side as u32);
                }
            }
        }
        patches
    }
}

impl Connector for Merger {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let patches = self.patches_by_square(tile.grid.columns, tile.grid.rows);
        backend.gather_rows(states, &patches, &mut self.gathered);
        backend.norm(&self.gathered, &self.norm, &mut self.normed);
        let square = self.side.pow(2);
        self.normed
            .reshape(patches.len() / square, square * states.width());
        backend.linear(&self.normed, &self.layer, Finish::Store, &mut self.merged);
        self.projector.connect(tile, &mut self.merged)
    }
}
