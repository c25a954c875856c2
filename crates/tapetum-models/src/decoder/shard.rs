//! One rank's share of the decoder's layers. Every rank has the whole residual stream.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{
    Backend, Fused, KvCache, KvShape, Matrix, PagedBatch, Placement, Position, Rotary, Weights,
    ZERO_ROW,
};

use super::batch::Batch;
use super::config::DecoderConfig;
use super::cross::CrossLayers;
use super::loading::{load_layers, load_table};
use crate::block::{Block, Rank, Workspace};
use crate::checkpoint::Loader;
use crate::features::FeatureScatter;

/// The rotary embedding of one kind of attention, with its angles for the rows of the current step.
struct Rotation {
    rotary: Rotary,
    angles: Matrix,
}

pub struct Shard {
    pub backend: Arc<dyn Backend>,
    pub embedding: Weights,
    pub blocks: Vec<Block>,
    /// They are not split: each rank runs them whole.
    cross: Option<CrossLayers>,
    pub space: Workspace,
    /// There is one for each of the configuration's `attention_kinds`.
    rotations: Vec<Rotation>,
    /// LogN scaling, as a rotation by no angle that only lengthens the queries.
    query_scales: Option<Matrix>,
    pub cache: Option<KvCache>,
}

impl Shard {
    /// Loads one shard for each rank.
    pub fn load(loaders: &[Loader<'_>], config: &DecoderConfig, rows: usize) -> Result<Vec<Self>> {
        let mut embeddings = Vec::new();
        for loader in loaders {
            embeddings.push(load_embedding(loader, config)?);
        }
        let load_block = |scope: &Loader<'_>, rank: Rank| Block::load(scope, &config.block, rank);
        let blocks = load_layers(loaders, "layers", config.layers.len(), load_block)?;
        let mut cross_layers = CrossLayers::load(loaders, config)?.into_iter();

        let angle_values = rows * config.block.heads.size;
        let mut shards = Vec::new();
        for ((loader, embedding), blocks) in loaders.iter().zip(embeddings).zip(blocks) {
            let space = Workspace::reserve(loader, &config.block, rows, 0)?;
            let mut rotations = Vec::new();
            for kind in &config.attention_kinds {
                rotations.push(Rotation {
                    rotary: kind.rope.rotary(),
                    angles: loader.matrix(angle_values)?,
                });
            }
            let query_scales = match config.log_scaled_after {
                Some(_) => Some(loader.matrix(angle_values)?),
                None => None,
            };
            shards.push(Self {
                backend: loader.backend(),
                embedding,
                blocks,
                cross: cross_layers.next(),
                space,
                rotations,
                query_scales,
                cache: None,
            });
        }
        Ok(shards)
    }

    pub fn kv_shape(&self) -> KvShape {
        let heads = self.blocks[0].heads;
        KvShape {
            layers: self.blocks.len(),
            heads: heads.key_value,
            head_size: heads.size,
        }
    }

    /// Puts the embeddings of the batch's tokens into the residual stream.
    pub fn embed(&mut self, batch: &Batch<'_>, scale: f32) {
        let hidden = &mut self.space.hidden;
        match self.backend.accelerator() {
            Some(accelerator) if batch.follows_draws => {
                accelerator.lookup_drawn(&self.embedding, &batch.tokens, scale, hidden);
            }
            _ => self
                .backend
                .lookup(&self.embedding, &batch.tokens, scale, hidden),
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
        if let Some(trained_length) = config.log_scaled_after {
            self.upload_query_scales(batch, trained_length, config.block.heads.size);
        }
        if config.block.picture_lora_rank.is_some() {
            self.mark_picture_rows(batch);
        }
    }

    fn upload_query_scales(&mut self, batch: &Batch<'_>, trained_length: usize, head_size: usize) {
        let Some(query_scales) = &mut self.query_scales else {
            return;
        };
        // A row of angles has the cosines of all pairs, then their sines.
        let mut values = Vec::with_capacity(batch.rows() * head_size);
        for &[time, _, _] in &batch.positions {
            let scale = f64::from(time + 1).log(trained_length as f64).max(1.0) as f32;
            values.extend(std::iter::repeat_n(scale, head_size / 2));
            values.extend(std::iter::repeat_n(0.0, head_size / 2));
        }
        self.backend.upload(&values, head_size, query_scales);
    }

    fn mark_picture_rows(&mut self, batch: &Batch<'_>) {
        let picture_rows = &mut self.space.lora.picture_rows;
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
    pub fn attention(
        &mut self,
        layer: usize,
        kind: usize,
        batch: &Batch<'_>,
        visible: &[Range<usize>],
    ) {
        let backend = &*self.backend;
        if let Some(cross) = &mut self.cross {
            cross.apply(backend, layer, &batch.features, &mut self.space);
        }
        let cache = self
            .cache
            .as_mut()
            .expect("the cache is reserved before the first step");
        let attend = |mut fused: Fused<'_>, out: &mut Matrix| {
            if let Some(scales) = &self.query_scales {
                scale_queries(backend, &mut fused, scales);
            }
            let paged = PagedBatch {
                runs: &batch.runs,
                visible,
            };
            backend.attend_paged(fused, paged, cache, layer, out);
        };
        let angles = &self.rotations[kind].angles;
        self.blocks[layer].attention(backend, &mut self.space, Some(angles), attend);
    }

    pub fn feed_forward(&mut self, layer: usize) {
        self.blocks[layer].feed_forward(&*self.backend, &mut self.space);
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
