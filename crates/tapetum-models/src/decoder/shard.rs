//! One rank's share of the decoder's layers. Every rank has the whole residual stream.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{
    Backend, Heads, KvCache, KvShape, Matrix, PagedBatch, Placement, Position, Rotary, Weights,
    ZERO_ROW,
};

use super::cross::CrossLayers;
use super::{Batch, DecoderConfig, FeatureRows};
use crate::block::{Block, Rank, Workspace};
use crate::checkpoint::Loader;
use crate::features::Delivery;

pub struct Shard {
    pub backend: Arc<dyn Backend>,
    pub embedding: Weights,
    pub blocks: Vec<Block>,
    /// Not split: each rank runs them whole.
    cross: Option<CrossLayers>,
    pub space: Workspace,
    /// One for each of the configuration's attention_kinds.
    angles: Vec<(Rotary, Matrix)>,
    /// A rotation by no angle, which only lengthens the queries.
    query_scales: Option<Matrix>,
    pub cache: Option<KvCache>,
}

/// An embedding table or an output head, whose last rows may be stored apart.
///
/// Its bias, which a lookup does not read, rules out the tokens that are never generated.
pub fn load_table(
    loader: &Loader<'_>,
    config: &DecoderConfig,
    [name, added_name]: [&str; 2],
) -> Result<Weights> {
    let (scope, added, width) = (loader.at(name), config.added_vocabulary, config.block.width);
    let base = scope.tensor("weight", &[config.vocabulary - added, width])?;
    let more = (added > 0)
        .then(|| scope.at(added_name).tensor("weight", &[added, width]))
        .transpose()?;
    let mut bias = loader
        .biases(&[(name, base.rows())], false)?
        .or((!config.suppressed.is_empty()).then(Vec::new));
    if let Some(bias) = &mut bias {
        bias.resize(config.vocabulary, 0.0);
        config
            .suppressed
            .iter()
            .for_each(|&token| bias[token as usize] = f32::NEG_INFINITY);
    }
    loader.pack(
        &[&base].into_iter().chain(&more).collect::<Vec<_>>(),
        bias.as_deref(),
    )
}

