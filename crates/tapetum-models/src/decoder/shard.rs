//! One rank's share of the decoder's layers. Every rank has the whole residual stream.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{
    AdapterRows, Backend, Fused, Matrix, PagedBatch, Placement, Position, Rotary, States, Weights,
    ZERO_ROW,
};

use super::batch::{Batch, PoolKind};
use super::caches::Caches;
use super::config::{DecoderConfig, HeadKind, QueryScaling};
use super::cross::CrossLayers;
use super::draft::DraftLayer;
use super::indexers::Indexers;
use super::layer_inputs::LayerInputs;
use super::loading::{adaptable_head, load_layers, load_table};
use crate::block::{Block, LayerSpec, Rank, StreamReader, Workspace};
use crate::checkpoint::Loader;
use crate::features::FeatureScatter;
use crate::{Adapter, CacheSize, Capacity};

/// The rotary embedding of one kind of attention, with its angles for the rows of the current step.
struct Rotation {
    rotary: Rotary,
    angles: Matrix,
}

pub struct Shard {
    /// During a step it has the adapters of that step's rows.
    pub backend: Arc<dyn Backend>,
    plain_backend: Arc<dyn Backend>,
    pub embedding: Weights,
    /// The block of the layer for multi-token prediction comes after the decoder's own.
    pub blocks: Vec<Block>,
    pub draft: Option<DraftLayer>,
    indexers: Option<Indexers>,
    /// It mixes several residual streams into the final states.
    stream_reader: Option<StreamReader>,
    /// They are not split: each rank runs them whole.
    cross: Option<CrossLayers>,
    pub space: Workspace,
    /// There is one for each of the configuration's `attention_kinds`.
    rotations: Vec<Rotation>,
    /// The [`QueryScaling`], as a rotation by no angle that only lengthens the queries.
    query_scales: Option<Matrix>,
    layer_inputs: Option<LayerInputs>,
    /// It is as wide as the layers' inputs or the residual stream.
    spare: Matrix,
    caches: Caches,
    /// It has a row for each slot, with the states of all the recurrent layers in order, and then the indexers'.
    states: Option<Matrix>,
}

impl Shard {
    /// Loads one shard for each rank.
    pub fn load(
        loaders: &[Loader<'_>],
        config: &DecoderConfig,
        capacity: Capacity,
    ) -> Result<Vec<Self>> {
        let rows = capacity.step_tokens;
        // A tensor is resident twice while it is packed. The layers' own table is half of a model, so it goes first.
        let mut layer_inputs = Vec::new();
        for loader in loaders {
            layer_inputs.push(LayerInputs::load(loader, config, rows)?);
        }
        let mut layer_inputs = layer_inputs.into_iter();
        let mut embeddings = Vec::new();
        for (rank, loader) in loaders.iter().enumerate() {
            let mut table = load_embedding(loader, config)?;
            if rank == 0 && config.head == HeadKind::Vocabulary && config.is_tied(loader) {
                table = adaptable_head(loader, config, table);
            }
            embeddings.push(table);
        }
        let load_block = |scope: &Loader<'_>, layer: usize, rank: Rank| {
            Block::load(scope, &config.block, config.layers[layer], rank)
        };
        let mut blocks = load_layers(loaders, "layers", config.layers.len(), load_block)?;
        let mut specs = config.layers.clone();
        if let Some(draft) = &config.draft {
            specs.push(draft.layer);
            for (index, (loader, blocks)) in loaders.iter().zip(&mut blocks).enumerate() {
                let scope = loader
                    .quantizing(loader.quantization().decoder)
                    .at(&draft.block_scope);
                let rank = Rank {
                    index,
                    count: loaders.len(),
                };
                blocks.push(Block::load(&scope, &config.block, draft.layer, rank)?);
            }
        }
        let pool_of = |layer: &LayerSpec| match config.window_of(layer) {
            Some(window) if window < capacity.context => PoolKind::Sliding,
            _ => PoolKind::Full,
        };
        let mut cross_layers = CrossLayers::load(loaders, config)?.into_iter();

        let spare_width = spare_width(config);
        let mut shards = Vec::new();
        for ((loader, embedding), blocks) in loaders.iter().zip(embeddings).zip(blocks) {
            let space = Workspace::reserve(loader, &config.block, &specs, rows, 0)?;
            let mut rotations = Vec::new();
            for kind in &config.attention_kinds {
                rotations.push(Rotation {
                    rotary: kind.rope.rotary(),
                    angles: loader.matrix(rows * kind.rope.head_size())?,
                });
            }
            let query_scales = match config.query_scaling {
                Some(_) => Some(loader.matrix(rows * config.block.heads.size)?),
                None => None,
            };
            shards.push(Self {
                backend: loader.backend(),
                plain_backend: loader.backend(),
                embedding,
                caches: Caches::plan(&specs, &blocks, pool_of),
                blocks,
                draft: match &config.draft {
                    Some(draft) => Some(DraftLayer::load(loader, config, draft)?),
                    None => None,
                },
                indexers: Indexers::load(loader, config, rows, capacity.context)?,
                stream_reader: load_stream_reader(loader, config)?,
                cross: cross_layers.next(),
                space,
                rotations,
                query_scales,
                layer_inputs: layer_inputs.next().flatten(),
                spare: loader.matrix(rows * spare_width)?,
                states: None,
            });
        }
        Ok(shards)
    }

