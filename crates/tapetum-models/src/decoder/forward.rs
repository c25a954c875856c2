//! Runs a flat batch of tokens from any number of sequences over the paged cache, on one rank or several.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{Accelerator, Backend, Draw, DrawResult, Pending};

use super::batch::Batch;
use super::config::DecoderConfig;
use super::head::Head;
use super::shard::Shard;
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
        let graph_rows = needed_graph_rows(&*loaders[0].backend(), capacity);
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

    /// Returns the size of a KV page on each rank.
    pub(crate) fn page_bytes(&self) -> impl Iterator<Item = usize> {
        self.shards
            .iter()
            .map(|shard| shard.backend.kv_page_bytes(shard.kv_shape()))
    }

    /// Returns how many pages the cache has beyond the scheduler's.
    pub(crate) fn spare_pages(&self) -> usize {
        usize::from(!self.graph_rows.is_empty())
    }

    /// Reserves the KV cache, then captures the graphs, which hold its address.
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

    /// Returns the backend of the first rank, which has the head.
    fn backend(&self) -> &dyn Backend {
        &*self.shards[0].backend
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        for shard in &mut self.shards {
            if let Some(cache) = &mut shard.cache {
                shard.backend.copy_page(cache, from, to);
            }
        }
    }

    /// Returns the multiply-adds for one token: a fixed part, and a part for each token before it.
    pub fn token_cost(&self) -> (usize, usize) {
        let blocks = self.shards.iter().flat_map(|shard| &shard.blocks);
        let fixed = blocks.map(Block::cost).sum();
        let per_context_token =
            2 * self.config.layers.len() * self.config.block.heads.query_width();
        (fixed, per_context_token)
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
        for shard in &mut self.shards {
            shard.embed(batch, self.config.embedding_scale);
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
        let kinds = &self.config.attention_kinds;
        let visible: Vec<_> = kinds
            .iter()
            .map(|kind| visible_tokens(batch, kind.window))
            .collect();
        for shard in &mut self.shards {
            shard.place_features(batch, 0);
            shard.prepare_rows(&self.config, batch);
        }
        for layer in 0..self.config.layers.len() {
            let kind = self.config.layers[layer];
            for shard in &mut self.shards {
                shard.attention(layer, kind, batch, &visible[kind]);
            }
            self.reduce(layer, Branch::Attention);
            for shard in &mut self.shards {
                shard.feed_forward(layer);
            }
            self.reduce(layer, Branch::Mlp);
            for shard in &mut self.shards {
                shard.place_features(batch, layer + 1);
            }
        }
    }

    /// Sums a branch's output over the ranks, and leaves it in every rank's residual stream.
    fn reduce(&mut self, layer: usize, branch: Branch) {
        if self.shards.len() > 1 {
            let mut parts = Vec::with_capacity(self.shards.len());
            for shard in &mut self.shards {
                let partial_sum = shard.blocks[layer].partial_sum(branch, &mut shard.space);
                parts.push((&*shard.backend, partial_sum));
            }
            let (first_backend, _) = parts[0];
            first_backend.all_reduce(&mut parts);
        }
        for shard in &mut self.shards {
            shard.blocks[layer].add_to_residual(&*shard.backend, branch, &mut shard.space);
        }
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

    /// Samples tokens from the latest logits.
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

    /// Returns a mark for each accelerator, which is reached once it has done all the work that is queued so far.
    pub fn progress(&self) -> Vec<Pending<()>> {
        self.shards
            .iter()
            .filter_map(|shard| shard.backend.accelerator())
            .map(Accelerator::progress)
            .collect()
    }
}

/// Returns the sizes in [`GRAPH_ROWS`] up to the first that holds the largest decode step.
fn needed_graph_rows(backend: &dyn Backend, capacity: Capacity) -> &'static [usize] {
    if !backend.accelerator().is_some_and(Accelerator::has_graphs) {
        return &[];
    }
    let largest_step = capacity.sequences.min(capacity.step_tokens);
    match GRAPH_ROWS.iter().position(|&rows| rows >= largest_step) {
        Some(last) => &GRAPH_ROWS[..=last],
        None => &GRAPH_ROWS,
    }
}

/// Returns the indices in its sequence that each row attends to.
fn visible_tokens(batch: &Batch<'_>, window: Option<usize>) -> Vec<Range<usize>> {
    let earliest = |index: usize| match window {
        Some(window) => (index + 1).saturating_sub(window),
        None => 0,
    };
    batch
        .visible
        .iter()
        .map(|row| earliest(row.start)..row.end)
        .collect()
}
