//! The matrices that a stack of blocks works in.

use anyhow::Result;
use tapetum_kernels::Matrix;

use super::config::BlockConfig;
use crate::checkpoint::Loader;

pub struct Workspace {
    /// The residual stream, which is always in f32.
    pub hidden: Matrix,
    /// A norm's or an attention's output.
    pub narrow: Matrix,
    /// Queries, keys and values, or the hidden layer of an MLP.
    pub wide: Matrix,
    pub lora: LoraSpace,
}

/// Room for the LoRA of picture rows. Its matrices are empty in a model that has none.
pub struct LoraSpace {
    /// For each row, its own index if it is a picture's and `ZERO_ROW` if not. It is empty if no row is a picture's.
    pub picture_rows: Vec<u32>,
    /// The product with the LoRA's A matrix.
    pub(super) reduced: Matrix,
    /// That product, with zeros in the rows of text.
    pub(super) masked: Matrix,
    /// An MLP's gate and up projections, before the activation.
    pub(super) gate_and_up: Matrix,
}

impl Workspace {
    /// `widest` is the most columns that the caller itself puts in `wide`.
    pub fn reserve(
        loader: &Loader<'_>,
        config: &BlockConfig,
        rows: usize,
        widest: usize,
    ) -> Result<Self> {
        let narrow_width = config.width.max(config.heads.query_width());
        let wide_width = widest
            .max(config.width)
            .max(config.mlp.width)
            .max(config.heads.fused_width());
        Ok(Self {
            hidden: loader.matrix(rows * config.width)?,
            narrow: loader.activations(rows * narrow_width)?,
            wide: loader.activations(rows * wide_width)?,
            lora: LoraSpace::reserve(loader, config, rows)?,
        })
    }
}

impl LoraSpace {
    fn reserve(loader: &Loader<'_>, config: &BlockConfig, rows: usize) -> Result<Self> {
        // A gated layer stacks two stored layers.
        let (reduced_width, gate_and_up_width) = match config.picture_lora_rank {
            Some(rank) => (2 * rank, 2 * config.mlp.width),
            None => (0, 0),
        };
        Ok(Self {
            picture_rows: Vec::new(),
            reduced: loader.matrix(rows * reduced_width)?,
            masked: loader.matrix(rows * reduced_width)?,
            gate_and_up: loader.matrix(rows * gate_and_up_width)?,
        })
    }
}
