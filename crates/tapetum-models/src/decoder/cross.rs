//! Gated cross-attention layers, through which text reads a picture that is not among its tokens.
//!
//! A picture's keys and values never change, so they are computed once, as its features: one depth for each layer.

use anyhow::{Context, Result};
use tapetum_kernels::{Backend, Columns, Finish, Heads, Matrix, Norm, Placement, Segment, Weights};

use super::batch::FeatureRows;
use super::config::{CrossConfig, DecoderConfig};
use super::loading::load_layers;
use crate::block::{BlockConfig, Mlp, MlpOptions, Workspace};
use crate::checkpoint::{Loader, Origin};
use crate::features::{FeatureScatter, FeatureStore, Features};

/// The most pictures that are attended to in one call, which bounds the workspace.
const PICTURES_AT_ONCE: usize = 8;

const LAYERS: &str = "gated_cross_attn_layers";

fn layer_count(config: &DecoderConfig, cross: CrossConfig) -> usize {
    config.layers.len().div_ceil(cross.interval)
}

fn load_head_norm(
    attention: &Loader<'_>,
    name: &str,
    block: &BlockConfig,
    cross: CrossConfig,
) -> Result<Option<Norm>> {
    if !cross.head_norms {
        return Ok(None);
    }
    Ok(Some(block.norm.load(attention, name, block.heads.size)?))
}

struct KeyLayer {
    keys_and_values: Weights,
    key_norm: Option<Norm>,
}

/// The key and value projections of all the layers, which run with the vision encoder.
pub struct CrossKeys {
    layers: Vec<KeyLayer>,
    out: Matrix,
}

impl CrossKeys {
    pub fn load(loader: &Loader<'_>, config: &DecoderConfig, inputs: usize) -> Result<Self> {
        let cross = config.cross.context("the decoder has no cross-attention")?;
        let key_width = config.block.heads.key_width();
        let projections = [("k_proj", key_width), ("v_proj", key_width)];
        let mut layers = Vec::new();
        for index in 0..layer_count(config, cross) {
            let attention = loader.at(LAYERS).at(index).at("cross_attn");
            layers.push(KeyLayer {
                keys_and_values: attention.fused(&projections, inputs, false)?,
                key_norm: load_head_norm(&attention, "k_layer_norm", &config.block, cross)?,
            });
        }
        let out = loader.matrix(cross.keys * 2 * key_width)?;
        Ok(Self { layers, out })
    }

