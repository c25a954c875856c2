//! The one decoder. It runs a flat batch of tokens from any number of sequences over the paged cache, on one rank or
//! several.
//!
//! Its tensors are `embed_tokens`, `layers`, `norm` and `lm_head`; a family maps its checkpoints' prefixes to those.

mod batch;
mod config;
mod cross;
mod head;
mod rope;
mod shard;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{Accelerator, Backend, Draw, DrawResult, Pending};

pub use self::batch::{Batch, FeatureRows};
pub use self::config::{AttentionKind, DecoderConfig};
pub use self::cross::{CrossConfig, CrossKeys};
use self::head::Head;
pub use self::rope::{Rope, geometric};
use self::shard::Shard;
use crate::block::{Block, Branch};
use crate::checkpoint::Loader;
use crate::{Capacity, FeatureStore};

/// Rows of logits that are computed at once, unless a graph has more. It bounds the workspace when a prompt is scored.
const LOGIT_ROWS: usize = 48;
/// A decode step is padded to the next of these numbers of rows, each of which has a graph. Such a step waits on
/// reading the weights, so the padding costs little. Beyond them, launching kernels one by one costs next to nothing.
const GRAPH_ROWS: [usize; 13] = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256];

pub struct Decoder {
    config: DecoderConfig,
    shards: Vec<Shard>,
    head: Head,
    logit_rows: usize,
    /// The start of [`GRAPH_ROWS`] that is needed, and none of it on a device without graphs.
    graph_rows: &'static [usize],
    /// The page after the scheduler's last, for the rows that pad a step.
    spare_page: u32,
    /// Whether the last step has computed the logits of all its rows.
    has_all_logits: bool,
}

