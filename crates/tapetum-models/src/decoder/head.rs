//! Computes logits from the final states, on the first rank.

use anyhow::Result;
use tapetum_kernels::{Finish, Matrix, Norm, Pointwise, Weights};

use super::config::DecoderConfig;
use super::loading::load_table;
use super::shard::Shard;
use crate::block::Workspace;
use crate::checkpoint::Loader;

/// What has left the final states in the residual stream.
#[derive(Clone, Copy)]
pub enum StateSource {
    Decoder,
    DraftLayer,
}

pub struct Head {
    /// It is `None` in a model with several residual streams, whose mixing normalises them.
    norm: Option<Norm>,
    /// It is `None` if the head is the embedding table.
    weights: Option<Weights>,
    cap: Option<f32>,
    /// The rows of the final states whose logits are wanted.
    chosen: Matrix,
    pub logits: Matrix,
    /// One row of the logits, on its way to the host.
    pub outgoing: Matrix,
}

impl Head {
    /// Reserves room for the logits of `rows` rows.
    pub fn load(loader: &Loader<'_>, config: &DecoderConfig, rows: usize) -> Result<Self> {
        let width = config.block.width;
        let norm = match config.block.streams {
            None => Some(config.block.norm.load(loader, "norm", width)?),
            Some(_) => None,
        };
        let weights = if config.is_tied(loader) {
            None
        } else {
            let quantizing = loader.quantizing(loader.quantization().head);
            Some(load_table(&quantizing, config, "lm_head", "additional_fc")?)
        };
        Ok(Self {
            norm,
            weights,
            cap: config.logit_cap,
            chosen: loader.matrix(rows * width)?,
            logits: loader.matrix(rows * config.vocabulary)?,
            outgoing: loader.matrix(config.vocabulary)?,
        })
    }

    /// Computes the logits of the given rows of the final states, or of all of them.
    pub fn project(&mut self, shard: &mut Shard, source: StateSource, rows: Option<&[u32]>) {
        let backend = &*shard.backend;
        let norm = match source {
            StateSource::Decoder => self.norm.as_ref(),
            StateSource::DraftLayer => shard.draft.as_ref().map(|draft| &draft.output_norm),
        };
        let Workspace { hidden, narrow, .. } = &mut shard.space;
        let mut states = &*hidden;
        if let Some(rows) = rows {
            backend.gather_rows(hidden, rows, &mut self.chosen);
            states = &self.chosen;
        }
        if let Some(norm) = norm {
            backend.norm(states, norm, narrow);
            states = narrow;
        }
        let weights = self.weights.as_ref().unwrap_or(&shard.embedding);
        backend.linear(states, weights, Finish::Store, &mut self.logits);
        if let Some(cap) = self.cap {
            backend.map(Pointwise::SoftCap(cap), &mut self.logits);
        }
    }
}
