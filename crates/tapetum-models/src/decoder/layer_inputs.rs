//! Gemma 4's per-layer embeddings: each layer gets an input of its own for each token.
//!
//! It is the sum of a row from a table and a normalised projection of the token's usual embedding, over the root of 2.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use tapetum_kernels::{Backend, Columns, Finish, Matrix, Norm, Weights};

use super::batch::Batch;
use super::config::DecoderConfig;
use crate::block::NormConfig;
use crate::checkpoint::Loader;

pub struct LayerInputs {
    /// The width of one layer's input.
    width: usize,
    table: Weights,
    projection: Weights,
    norm: Norm,
    /// Each row has the inputs of all the layers side by side.
    pub values: Matrix,
}

impl LayerInputs {
    pub fn load(loader: &Loader<'_>, config: &DecoderConfig, rows: usize) -> Result<Option<Self>> {
        let block = &config.block;
        let Some(width) = block.layer_input_width else {
            return Ok(None);
        };
        let all_widths = config.layers.len() * width;
        let mut norm_weights = loader.values("per_layer_projection_norm.weight", &[width])?;
        for weight in &mut norm_weights {
            *weight *= FRAC_1_SQRT_2;
        }
        // The reference divides the projection by the root of the decoder's width. Before a norm, that only changes
        // what its epsilon is worth.
        let norm = NormConfig::rms(block.norm.epsilon * block.width as f32);
        Ok(Some(Self {
            width,
            table: loader.linear(
                "embed_tokens_per_layer",
                config.vocabulary,
                all_widths,
                false,
            )?,
            projection: loader.linear(
                "per_layer_model_projection",
                all_widths,
                block.width,
                false,
            )?,
            norm: norm.with_weights(loader, &norm_weights)?,
            values: loader.matrix(rows * all_widths)?,
        }))
    }

    pub fn look_up(&mut self, backend: &dyn Backend, batch: &Batch<'_>) {
        let scale = (self.width as f32).sqrt() * FRAC_1_SQRT_2;
        batch.look_up(backend, &self.table, scale, &mut self.values);
    }

    /// `embeddings` has the pictures' features in their rows.
    pub fn add_projection(
        &mut self,
        backend: &dyn Backend,
        embeddings: &Matrix,
        spare: &mut Matrix,
    ) {
        backend.linear(embeddings, &self.projection, Finish::Store, spare);
        backend.norm_heads(spare, 0..self.values.width(), &self.norm);
        backend.add(spare, &mut self.values);
    }

    pub fn of_layer(&self, layer: usize) -> Columns<'_> {
        Columns {
            matrix: &self.values,
            first: layer * self.width,
        }
    }
}
