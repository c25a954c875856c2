//! Computes logits from the final states, on the first rank.

use anyhow::Result;
use tapetum_kernels::{Finish, Matrix, Norm, Pointwise, Weights};

use super::config::{DecoderConfig, HeadKind};
use super::loading::{adaptable_head, load_table};
use super::shard::Shard;
use crate::block::Workspace;
use crate::checkpoint::Loader;

/// What has left the final states in the residual stream.
#[derive(Clone, Copy)]
pub enum StateSource {
    Decoder,
    DraftLayer,
}

/// What the normalised states are multiplied by.
enum Projection {
    Own(Weights),
    EmbeddingTable,
    Nothing,
}

impl Projection {
    /// Also returns the number of outputs.
    fn load(loader: &Loader<'_>, config: &DecoderConfig) -> Result<(Self, usize)> {
        let width = config.block.width;
        let is_tied = config.is_tied(loader);
        Ok(match &config.head {
            HeadKind::Vocabulary if is_tied => (Self::EmbeddingTable, config.vocabulary),
            HeadKind::Vocabulary => {
                let quantizing = loader.quantizing(loader.quantization().head);
                let table = load_table(&quantizing, config, "lm_head", "additional_fc")?;
                let table = adaptable_head(loader, config, table);
                (Self::Own(table), config.vocabulary)
            }
            HeadKind::Tokens(tokens) => {
                let scope = loader.at(if is_tied { "embed_tokens" } else { "lm_head" });
                let shape = [config.vocabulary - config.added_vocabulary, width];
                let rows = tokens.iter().map(|&token| token as usize);
                let chosen = scope.tensor("weight", &shape)?.select_rows(rows.clone());
                let origin = loader.origin("lm_head", shape[0], width).with_rows(rows);
                let weights = loader.adaptable(loader.pack(&chosen, None)?, vec![origin]);
                (Self::Own(weights), tokens.len())
            }
            HeadKind::Score => (Self::Own(loader.linear("score", 1, width, false)?), 1),
            HeadKind::States => (Self::Nothing, width),
        })
    }
}

pub struct Head {
    /// It is `None` in a model with several residual streams, whose mixing normalises them.
    norm: Option<Norm>,
    projection: Projection,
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
        let (projection, outputs) = Projection::load(loader, config)?;
        Ok(Self {
            norm,
            projection,
            cap: match config.head {
                HeadKind::Vocabulary | HeadKind::Tokens(_) => config.logit_cap,
                HeadKind::Score | HeadKind::States => None,
            },
            chosen: loader.matrix(rows * width)?,
            logits: loader.matrix(rows * outputs)?,
            outgoing: loader.matrix(outputs)?,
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
        let weights = match (&self.projection, norm) {
            (Projection::Own(weights), _) => weights,
            (Projection::EmbeddingTable, _) => &shard.embedding,
            (Projection::Nothing, Some(norm)) => {
                return backend.norm(states, norm, &mut self.logits);
            }
            (Projection::Nothing, None) => {
                let all: Vec<u32> = (0..states.rows() as u32).collect();
                return backend.gather_rows(states, &all, &mut self.logits);
            }
        };
        if let Some(norm) = norm {
            backend.norm(states, norm, narrow);
            states = narrow;
        }
        backend.linear(states, weights, Finish::Store, &mut self.logits);
        if let Some(cap) = self.cap {
            backend.map(Pointwise::SoftCap(cap), &mut self.logits);
        }
    }
}
