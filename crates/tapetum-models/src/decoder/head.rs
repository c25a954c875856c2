//! From final states to logits, on the first rank.

use anyhow::Result;
use tapetum_kernels::{Finish, Matrix, Norm, Weights};

use super::DecoderConfig;
use super::shard::{Shard, load_table};
use crate::block::Workspace;
use crate::checkpoint::Loader;

pub struct Head {
    norm: Norm,
    /// `None` if it is the embedding table.
    weights: Option<Weights>,
    /// Some rows of the final states.
    chosen: Matrix,
    pub logits: Matrix,
    /// One row of the logits, on its way to the host.
    pub outgoing: Matrix,
}

impl Head {
    /// With room for the logits of `rows` rows.
    pub fn load(loader: &Loader<'_>, config: &DecoderConfig, rows: usize) -> Result<Self> {
        let table = || {
            load_table(
                &loader.quantizing(loader.options().head),
                config,
                ["lm_head", "additional_fc"],
            )
        };
        Ok(Self {
            norm: loader.norm("norm", &[config.block.width], config.block.norm)?,
            weights: (!config.is_tied(loader)).then(table).transpose()?,
            chosen: loader.matrix(rows * config.block.width)?,
            logits: loader.matrix(rows * config.vocabulary)?,
            outgoing: loader.matrix(config.vocabulary)?,
        })
    }

    /// For the given rows of the final states, or for all of them.
    pub fn project(&mut self, shard: &mut Shard, rows: Option<&[u32]>) {
        let backend = &*shard.backend;
        let Workspace { hidden, narrow, .. } = &mut shard.space;
        let mut states = &*hidden;
        if let Some(rows) = rows {
            backend.gather_rows(hidden, rows, &mut self.chosen);
            states = &self.chosen;
        }
        backend.norm(states, &self.norm, narrow);
        backend.linear(
            narrow,
            self.weights.as_ref().unwrap_or(&shard.embedding),
            Finish::Store,
            &mut self.logits,
        );
    }
}
