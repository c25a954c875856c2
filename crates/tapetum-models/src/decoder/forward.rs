//! Runs a flat batch of tokens from any number of sequences over the paged cache, on one rank or several.

use std::ops::Range;
use std::sync::{Arc, Weak};

use anyhow::Result;
use tapetum_kernels::{Accelerator, Backend, Draw, DrawResult, Pending};

use super::batch::{Batch, PoolKind, Spares};
use super::config::{AttentionKind, DecoderConfig, HeadKind};
use super::head::{Head, StateSource};
use super::shard::Shard;
use crate::block::{Branch, FeedForwardSpec, MixerSpec};
use crate::checkpoint::Loader;
use crate::{Adapter, CacheSize, Capacity, FeatureStore};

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
    /// They come after the scheduler's last pages and slot.
    spares: Spares,
    /// Whether the last step has computed the logits of all its rows.
    has_all_logits: bool,
    /// The rows of the last step that have final states, if the others were dropped on the way.
    kept_rows: Option<Vec<u32>>,
    /// The adapter of each row of the last step, for the head. It keeps none of them in memory.
    row_adapters: Vec<Weak<Adapter>>,
}

impl Decoder {
    /// There is a loader for each rank.
    pub(crate) fn load(
        loaders: &[Loader<'_>],
        config: &DecoderConfig,
        capacity: Capacity,
    ) -> Result<Self> {
        let graph_rows = match config.head {
            HeadKind::Vocabulary => needed_graph_rows(&*loaders[0].backend(), capacity),
            // A model that pools has no decode steps.
            _ => &[],
        };
        let logit_rows = LOGIT_ROWS.max(graph_rows.last().copied().unwrap_or(0));
        let capacity = Capacity {
            step_tokens: capacity.step_tokens.max(logit_rows),
            ..capacity
        };
        let draft = if capacity.drafts {
            config.shipped_draft(&loaders[0]).cloned()
        } else {
            None
        };
        let config = DecoderConfig {
            draft,
            ..config.clone()
        };
        Ok(Self {
            shards: Shard::load(loaders, &config, capacity)?,
            head: Head::load(&loaders[0], &config, logit_rows)?,
            logit_rows,
            graph_rows,
            spares: Spares::default(),
            has_all_logits: false,
            kept_rows: None,
            row_adapters: Vec::new(),
            config,
        })
    }

    pub(crate) fn page_bytes(&self, rank: usize, pool: PoolKind) -> usize {
        self.shards[rank].page_bytes(pool)
    }

    /// Returns the size of one sequence's recurrent state on a rank.
    pub(crate) fn slot_bytes(&self, rank: usize) -> usize {
        size_of::<f32>() * self.shards[rank].state_values()
    }

    /// Returns how many pages, and how many slots, there are beyond the scheduler's.
    pub(crate) fn spares(&self) -> usize {
        usize::from(!self.graph_rows.is_empty())
    }

    /// Reserves the KV cache and the recurrent states, then captures the graphs, which hold their addresses.
    pub fn reserve_cache(&mut self, size: CacheSize) -> Result<()> {
        let spares = self.spares();
        let with_spares = CacheSize {
            pages: size.pages + spares,
            sliding_pages: size.sliding_pages + spares,
            state_slots: size.state_slots + spares,
        };
        for shard in &mut self.shards {
            shard.reserve_cache(with_spares)?;
        }
        self.spares = Spares {
            page: [size.pages as u32],
            sliding_page: (size.sliding_pages > 0).then_some([size.sliding_pages as u32]),
            slot: size.state_slots as u32,
        };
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

    pub fn copy_page(&mut self, pool: PoolKind, from: u32, to: u32) {
        for shard in &mut self.shards {
            shard.copy_page(pool, from, to);
        }
    }

    /// Returns the multiply-adds for one token: a fixed part, and a part for each token before it.
    pub fn token_cost(&self) -> (usize, usize) {
        let fixed = self.shards.iter().map(Shard::cost).sum();
        let mut per_context_token = 0;
        for layer in &self.config.layers {
            if let MixerSpec::Attention { .. } = layer.mixer {
                per_context_token += 2 * layer.block(&self.config.block).heads.query_width();
            }
        }
        (fixed, per_context_token)
    }

    /// Fills the cache for the batch's tokens, and keeps what [`Decoder::logits`] needs.
    pub fn forward(&mut self, mut batch: Batch<'_>) {
        self.replace_aliases(&mut batch);
        let weak = |adapter: &Option<&Arc<Adapter>>| adapter.map_or(Weak::new(), Arc::downgrade);
        self.row_adapters = batch.adapters.iter().map(weak).collect();
        match self.graph_rows.iter().find(|&&rows| rows >= batch.rows()) {
            // The graphs have no kernels for adapters.
            Some(&rows) if batch.is_decode() && !batch.has_adapters() => {
                self.record(batch, rows, |accelerator| accelerator.replay())
            }
            _ => {
                self.embed(&batch);
                self.use_adapters(&batch);
                self.run_layers(&batch);
                self.shards.iter_mut().for_each(Shard::drop_adapters);
                self.has_all_logits = false;
            }
        }
    }

    fn use_adapters(&mut self, batch: &Batch<'_>) {
        for (rank, shard) in self.shards.iter_mut().enumerate() {
            shard.use_adapters(rank, &batch.adapters);
        }
    }

    fn replace_aliases(&self, batch: &mut Batch<'_>) {
        let Some(aliases) = &self.config.aliases else {
            return;
        };
        // These tokens are not on the host. They were generated, and no trained model generates an alias.
        if batch.follows_draws {
            return;
        }
        for token in &mut batch.tokens {
            if aliases.tokens.contains(token) {
                *token = aliases.embedded_as;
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
        let spares = self.spares;
        let mut batch = batch;
        batch.pad(rows, &spares);
        // The tokens come from the host or from the latest draws, so this is no part of the graph.
        self.embed(&batch);
        let backend = Arc::clone(&self.shards[0].backend);
        let accelerator = backend
            .accelerator()
            .expect("only an accelerator has graphs");
        accelerator.begin_recording();
        self.run_layers(&batch);
        self.head
            .project(&mut self.shards[0], StateSource::Decoder, None);
        end(accelerator);
        self.has_all_logits = true;
    }

    fn run_layers(&mut self, batch: &Batch<'_>) {
        for shard in &mut self.shards {
            shard.place_features(batch, 0);
            shard.project_layer_inputs();
            shard.open_streams(&self.config);
        }
        self.kept_rows = None;
        let layers = self.config.layers.len();
        if !self.can_drop_rows(batch) {
            self.run_range(0..layers, batch);
            return self.shards[0].close_streams();
        }

        // What follows the last mixer that has a state keeps nothing for later tokens. So it skips every row whose
        // logits nobody wants.
        let last_stateful = self.config.stateful_layers() - 1;
        let visible = self.prepare_rows(batch);
        for layer in 0..last_stateful {
            self.mix(layer, batch, &visible);
            self.feed_forward(layer, batch);
        }
        self.mix(last_stateful, batch, &visible);
        if batch.wanted_rows.is_empty() {
            return;
        }
        for shard in &mut self.shards {
            shard.keep_rows(&batch.wanted_rows);
        }
        self.kept_rows = Some(batch.wanted_rows.clone());
        let wanted = batch.of_wanted_rows();
        self.use_adapters(&wanted);
        let visible = self.prepare_rows(&wanted);
        self.feed_forward(last_stateful, &wanted);
        for layer in last_stateful + 1..layers {
            self.mix(layer, &wanted, &visible);
            self.feed_forward(layer, &wanted);
        }
    }

    /// A draft layer reads every row's state. The rows that are kept have only one residual stream, and no features.
    fn can_drop_rows(&self, batch: &Batch<'_>) -> bool {
        let has_unwanted_rows = !batch.is_decode() && batch.wanted_rows.len() < batch.rows();
        let has_one_stream = self.config.block.streams.is_none();
        has_unwanted_rows && has_one_stream && !self.drafts() && !batch.wants_feature_rows()
    }

    fn run_range(&mut self, layers: Range<usize>, batch: &Batch<'_>) {
        let visible = self.prepare_rows(batch);
        for layer in layers {
            self.mix(layer, batch, &visible);
            self.feed_forward(layer, batch);
        }
    }

    /// Returns the tokens that each row sees, for each kind of attention.
    fn prepare_rows(&mut self, batch: &Batch<'_>) -> Vec<Vec<Range<usize>>> {
        let config = &self.config;
        for shard in &mut self.shards {
            shard.prepare_rows(config, batch);
        }
        let kinds = config.attention_kinds.iter();
        kinds
            .map(|kind| visible_tokens(config, kind, batch))
            .collect()
    }

    /// Runs the first half of a layer, which alone keeps anything for later tokens.
    fn mix(&mut self, layer: usize, batch: &Batch<'_>, visible: &[Vec<Range<usize>>]) {
        for shard in &mut self.shards {
            match self.config.layer(layer).mixer {
                MixerSpec::Attention { kind } => {
                    shard.attend(&self.config, layer, kind, batch, &visible[kind]);
                }
                MixerSpec::DeltaNet(_) | MixerSpec::Convolution { .. } => {
                    shard.recur(layer, batch);
                }
            }
        }
        self.reduce(layer, Branch::Mixer);
    }

    /// Runs the rest of a layer.
    fn feed_forward(&mut self, layer: usize, batch: &Batch<'_>) {
        for shard in &mut self.shards {
            shard.feed_forward(layer);
        }
        if let FeedForwardSpec::MlpAndExperts(_) = self.config.layer(layer).feed_forward {
            self.reduce(layer, Branch::PairedExperts);
        }
        self.reduce(layer, Branch::FeedForward);
        for shard in &mut self.shards {
            shard.end_layer(layer);
            shard.place_features(batch, layer + 1);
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
        let place = |row: &u32| match &self.kept_rows {
            Some(kept) => kept.binary_search(row).expect("the row was wanted") as u32,
            None => *row,
        };
        let places: Vec<u32> = rows.iter().map(place).collect();
        let adapter_of = |&row: &u32| self.row_adapters.get(row as usize)?.upgrade();
        let adapters: Vec<_> = rows.iter().map(adapter_of).collect();
        let shard = &mut self.shards[0];
        shard.use_adapters(0, &Vec::from_iter(adapters.iter().map(Option::as_ref)));
        self.head
            .project(shard, StateSource::Decoder, Some(&places));
        shard.drop_adapters();
        (0..rows.len() as u32).collect()
    }

    /// Whether it has a layer for multi-token prediction.
    pub fn drafts(&self) -> bool {
        self.config.draft.is_some()
    }

    /// Runs that layer after a step, and computes its logits for the batch's wanted rows, in their order.
    ///
    /// Row `i` of the batch stands for row `sources[i]` of that step, and has its place in the cache, but the token
    /// and the position that follow it.
    pub fn draft(&mut self, batch: &Batch<'_>, sources: &[u32]) {
        for shard in &mut self.shards {
            shard.embed_for_draft(batch, sources, self.config.embedding_scale);
        }
        let layer = self.config.layers.len();
        self.run_range(layer..layer + 1, batch);
        if !batch.wanted_rows.is_empty() {
            let rows = Some(&batch.wanted_rows[..]);
            self.head
                .project(&mut self.shards[0], StateSource::DraftLayer, rows);
        }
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
fn visible_tokens(
    config: &DecoderConfig,
    kind: &AttentionKind,
    batch: &Batch<'_>,
) -> Vec<Range<usize>> {
    let visible = |row: &Range<usize>| match kind.window {
        Some(window) => (row.start + 1).saturating_sub(window)..row.end,
        None if config.global_layers_are_causal => 0..row.start + 1,
        None => 0..row.end,
    };
    batch.visible.iter().map(visible).collect()
}