    /// Returns the size of one sequence's recurrent state.
    pub fn state_values(&self) -> usize {
        let of_indexers = self.indexers.as_ref().map_or(0, Indexers::state_values);
        state_values(&self.blocks) + of_indexers
    }

    /// Returns the multiply-adds for one row, without those of attending to other tokens.
    pub fn cost(&self) -> usize {
        let blocks: usize = self.blocks.iter().map(Block::cost).sum();
        let indexers = self.indexers.as_ref().map_or(0, Indexers::cost);
        blocks + indexers + self.draft.as_ref().map_or(0, DraftLayer::cost)
    }

    pub fn page_bytes(&self, pool: PoolKind) -> usize {
        let of_indexers = match (&self.indexers, pool) {
            (Some(indexers), PoolKind::Full) => indexers.page_bytes(),
            _ => 0,
        };
        self.caches.page_bytes(&*self.backend, pool) + of_indexers
    }

    pub fn copy_page(&mut self, pool: PoolKind, from: u32, to: u32) {
        self.caches.copy_page(&*self.backend, pool, from, to);
        if let (Some(indexers), PoolKind::Full) = (&mut self.indexers, pool) {
            indexers.copy_page(&*self.backend, from, to);
        }
    }

    pub fn reserve_cache(&mut self, size: CacheSize) -> Result<()> {
        self.caches.reserve(&*self.backend, |pool| match pool {
            PoolKind::Full => size.pages,
            PoolKind::Sliding => size.sliding_pages,
        })?;
        if let Some(indexers) = &mut self.indexers {
            indexers.reserve(&*self.backend, size.pages)?;
        }
        let slots = size.state_slots;
        let width = self.state_values();
        if width > 0 {
            let mut states = self.backend.matrix(slots * width)?;
            states.reshape(slots, width);
            self.states = Some(states);
        }
        Ok(())
    }

    /// Its products give their rows these adapters, until [`Shard::drop_adapters`].
    pub fn use_adapters(&mut self, rank: usize, rows: &[Option<&Arc<Adapter>>]) {
        if rows.iter().all(Option::is_none) {
            return self.drop_adapters();
        }
        let packed = rows
            .iter()
            .map(|row| row.map(|adapter| &adapter.ranks[rank]));
        self.backend = self.plain_backend.with_adapters(AdapterRows::each(packed));
    }

    pub fn drop_adapters(&mut self) {
        self.backend = Arc::clone(&self.plain_backend);
    }

    /// Puts the embeddings of the batch's tokens into the residual stream.
    pub fn embed(&mut self, batch: &Batch<'_>, scale: f32) {
        let backend = &*self.backend;
        batch.look_up(backend, &self.embedding, scale, &mut self.space.hidden);
        if let Some(inputs) = &mut self.layer_inputs {
            inputs.look_up(backend, batch);
        }
    }

    /// Replaces the residual stream with the input of the draft layer. Row `i` of the batch has the token after that of
    /// row `sources[i]` of the last step.
    pub fn embed_for_draft(&mut self, batch: &Batch<'_>, sources: &[u32], scale: f32) {
        let backend = &*self.backend;
        let draft = self.draft.as_ref().expect("the model has a draft layer");
        backend.gather_rows(&self.space.hidden, sources, &mut self.spare);
        draft.take_states(backend, &self.spare, &mut self.space);
        batch.look_up(backend, &self.embedding, scale, &mut self.spare);
        draft.add_tokens(backend, &self.spare, &mut self.space);
    }