/// Each rank's layers. All ranks read a layer before the next, so that the page cache still has it for the others.
pub fn load_layers<T>(
    loaders: &[Loader<'_>],
    name: &str,
    count: usize,
    load: impl Fn(&Loader<'_>, Rank) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut ranks: Vec<Vec<T>> = loaders.iter().map(|_| Vec::new()).collect();
    for layer in 0..count {
        for (index, loader) in loaders.iter().enumerate() {
            let scope = loader
                .quantizing(loader.options().decoder)
                .at(name)
                .at(layer);
            ranks[index].push(load(
                &scope,
                Rank {
                    index,
                    count: loaders.len(),
                },
            )?);
        }
    }
    Ok(ranks)
}

impl Shard {
    /// One for each rank.
    pub fn load(loaders: &[Loader<'_>], config: &DecoderConfig, rows: usize) -> Result<Vec<Self>> {
        let embedding = |loader: &Loader<'_>| {
            let table = loader.quantizing(loader.options().head.filter(|_| config.is_tied(loader)));
            load_table(&table, config, ["embed_tokens", "additional_embedding"])
        };
        let embeddings: Vec<Weights> = loaders.iter().map(embedding).collect::<Result<_>>()?;
        let blocks = load_layers(loaders, "layers", config.layers.len(), |scope, rank| {
            Block::load(scope, &config.block, rank)
        })?;
        let cross = config
            .cross
            .map(|cross| CrossLayers::load(loaders, config, cross))
            .transpose()?;
        let mut cross = cross.into_iter().flatten();
        let shard = |((loader, embedding), blocks): ((&Loader<'_>, _), _)| {
            let angles = || loader.matrix(rows * config.block.heads.size);
            Ok(Self {
                backend: loader.backend(),
                embedding,
                blocks,
                cross: cross.next(),
                space: Workspace::reserve(loader, &config.block, rows, 0)?,
                angles: config
                    .attention_kinds
                    .iter()
                    .map(|kind| Ok((kind.rope.rotary(), angles()?)))
                    .collect::<Result<_>>()?,
                query_scales: config.log_scaled_after.map(|_| angles()).transpose()?,
                cache: None,
            })
        };
        loaders
            .iter()
            .zip(embeddings)
            .zip(blocks)
            .map(shard)
            .collect()
    }

    pub fn kv_shape(&self) -> KvShape {
        let heads = self.blocks[0].heads;
        KvShape {
            layers: self.blocks.len(),
            heads: heads.key_value,
            head_size: heads.size,
        }
    }

    /// Gives the rank what the layers need to know of each row, but for its token.
    pub fn set_rows(&mut self, config: &DecoderConfig, batch: &Batch<'_>) {
        let size = config.block.heads.size;
        let position = |(&axes, &set): (&[u32; 3], &usize)| Position {
            axes,
            set: set as u32,
        };
        let positions: Vec<Position> = batch
            .positions
            .iter()
            .zip(&batch.frequency_sets)
            .map(position)
            .collect();
        for (rotary, angles) in &mut self.angles {
            self.backend.angles(rotary, &positions, angles);
        }
        if let (Some(trained), Some(scales)) = (config.log_scaled_after, &mut self.query_scales) {
            let scale = |position: u32| f64::from(position + 1).log(trained as f64).max(1.0) as f32;
            let rows = batch
                .positions
                .iter()
                .flat_map(|position| [scale(position[0]), 0.0].map(|value| vec![value; size / 2]));
            self.backend
                .upload(&rows.flatten().collect::<Vec<_>>(), size, scales);
        }
        let updated = &mut self.space.updates.rows;
        updated.clear();
        for FeatureRows { rows, .. } in batch
            .features
            .iter()
            .filter(|_| config.block.picture_rank.is_some())
        {
            updated.resize(batch.positions.len(), ZERO_ROW);
            rows.clone().for_each(|row| updated[row] = row as u32);
        }
    }

    pub fn attention(
        &mut self,
        layer: usize,
        kind: usize,
        batch: &Batch<'_>,
        visible: &[Range<usize>],
    ) {
        let (backend, block) = (&*self.backend, &self.blocks[layer]);
        if let Some(cross) = &mut self.cross {
            cross.apply(backend, layer, &batch.features, &mut self.space);
        }
        let cache = self
            .cache
            .as_mut()
            .expect("the cache is reserved before the first step");
        block.attention(
            backend,
            &mut self.space,
            Some(&self.angles[kind].1),
            |mut fused, out| {
                if let Some(scales) = &self.query_scales {
                    // The reference lengthens the queries after their rotation.
                    let Heads {
                        query, key_value, ..
                    } = fused.heads;
                    fused
                        .angles
                        .take()
                        .inspect(|angles| backend.rotate(fused.matrix, query + key_value, angles));
                    backend.rotate(fused.matrix, query, scales);
                }
                backend.attend_paged(
                    fused,
                    PagedBatch {
                        runs: &batch.runs,
                        visible,
                    },
                    cache,
                    layer,
                    out,
                );
            },
        );
    }

    /// Features of depth 0 replace their rows' embeddings, and deeper ones are added.
    pub fn place_features(&mut self, batch: &Batch<'_>, depth: usize) {
        if self.cross.is_some() {
            return;
        }
        let mut delivery = Delivery::default();
        for FeatureRows {
            rows,
            features,
            first,
        } in &batch.features
        {
            if let Some(matrix) = features.depths.get(depth) {
                delivery.add(matrix, *first, rows.clone(), self.space.hidden.width());
            }
        }
        let placement = if depth == 0 {
            Placement::Replace
        } else {
            Placement::Add
        };
        delivery.deliver(
            &*self.backend,
            placement,
            &mut self.space.narrow,
            &mut self.space.hidden,
        );
    }
}