    pub fn project(
        &mut self,
        backend: &dyn Backend,
        store: &FeatureStore,
        latents: &Matrix,
    ) -> Features {
        let mut depths = Vec::new();
        for layer in &self.layers {
            backend.linear(
                latents,
                &layer.keys_and_values,
                Finish::Store,
                &mut self.out,
            );
            if let Some(norm) = &layer.key_norm {
                let key_width = layer.keys_and_values.outputs() / 2;
                backend.norm_heads(&mut self.out, 0..key_width, norm);
            }
            depths.push(store.keep(backend, &self.out));
        }
        Features { depths }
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

impl Layer {
    fn load(scope: &Loader<'_>, block: &BlockConfig, cross: CrossConfig) -> Result<Self> {
        let width = block.width;
        let query_width = block.heads.query_width();
        let attention = scope.at("cross_attn");

        let out = attention
            .at("o_proj")
            .tensor("weight", &[width, query_width])?;
        let out_bias = attention.biases(&[("o_proj", width)], false)?;
        let attention_gate = load_gate(scope, "alpha_cross_attn", width, cross)?;
        let out = scope.pack(&out.scale_rows(&attention_gate), out_bias.as_deref())?;
        let out_origin = Origin {
            scales: Some(attention_gate),
            ..attention.origin("o_proj", width, query_width)
        };
        let mlp_gate = load_gate(scope, "alpha_dense", width, cross)?;
        let mlp_options = MlpOptions {
            scales: Some(&mlp_gate),
            ..MlpOptions::AS_STORED
        };
        Ok(Self {
            norm: block.norm.load(scope, block.names.attention_norm, width)?,
            queries: attention.linear("q_proj", query_width, width, false)?,
            query_norm: load_head_norm(&attention, "q_layer_norm", block, cross)?,
            out: scope.adaptable(out, vec![out_origin]),
            mlp_norm: block.norm.load(scope, block.names.mlp_norm, width)?,
            mlp: Mlp::load_with(scope, block.mlp, width, width, mlp_options)?,
        })
    }
}

/// Returns the factor of each of `width` columns.
fn load_gate(scope: &Loader<'_>, name: &str, width: usize, cross: CrossConfig) -> Result<Vec<f32>> {
    let alphas = if cross.gate_per_column {
        scope.values(name, &[1, 1, width])?
    } else {
        scope.values(name, &[1])?.repeat(width)
    };
    Ok(alphas.into_iter().map(f32::tanh).collect())
}

pub struct CrossLayers {
    config: CrossConfig,
    heads: Heads,
    layers: Vec<Layer>,
    keys_and_values: Matrix,
    /// Keys and values that are kept on the host pass through this.
    incoming: Matrix,
}

impl CrossLayers {
    /// Loads a copy for each rank, or nothing if the decoder has no cross-attention.
    pub fn load(loaders: &[Loader<'_>], config: &DecoderConfig) -> Result<Vec<Self>> {
        let Some(cross) = config.cross else {
            return Ok(Vec::new());
        };
        let block = &config.block;
        let layers = load_layers(
            loaders,
            LAYERS,
            layer_count(config, cross),
            |scope, _, _| Layer::load(scope, block, cross),
        )?;
        let capacity = PICTURES_AT_ONCE * cross.keys * 2 * block.heads.key_width();
        let mut ranks = Vec::new();
        for (loader, layers) in loaders.iter().zip(layers) {
            ranks.push(Self {
                config: cross,
                heads: block.heads,
                layers,
                keys_and_values: loader.activations(capacity)?,
                incoming: loader.activations(capacity)?,
            });
        }
        Ok(ranks)
    }

    /// Runs the layer that goes before `decoder_layer`, if one does. Rows with no picture get only its MLP.
    pub fn apply(
        &mut self,
        backend: &dyn Backend,
        decoder_layer: usize,
        pictures: &[FeatureRows<'_>],
        space: &mut Workspace,
    ) {
        if !decoder_layer.is_multiple_of(self.config.interval) {
            return;
        }
        let index = decoder_layer / self.config.interval;
        if !pictures.is_empty() {
            self.attend(backend, index, pictures, space);
        }
        let layer = &self.layers[index];
        let Workspace {
            hidden,
            narrow,
            wide,
            ..
        } = space;
        backend.norm(hidden, &layer.mlp_norm, narrow);
        layer.mlp.apply(backend, narrow, wide, Finish::Add, hidden);
    }

    fn attend(
        &mut self,
        backend: &dyn Backend,
        index: usize,
        pictures: &[FeatureRows<'_>],
        space: &mut Workspace,
    ) {
        let layer = &self.layers[index];
        let Workspace {
            hidden,
            narrow,
            wide,
            ..
        } = space;
        backend.norm(hidden, &layer.norm, narrow);
        backend.linear(narrow, &layer.queries, Finish::Store, wide);
        if let Some(norm) = &layer.query_norm {
            backend.norm_heads(wide, 0..self.heads.query_width(), norm);
        }

        let key_count = self.config.keys;
        let key_width = self.heads.key_width();
        let keys_and_values = &mut self.keys_and_values;
        for group in pictures.chunks(PICTURES_AT_ONCE) {
            let mut scatter = FeatureScatter::default();
            let mut segments = Vec::new();
            for (place, picture) in group.iter().enumerate() {
                let keys = place * key_count..(place + 1) * key_count;
                scatter.add(
                    &picture.features.depths[index],
                    0,
                    keys.clone(),
                    2 * key_width,
                );
                segments.push(Segment {
                    queries: picture.rows.clone(),
                    keys,
                });
            }
            keys_and_values.reshape(group.len() * key_count, 2 * key_width);
            scatter.write(
                backend,
                Placement::Replace,
                &mut self.incoming,
                keys_and_values,
            );

            let queries = Columns {
                matrix: wide,
                first: 0,
            };
            let keys = Columns {
                matrix: keys_and_values,
                first: 0,
            };
            let values = Columns {
                first: key_width,
                ..keys
            };
            backend.attend([queries, keys, values], self.heads, &segments, narrow);
            backend.linear(narrow, &layer.out, Finish::Add, hidden);
        }
    }
}
