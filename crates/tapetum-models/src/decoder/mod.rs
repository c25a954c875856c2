//! The one decoder. It runs a flat batch of tokens from any number of sequences over the paged cache.
//!
//! Its tensors are `embed_tokens`, `layers`, `norm` and `lm_head`; a family maps its checkpoints' prefixes to those.

mod config;
mod cross;
mod rope;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{Backend, Finish, KvCache, Matrix, Norm, PagedBatch, PagedRun, Placement, Weights};

pub use self::config::{DecoderConfig, Sight};
use self::cross::CrossLayers;
pub use self::cross::{CrossConfig, CrossKeys};
pub use self::rope::{Rope, geometric};
use crate::Features;
use crate::block::{Block, Workspace};
use crate::checkpoint::Loader;

/// Rows of logits that are computed at once. It bounds the workspace when a whole prompt is scored.
pub const MAX_LOGIT_ROWS: usize = 48;

/// Rows of a batch that stand for a tile's features from its row `first` on or, with cross-attention, attend to them.
pub struct FeatureRows<'a> {
    pub rows: Range<usize>,
    pub features: &'a Features,
    pub first: usize,
}

/// `tokens`, `positions` and `visible` have one entry a row.
#[derive(Default)]
pub struct Batch<'a> {
    pub tokens: Vec<u32>,
    /// Time, height and width. Text has the same value on all three.
    pub positions: Vec<[u32; 3]>,
    /// The row's own index in its sequence, up to the end of what it may see: the next index, or a picture's end.
    pub visible: Vec<Range<usize>>,
    pub runs: Vec<PagedRun<'a>>,
    pub features: Vec<FeatureRows<'a>>,
}

pub struct Decoder {
    backend: Arc<dyn Backend>,
    config: DecoderConfig,
    embedding: Weights,
    blocks: Vec<Block>,
    cross: Option<CrossLayers>,
    norm: Norm,
    head: Option<Weights>,
    space: Workspace,
    /// One for each of the configuration's sights.
    angles: Vec<Matrix>,
    logits: Matrix,
    /// On its way to or from the backend.
    staging: Vec<f32>,
}

impl Decoder {
    pub(crate) fn load(
        backend: Arc<dyn Backend>,
        loader: &Loader<'_>,
        config: &DecoderConfig,
        rows: usize,
    ) -> Result<Self> {
        let (width, rows) = (config.block.width, rows.max(MAX_LOGIT_ROWS));
        let table = |name: &str, added_name: &str| {
            let (scope, added) = (loader.at(name), config.added_vocabulary);
            let base = scope.tensor("weight", &[config.vocabulary - added, width])?;
            let more = (added > 0).then(|| scope.at(added_name).tensor("weight", &[added, width])).transpose()?;
            loader.pack(&[&base].into_iter().chain(&more).collect::<Vec<_>>(), None)
        };
        let block = |index| Block::load(&loader.at("layers").at(index), &config.block);
        Ok(Self {
            backend,
            embedding: table("embed_tokens", "additional_embedding")?,
            blocks: (0..config.layers.len()).map(block).collect::<Result<_>>()?,
            cross: config.cross.map(|cross| CrossLayers::load(loader, config, cross)).transpose()?,
            norm: loader.norm("norm", &[width], config.block.norm)?,
            // Where a tied checkpoint ships a head all the same, `transformers` uses it.
            head: (!config.tied || loader.has("lm_head.weight"))
                .then(|| table("lm_head", "additional_fc"))
                .transpose()?,
            space: Workspace::reserve(loader, &config.block, rows, 0)?,
            angles: config
                .sights
                .iter()
                .map(|sight| loader.matrix(rows * sight.rope.head_size()))
                .collect::<Result<_>>()?,
            logits: loader.matrix(MAX_LOGIT_ROWS * config.vocabulary)?,
            staging: Vec::new(),
            config: config.clone(),
        })
    }

    /// Multiply-adds for one token: a fixed part, and a part for each token before it.
    pub fn token_cost(&self) -> (usize, usize) {
        (self.blocks.iter().map(Block::cost).sum(), 2 * self.blocks.len() * self.config.block.heads.query_width())
    }

    /// Fills the cache for the batch's tokens, and keeps their final states for [`Decoder::logits`].
    pub fn forward(&mut self, batch: &Batch<'_>, cache: &mut KvCache) {
        let backend = Arc::clone(&self.backend);
        backend.lookup(&self.embedding, &batch.tokens, self.config.embedding_scale, &mut self.space.hidden);
        self.place_features(batch, 0, Placement::Replace);

        let mut masks: Vec<Vec<Range<usize>>> = Vec::new();
        for (Sight { rope, window }, angles) in self.config.sights.iter().zip(&mut self.angles) {
            rope.angles(&batch.positions, &mut self.staging);
            backend.upload(&self.staging, rope.head_size(), angles);
            let earliest = |index: usize| window.map_or(0, |window| (index + 1).saturating_sub(window));
            masks.push(batch.visible.iter().map(|visible| earliest(visible.start)..visible.end).collect());
        }
        for layer in 0..self.blocks.len() {
            let (sight, heads) = (self.config.layers[layer], self.config.block.heads);
            if let Some(cross) = &mut self.cross {
                cross.apply(&*backend, layer, &batch.features, &mut self.space);
            }
            let paged = PagedBatch { runs: &batch.runs, visible: &masks[sight] };
            self.blocks[layer].apply(&*backend, &mut self.space, Some(&self.angles[sight]), |fused, out| {
                backend.attend_paged(fused, heads, paged, cache, layer, out);
            });
            self.place_features(batch, layer + 1, Placement::Add);
        }
    }

    fn place_features(&mut self, batch: &Batch<'_>, depth: usize, placement: Placement) {
        let (width, mut targets) = (self.config.block.width, Vec::new());
        self.staging.clear();
        for FeatureRows { rows, features, first } in batch.features.iter().filter(|_| self.cross.is_none()) {
            if let Some(values) = features.depths.get(depth) {
                self.staging.extend(&values[first * width..][..rows.len() * width]);
                targets.extend(rows.clone().map(|row| row as u32));
            }
        }
        if !targets.is_empty() {
            self.backend.upload(&self.staging, width, &mut self.space.narrow);
            self.backend.scatter_rows(&self.space.narrow, &targets, placement, &mut self.space.hidden);
        }
    }

    /// `[rows, vocabulary]` for at most [`MAX_LOGIT_ROWS`] rows of the last batch.
    pub fn logits(&mut self, rows: &[u32]) -> &mut [f32] {
        let Workspace { hidden, narrow, wide } = &mut self.space;
        self.backend.gather_rows(hidden, rows, wide);
        self.backend.norm(wide, &self.norm, narrow);
        self.backend.linear(narrow, self.head.as_ref().unwrap_or(&self.embedding), Finish::Store, &mut self.logits);
        self.backend.download(&self.logits, &mut self.staging);
        for row in self.staging.chunks_mut(self.config.vocabulary) {
            self.config.suppressed.iter().for_each(|&token| row[token as usize] = f32::NEG_INFINITY);
        }
        &mut self.staging
    }
}