    /// Starts each of a model's several residual streams as a copy of the embeddings.
    pub fn open_streams(&mut self, config: &DecoderConfig) {
        let Some(streams) = config.block.streams else {
            return;
        };
        let hidden = &self.space.hidden;
        let values = &mut self.space.streams.values;
        let copies = |row| std::iter::repeat_n(row, streams.count);
        let rows: Vec<u32> = (0..hidden.rows() as u32).flat_map(copies).collect();
        self.backend.gather_rows(hidden, &rows, values);
        values.reshape(hidden.rows(), streams.count * hidden.width());
    }

    /// Mixes those streams into the final states.
    pub fn close_streams(&mut self) {
        if let Some(reader) = &self.stream_reader {
            reader.read(
                &*self.backend,
                &mut self.space.streams,
                &mut self.space.hidden,
            );
        }
    }

    /// Computes what the layers need to know of each row, besides its token.
    pub fn prepare_rows(&mut self, config: &DecoderConfig, batch: &Batch<'_>) {
        let mut positions = Vec::with_capacity(batch.rows());
        for (&axes, &set) in batch.positions.iter().zip(&batch.frequency_sets) {
            positions.push(Position {
                axes,
                set: set as u32,
            });
        }
        for Rotation { rotary, angles } in &mut self.rotations {
            self.backend.angles(rotary, &positions, angles);
        }
        if let Some(scaling) = config.query_scaling {
            self.upload_query_scales(batch, scaling, config.block.heads.size);
        }
        if config.block.picture_lora_rank.is_some() {
            self.mark_picture_rows(batch);
        }
    }

    fn upload_query_scales(&mut self, batch: &Batch<'_>, scaling: QueryScaling, head_size: usize) {
        let Some(query_scales) = &mut self.query_scales else {
            return;
        };
        // A row of angles has the cosines of all pairs, then their sines.
        let mut values = Vec::with_capacity(batch.rows() * head_size);
        for &[time, _, _] in &batch.positions {
            let scale = scaling.factor(time);
            values.extend(std::iter::repeat_n(scale, head_size / 2));
            values.extend(std::iter::repeat_n(0.0, head_size / 2));
        }
        self.backend.upload(&values, head_size, query_scales);
    }

    fn mark_picture_rows(&mut self, batch: &Batch<'_>) {
        let picture_rows = &mut self.space.linear.picture_rows;
        picture_rows.clear();
        if batch.features.is_empty() {
            return;
        }
        picture_rows.resize(batch.rows(), ZERO_ROW);
        for row in batch.features.iter().flat_map(|tile| tile.rows.clone()) {
            picture_rows[row] = row as u32;
        }
    }

