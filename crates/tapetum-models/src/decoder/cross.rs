//! Gated cross-attention layers, through which text reads a picture that is not among its tokens.
//!
//! A picture's keys and values never change, so they are computed once, as its features: one depth for each layer.

use anyhow::{Context, Result};
use tapetum_kernels::{Backend, Columns, Finish, Heads, Matrix, Norm, Placement, Segment, Weights};

use super::shard::load_layers;
use super::{DecoderConfig, FeatureRows};
use crate::Features;
use crate::block::{Mlp, Workspace};
use crate::checkpoint::Loader;
use crate::features::Delivery;
use crate::vision::TileContext;

#[derive(Clone, Copy, Debug)]
pub struct CrossConfig {
    /// One goes before every this many of the decoder's layers, from the first on.
    pub interval: usize,
    pub head_norms: bool,
    pub gate_per_column: bool,
    /// Rows that a picture has.
    pub keys: usize,
}

/// Pictures that are attended to in one call, which bounds the workspace.
const PICTURES_AT_ONCE: usize = 8;

const LAYERS: &str = "gated_cross_attn_layers";

fn layer_count(config: &DecoderConfig, cross: CrossConfig) -> usize {
    config.layers.len().div_ceil(cross.interval)
}

fn head_norm(
    scope: &Loader<'_>,
    name: &str,
    config: &DecoderConfig,
    cross: CrossConfig,
) -> Result<Option<Norm>> {
    cross
        .head_norms
        .then(|| {
            scope
                .at("cross_attn")
                .norm(name, &[config.block.heads.size], config.block.norm)
        })
        .transpose()
}

/// The part that runs with the vision encoder.
pub struct CrossKeys {
    layers: Vec<(Weights, Option<Norm>)>,
    out: Matrix,
}

impl CrossKeys {
    pub fn load(loader: &Loader<'_>, config: &DecoderConfig, inputs: usize) -> Result<Self> {
        let (cross, width) = (
            config.cross.context("the decoder has no cross-attention")?,
            config.block.heads.key_width(),
        );
        let layer = |scope: &Loader<'_>| {
            Ok((
                scope.at("cross_attn").fused(
                    &[("k_proj", width), ("v_proj", width)],
                    inputs,
                    false,
                )?,
                head_norm(scope, "k_layer_norm", config, cross)?,
            ))
        };
        Ok(Self {
            layers: (0..layer_count(config, cross))
                .map(|index| layer(&loader.at(LAYERS).at(index)))
                .collect::<Result<_>>()?,
            out: loader.matrix(cross.keys * 2 * width)?,
        })
    }

    pub fn project(&mut self, tile: &TileContext<'_>, latents: &Matrix) -> Features {
        let backend = tile.backend;
        let layer = |(weights, norm): &(Weights, Option<Norm>)| {
            backend.linear(latents, weights, Finish::Store, &mut self.out);
            norm.iter()
                .for_each(|norm| backend.norm_heads(&mut self.out, 0..weights.outputs() / 2, norm));
            tile.keep(&self.out).depths
        };
        Features {
            depths: self.layers.iter().flat_map(layer).collect(),
        }
    }
}

/// The gates are folded into the weights of `out` and of the MLP's last layer.
struct Layer {
    norm: Norm,
    queries: Weights,
    query_norm: Option<Norm>,
    out: Weights,
    mlp_norm: Norm,
    mlp: Mlp,
}

pub struct CrossLayers {
    config: CrossConfig,
    heads: Heads,
    layers: Vec<Layer>,
    keys_and_values: Matrix,
    /// Those of them that come from the host.
    incoming: Matrix,
}

