//! The indexers of Qwen4's sparse attention, which choose the groups of tokens that each row reads. Every rank runs
//! them whole.
//!
//! A group's key is the mean of its tokens' keys, rotated as its first token is. Two convolutions give every row that
//! mean and those angles as if the row ended a group. So the tokens of an unfinished group wait in the recurrent state,
//! and are resumed, forked and rolled back with it.

use std::ops::Range;

use anyhow::Result;
use tapetum_kernels::{
    Backend, ChosenGroups, Columns, Convolution, Finish, Heads, Indexer, Matrix, Norm, PagedBatch,
    Placement, States, Weights,
};

use super::config::{DecoderConfig, IndexerConfig};
use crate::block::{BlockConfig, rotary_order};
use crate::checkpoint::Loader;

struct Layer {
    /// Its index among the decoder's layers.
    index: usize,
    queries: Weights,
    keys: Weights,
    query_norm: Norm,
    key_norm: Norm,
}

pub struct Indexers {
    shape: Indexer,
    layers: Vec<Layer>,
    /// For each of those, the keys of its groups, with a row for each page.
    caches: Vec<Matrix>,
    /// It gives the mean of the latest keys.
    pooling: Convolution,
    /// It gives the angles of the earliest of those tokens.
    delay: Convolution,
    queries: Matrix,
    token_keys: Matrix,
    group_keys: Matrix,
    group_angles: Matrix,
    chosen: Matrix,
    /// One page of a cache, on its way to another.
    page: Matrix,
}

impl Layer {
    /// Rounding its weights would change which groups are chosen, so it is never quantized here.
    fn load(
        loader: &Loader<'_>,
        block: &BlockConfig,
        config: IndexerConfig,
        index: usize,
    ) -> Result<Self> {
        let scope = loader
            .quantizing(None)
            .at("layers")
            .at(index)
            .at("self_attn.indexer");
        let size = config.size;
        let order = rotary_order(&BlockConfig {
            heads: Heads::new(config.heads, 1, size),
            ..*block
        });
        // The one key head is stored after the query heads.
        let stored_rows = (config.heads + 1) * size;
        let stored = scope
            .at("index_qk_proj")
            .tensor("weight", &[stored_rows, block.width])?;
        let rows_of = |head: usize| order.iter().map(move |value| head * size + value);
        let norm = |name| block.norm.load_values(&scope, name, &[size], &order, size);
        let project = |heads: Range<usize>| -> Result<Weights> {
            let rows = heads.flat_map(rows_of);
            let weights = scope.pack(&stored.select_rows(rows.clone()), None)?;
            let origin = scope.origin("index_qk_proj", stored_rows, block.width);
            Ok(scope.adaptable(weights, vec![origin.with_rows(rows)]))
        };
        Ok(Self {
            index,
            queries: project(0..config.heads)?,
            keys: project(config.heads..config.heads + 1)?,
            query_norm: norm("q_layernorm")?,
            key_norm: norm("k_layernorm")?,
        })
    }
}

fn whole(matrix: &Matrix) -> Columns<'_> {
    Columns { matrix, first: 0 }
}

impl Indexers {
    /// Returns `None` for a model whose attention is dense.
    pub fn load(
        loader: &Loader<'_>,
        decoder: &DecoderConfig,
        rows: usize,
        context: usize,
    ) -> Result<Option<Self>> {
        let Some(config) = decoder.indexer else {
            return Ok(None);
        };
        let IndexerConfig { size, group, .. } = config;
        let shape = Indexer {
            heads: config.heads,
            size,
            group,
            budget: config.budget,
            context,
        };
        let mut layers = Vec::new();
        for (index, spec) in decoder.layers.iter().enumerate() {
            if spec.attention_kind().is_some() {
                layers.push(Layer::load(loader, &decoder.block, config, index)?);
            }
        }
        let convolution = |weights: &[f32]| -> Result<Convolution> {
            Ok(Convolution {
                weights: loader.constant(weights, size)?,
                activation: None,
            })
        };
        let mut earliest_only = vec![0.0; group * size];
        earliest_only[..size].fill(1.0);
        Ok(Some(Self {
            shape,
            layers,
            caches: Vec::new(),
            pooling: convolution(&vec![(group as f32).recip(); group * size])?,
            delay: convolution(&earliest_only)?,
            queries: loader.matrix(rows * config.heads * size)?,
            token_keys: loader.matrix(rows * size)?,
            group_keys: loader.matrix(rows * size)?,
            group_angles: loader.matrix(rows * size)?,
            chosen: loader.matrix(rows * config.budget)?,
            page: loader.matrix(shape.page_values())?,
        }))
    }

    /// Returns the multiply-adds for one row, without those of scoring the groups.
    pub fn cost(&self) -> usize {
        let cost = |layer: &Layer| layer.queries.cost() + layer.keys.cost();
        self.layers.iter().map(cost).sum()
    }

    /// Returns the size of their part of a slot: the state of the delay, and then that of each layer's pooling.
    pub fn state_values(&self) -> usize {
        self.delay.state_values() + self.layers.len() * self.pooling.state_values()
    }

    pub fn page_bytes(&self) -> usize {
        self.layers.len() * self.shape.page_values() * size_of::<f32>()
    }

    pub fn reserve(&mut self, backend: &dyn Backend, pages: usize) -> Result<()> {
        let width = self.shape.page_values();
        self.caches.clear();
        for _ in &self.layers {
            let mut cache = backend.matrix(pages * width)?;
            cache.reshape(pages, width);
            self.caches.push(cache);
        }
        Ok(())
    }

    pub fn copy_page(&mut self, backend: &dyn Backend, from: u32, to: u32) {
        for cache in &mut self.caches {
            backend.gather_rows(cache, &[from], &mut self.page);
            backend.scatter_rows(&self.page, &[to], Placement::Replace, cache);
        }
    }

    /// Chooses the groups for one layer's attention, whose input is `input`. `states` is the indexers' part of the
    /// slots. A step must ask for its layers in order.
    pub fn choose(
        &mut self,
        backend: &dyn Backend,
        layer: usize,
        [input, angles]: [&Matrix; 2],
        batch: PagedBatch<'_>,
        states: States<'_>,
    ) -> ChosenGroups<'_> {
        let place = self.layers.partition_point(|own| own.index < layer);
        if place == 0 {
            let delay_states = States {
                slots: &mut *states.slots,
                ..states
            };
            backend.convolve(
                whole(angles),
                &self.delay,
                delay_states,
                &mut self.group_angles,
            );
        }
        let own = &self.layers[place];
        let Indexer {
            heads, size, group, ..
        } = self.shape;
        backend.linear(input, &own.queries, Finish::Store, &mut self.queries);
        backend.norm_heads(&mut self.queries, 0..heads * size, &own.query_norm);
        backend.rotate(&mut self.queries, heads, angles);

        backend.linear(input, &own.keys, Finish::Store, &mut self.token_keys);
        let pooling_states = States {
            first: states.first + self.delay.state_values() + place * self.pooling.state_values(),
            ..states
        };
        backend.convolve(
            whole(&self.token_keys),
            &self.pooling,
            pooling_states,
            &mut self.group_keys,
        );
        backend.norm_heads(&mut self.group_keys, 0..size, &own.key_norm);
        backend.rotate(&mut self.group_keys, 1, &self.group_angles);

        let inputs = [&self.queries, &self.group_keys];
        backend.choose_groups(
            inputs,
            &self.shape,
            batch,
            &mut self.caches[place],
            &mut self.chosen,
        );
        ChosenGroups {
            numbers: &self.chosen,
            group,
        }
    }
}