    /// `kind` is the layer's index into `attention_kinds`, and `visible` has the tokens that each row may see.
    pub fn attend(
        &mut self,
        config: &DecoderConfig,
        layer: usize,
        kind: usize,
        batch: &Batch<'_>,
        visible: &[Range<usize>],
    ) {
        let backend = &*self.backend;
        if let Some(cross) = &mut self.cross {
            cross.apply(backend, layer, &batch.features, &mut self.space);
        }
        self.blocks[layer].prepare_mixer(backend, &mut self.space);
        let (pool, cache, cache_layer) = self.caches.of_layer(layer);
        let mut paged = PagedBatch::dense(batch.runs_in(pool), visible);
        if let Some((indexers, indexer)) = self.indexers.as_mut().zip(config.indexer) {
            let inputs = [&self.space.narrow, &self.rotations[indexer.kind].angles];
            let states = states_after(&self.blocks, &mut self.states, batch);
            paged.chosen = Some(indexers.choose(backend, layer, inputs, paged, states));
        }
        let attend = |mut fused: Fused<'_>, out: &mut Matrix| {
            if config.layer(layer).reads_cached_keys() {
                let Fused {
                    matrix,
                    heads,
                    angles,
                } = fused;
                if let Some(angles) = angles {
                    backend.rotate(matrix, heads.query, angles);
                }
                return backend.attend_cached(matrix, heads, paged, cache, cache_layer, out);
            }
            if let Some(scales) = &self.query_scales {
                scale_queries(backend, &mut fused, scales);
            }
            backend.attend_paged(fused, paged, cache, cache_layer, out);
        };
        let angles = &self.rotations[kind].angles;
        self.blocks[layer].attend(backend, &mut self.space, Some(angles), attend);
    }

    pub fn recur(&mut self, layer: usize, batch: &Batch<'_>) {
        let states = states_after(&self.blocks[..layer], &mut self.states, batch);
        self.blocks[layer].prepare_mixer(&*self.backend, &mut self.space);
        self.blocks[layer].recur(&*self.backend, &mut self.space, states);
    }

    pub fn feed_forward(&mut self, layer: usize) {
        self.blocks[layer].feed_forward(&*self.backend, &mut self.space);
    }

    pub fn end_layer(&mut self, layer: usize) {
        let input = self
            .layer_inputs
            .as_ref()
            .map(|inputs| inputs.of_layer(layer));
        self.blocks[layer].end(&*self.backend, input, &mut self.space);
    }

    /// Completes the layers' own inputs, once the features are in the residual stream.
    pub fn project_layer_inputs(&mut self) {
        if let Some(inputs) = &mut self.layer_inputs {
            inputs.add_projection(&*self.backend, &self.space.hidden, &mut self.spare);
        }
    }

    /// Drops all but these rows of the step.
    pub fn keep_rows(&mut self, rows: &[u32]) {
        let all: Vec<u32> = (0..rows.len() as u32).collect();
        let mut matrices = vec![&mut self.space.hidden];
        matrices.extend(self.layer_inputs.as_mut().map(|inputs| &mut inputs.values));
        for matrix in matrices {
            self.backend.gather_rows(matrix, rows, &mut self.spare);
            self.backend.gather_rows(&self.spare, &all, matrix);
        }
    }

    /// Features of depth 0 replace their rows' embeddings, and deeper ones are added.
    pub fn place_features(&mut self, batch: &Batch<'_>, depth: usize) {
        if self.cross.is_some() {
            return;
        }
        let Workspace { hidden, narrow, .. } = &mut self.space;
        let mut scatter = FeatureScatter::default();
        for tile in &batch.features {
            if let Some(matrix) = tile.features.depths.get(depth) {
                scatter.add(matrix, tile.first, tile.rows.clone(), hidden.width());
            }
        }
        let placement = if depth == 0 {
            Placement::Replace
        } else {
            Placement::Add
        };
        scatter.write(&*self.backend, placement, narrow, hidden);
    }
}

fn state_values(blocks: &[Block]) -> usize {
    blocks.iter().map(Block::state_values).sum()
}

/// Returns the part of the slots that follows the states of `blocks`.
fn states_after<'a>(
    blocks: &[Block],
    slots: &'a mut Option<Matrix>,
    batch: &'a Batch<'_>,
) -> States<'a> {
    States {
        slots: slots
            .as_mut()
            .expect("the states are reserved before the first step"),
        first: state_values(blocks),
        segments: &batch.states,
    }
}

fn load_stream_reader(loader: &Loader<'_>, config: &DecoderConfig) -> Result<Option<StreamReader>> {
    let load =
        |streams| StreamReader::load(&loader.at("hyper_connection_mixer"), &config.block, streams);
    config.block.streams.map(load).transpose()
}

fn spare_width(config: &DecoderConfig) -> usize {
    let layers = config.layers.len();
    let inputs_width = layers * config.block.layer_input_width.unwrap_or(0);
    inputs_width.max(config.block.width)
}

/// The table is quantized only where it is also the output head, since a lookup gains no speed from that.
fn load_embedding(loader: &Loader<'_>, config: &DecoderConfig) -> Result<Weights> {
    let code = if config.is_tied(loader) {
        loader.quantization().head
    } else {
        None
    };
    load_table(
        &loader.quantizing(code),
        config,
        "embed_tokens",
        "additional_embedding",
    )
}

/// The reference lengthens the queries after their rotation, so the rotation is applied here and not in the attention.
fn scale_queries(backend: &dyn Backend, fused: &mut Fused<'_>, scales: &Matrix) {
    let heads = fused.heads;
    if let Some(angles) = fused.angles.take() {
        backend.rotate(fused.matrix, heads.query + heads.key_value, angles);
    }
    backend.rotate(fused.matrix, heads.query, scales);
}