impl CrossLayers {
    /// One for each rank.
    pub fn load(
        loaders: &[Loader<'_>],
        config: &DecoderConfig,
        cross: CrossConfig,
    ) -> Result<Vec<Self>> {
        let (block, width) = (config.block, config.block.width);
        let layer = |scope: &Loader<'_>| {
            let gate = |name| {
                let stored = scope.values(
                    name,
                    &[1, 1, width][..if cross.gate_per_column { 3 } else { 1 }],
                )?;
                anyhow::Ok(
                    stored
                        .iter()
                        .map(|alpha| alpha.tanh())
                        .cycle()
                        .take(width)
                        .collect::<Vec<f32>>(),
                )
            };
            let out = scope
                .at("cross_attn.o_proj")
                .tensor("weight", &[width, block.heads.query_width()])?;
            Ok(Layer {
                norm: scope.norm(block.names.attention_norm, &[width], block.norm)?,
                queries: scope.linear(
                    "cross_attn.q_proj",
                    block.heads.query_width(),
                    width,
                    false,
                )?,
                query_norm: head_norm(scope, "q_layer_norm", config, cross)?,
                out: scope.pack(
                    &[&out.scale_rows(&gate("alpha_cross_attn")?)],
                    scope
                        .biases(&[("cross_attn.o_proj", width)], false)?
                        .as_deref(),
                )?,
                mlp_norm: scope.norm(block.names.mlp_norm, &[width], block.norm)?,
                mlp: Mlp::load_scaled(scope, block.mlp, width, &gate("alpha_dense")?)?,
            })
        };
        let layers = load_layers(loaders, LAYERS, layer_count(config, cross), |scope, _| {
            layer(scope)
        })?;
        let of_rank = |(loader, layers): (&Loader<'_>, _)| {
            let room =
                || loader.activations(PICTURES_AT_ONCE * cross.keys * 2 * block.heads.key_width());
            Ok(Self {
                config: cross,
                heads: block.heads,
                layers,
                keys_and_values: room()?,
                incoming: room()?,
            })
        };
        loaders.iter().zip(layers).map(of_rank).collect()
    }

    /// Runs the one that goes before the decoder's layer `before`, if any does. Rows with no picture get only its MLP.
    pub fn apply(
        &mut self,
        backend: &dyn Backend,
        before: usize,
        pictures: &[FeatureRows<'_>],
        space: &mut Workspace,
    ) {
        let (
            CrossConfig { interval, keys, .. },
            Workspace {
                hidden,
                narrow,
                wide,
                ..
            },
        ) = (self.config, space);
        if !before.is_multiple_of(interval) {
            return;
        }
        let (layer, key_width) = (&self.layers[before / interval], self.heads.key_width());
        if !pictures.is_empty() {
            backend.norm(hidden, &layer.norm, narrow);
            backend.linear(narrow, &layer.queries, Finish::Store, wide);
            layer
                .query_norm
                .iter()
                .for_each(|norm| backend.norm_heads(wide, 0..self.heads.query_width(), norm));
        }
        for group in pictures.chunks(PICTURES_AT_ONCE) {
            let mut delivery = Delivery::default();
            for (index, picture) in group.iter().enumerate() {
                let depth = &picture.features.depths[before / interval];
                delivery.add(depth, 0, index * keys..(index + 1) * keys, 2 * key_width);
            }
            self.keys_and_values
                .reshape(group.len() * keys, 2 * key_width);
            delivery.deliver(
                backend,
                Placement::Replace,
                &mut self.incoming,
                &mut self.keys_and_values,
            );
            let segment = |(index, picture): (usize, &FeatureRows<'_>)| Segment {
                queries: picture.rows.clone(),
                keys: index * keys..(index + 1) * keys,
            };
            let inputs = [
                (&*wide, 0),
                (&self.keys_and_values, 0),
                (&self.keys_and_values, key_width),
            ]
            .map(|(matrix, first)| Columns { matrix, first });
            backend.attend(
                inputs,
                self.heads,
                &group.iter().enumerate().map(segment).collect::<Vec<_>>(),
                narrow,
            );
            backend.linear(narrow, &layer.out, Finish::Add, hidden);
        }
        backend.norm(hidden, &layer.mlp_norm, narrow);
        layer.mlp.apply(backend, narrow, wide, Finish::Add, hidden);
    }
}