impl Decoder {
    /// There is a loader for each rank.
    pub(crate) fn load(
        loaders: &[Loader<'_>],
        config: &DecoderConfig,
        capacity: Capacity,
    ) -> Result<Self> {
        let mut graph_rows: &[usize] = &[];
        if loaders[0]
            .backend()
            .accelerator()
            .is_some_and(Accelerator::has_graphs)
        {
            let most = capacity.sequences.min(capacity.step_tokens);
            let smaller = GRAPH_ROWS.partition_point(|&rows| rows < most);
            graph_rows = &GRAPH_ROWS[..GRAPH_ROWS.len().min(smaller + 1)];
        }
        let logit_rows = LOGIT_ROWS.max(graph_rows.last().copied().unwrap_or(0));
        Ok(Self {
            shards: Shard::load(loaders, config, capacity.step_tokens.max(logit_rows))?,
            head: Head::load(&loaders[0], config, logit_rows)?,
            logit_rows,
            graph_rows,
            spare_page: 0,
            has_all_logits: false,
            config: config.clone(),
        })
    }

    /// For each rank.
    pub(crate) fn page_bytes(&self) -> impl Iterator<Item = usize> {
        self.shards
            .iter()
            .map(|shard| shard.backend.kv_page_bytes(shard.kv_shape()))
    }

    /// The pages that it takes beyond those of the scheduler.
    pub(crate) fn spare_pages(&self) -> usize {
        usize::from(!self.graph_rows.is_empty())
    }

    /// Also captures the graphs, which hold the cache's address.
    pub fn reserve_cache(&mut self, pages: usize) -> Result<()> {
        let with_spare = pages + self.spare_pages();
        for shard in &mut self.shards {
            shard.cache = Some(shard.backend.kv_cache(shard.kv_shape(), with_spare)?);
        }
        self.spare_page = pages as u32;
        for &rows in self.graph_rows {
            self.record(Batch::default(), rows, |accelerator| accelerator.capture());
        }
        Ok(())
    }

    /// `bytes` are taken on the first rank, so they must be 0 unless it is an accelerator and the only rank.
    pub fn reserve_features(&self, bytes: usize) -> Result<FeatureStore> {
        let block = &self.config.block;
        let width = if self.config.cross.is_some() {
            2 * block.heads.key_width()
        } else {
            block.width
        };
        FeatureStore::reserve(self.backend(), width, bytes)
    }

    /// Of the rank that has the head.
    fn backend(&self) -> &dyn Backend {
        &*self.shards[0].backend
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        for Shard { backend, cache, .. } in &mut self.shards {
            cache
                .iter_mut()
                .for_each(|cache| backend.copy_page(cache, from, to));
        }
    }

    /// Multiply-adds for one token: a fixed part, and a part for each token before it.
    pub fn token_cost(&self) -> (usize, usize) {
        let blocks = self.shards.iter().flat_map(|shard| &shard.blocks);
        (
            blocks.map(Block::cost).sum(),
            2 * self.config.layers.len() * self.config.block.heads.query_width(),
        )
    }

    /// Fills the cache for the batch's tokens, and keeps what [`Decoder::logits`] needs.
    pub fn forward(&mut self, batch: Batch<'_>) {
        match self.graph_rows.iter().find(|&&rows| rows >= batch.rows()) {
            Some(&rows) if batch.is_decode() => {
                self.record(batch, rows, |accelerator| accelerator.replay())
            }
            _ => {
                self.embed(&batch);
                self.run_layers(&batch);
                self.has_all_logits = false;
            }
        }
    }

    fn embed(&mut self, batch: &Batch<'_>) {
        let scale = self.config.embedding_scale;
        for Shard {
            backend,
            embedding,
            space,
            ..
        } in &mut self.shards
        {
            match backend.accelerator() {
                Some(accelerator) if batch.follows_draws => {
                    accelerator.lookup_drawn(embedding, &batch.tokens, scale, &mut space.hidden);
                }
                _ => backend.lookup(embedding, &batch.tokens, scale, &mut space.hidden),
            }
        }
    }

    /// Records the layers and the head for a decode step that is padded to `rows`. `end` ends the recording.
    fn record(&mut self, batch: Batch<'_>, rows: usize, end: fn(&dyn Accelerator)) {
        let spare_page = [self.spare_page];
        let mut batch = batch;
        batch.pad(rows, &spare_page);
        // The tokens come from the host or from the latest draws, so this is no part of the graph.
        self.embed(&batch);
        let backend = Arc::clone(&self.shards[0].backend);
        let accelerator = backend
            .accelerator()
            .expect("only an accelerator has graphs");
        accelerator.begin_recording();
        self.run_layers(&batch);
        self.head.project(&mut self.shards[0], None);
        end(accelerator);
        self.has_all_logits = true;
    }

    fn run_layers(&mut self, batch: &Batch<'_>) {
        let mask = |AttentionKind { window, .. }: &AttentionKind| {
            let earliest =
                |index: usize| window.map_or(0, |window| (index + 1).saturating_sub(window));
            batch
                .visible
                .iter()
                .map(|visible| earliest(visible.start)..visible.end)
                .collect()
        };
        let masks: Vec<Vec<Range<usize>>> = self.config.attention_kinds.iter().map(mask).collect();
        for shard in &mut self.shards {
            shard.place_features(batch, 0);
            shard.set_rows(&self.config, batch);
        }
        for layer in 0..self.config.layers.len() {
            let kind = self.config.layers[layer];
            self.shards
                .iter_mut()
                .for_each(|shard| shard.attention(layer, kind, batch, &masks[kind]));
            self.join(layer, Branch::Attention);
            self.shards.iter_mut().for_each(|shard| {
                shard.blocks[layer].feed_forward(&*shard.backend, &mut shard.space)
            });
            self.join(layer, Branch::Mlp);
            self.shards
                .iter_mut()
                .for_each(|shard| shard.place_features(batch, layer + 1));
        }
    }

    fn join(&mut self, layer: usize, branch: Branch) {
        if self.shards.len() > 1 {
            let parts = self.shards.iter_mut().map(|shard| {
                (
                    &*shard.backend,
                    shard.blocks[layer].partial_sum(branch, &mut shard.space),
                )
            });
            let mut parts: Vec<_> = parts.collect();
            parts[0].0.all_reduce(&mut parts);
        }
        self.shards
            .iter_mut()
            .for_each(|shard| shard.blocks[layer].join(&*shard.backend, branch, &mut shard.space));
    }

    /// The most rows that [`Decoder::logits`] takes.
    pub fn logit_rows(&self) -> usize {
        self.logit_rows
    }

    /// Computes the logits of some rows of the last batch, and gives the row of the logits that each has.
    pub fn logits(&mut self, rows: &[u32]) -> Vec<u32> {
        if self.has_all_logits {
            return rows.to_vec();
        }
        self.head.project(&mut self.shards[0], Some(rows));
        (0..rows.len() as u32).collect()
    }

    /// From the latest logits.
    pub fn draw(&self, draws: &[Draw]) -> Pending<Vec<DrawResult>> {
        self.backend().draw(&self.head.logits, draws)
    }

    /// Copies a whole row of the latest logits to the host.
    pub fn read_logits(&mut self, row: u32) -> Vec<f32> {
        let backend = &self.shards[0].backend;
        let mut values = Vec::new();
        backend.gather_rows(&self.head.logits, &[row], &mut self.head.outgoing);
        backend.download(&self.head.outgoing, &mut values);
        values
    }

    /// For each rank that works on its own, a mark that is reached once it has done all that has been asked so far.
    pub fn progress(&self) -> Vec<Pending<()>> {
        self.shards
            .iter()
            .filter_map(|shard| shard.backend.accelerator())
            .map(Accelerator::progress)
            .collect()
    }
}
