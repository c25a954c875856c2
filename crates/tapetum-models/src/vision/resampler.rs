//! The Perceiver resampler: learned latents attend to the patches and to each other, so any picture gives as many rows.

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Columns, Finish, Heads, Matrix, Norm, Placement, Segment, Weights};

use crate::block::{Mlp, MlpConfig, NormConfig};
use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub struct ResamplerNames {
    pub layers: &'static str,
    pub last_norm: &'static str,
    /// This name and those below it lie within a layer.
    pub patch_norm: &'static str,
    pub latent_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub out: &'static str,
    pub mlp_norm: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct ResamplerConfig {
    pub names: ResamplerNames,
    pub layers: usize,
    pub latents: usize,
    pub width: usize,
    pub heads: Heads,
    pub norm: NormConfig,
    /// The names of the norms on each query head and on each key head.
    pub head_norms: Option<[&'static str; 2]>,
    pub mlp: MlpConfig,
}

struct Layer {
    patch_norm: Norm,
    latent_norm: Norm,
    mlp_norm: Norm,
    queries: Weights,
    keys_and_values: Weights,
    head_norms: Option<[Norm; 2]>,
    out: Weights,
    mlp: Mlp,
}

impl Layer {
    fn load(scope: &Loader<'_>, config: &ResamplerConfig) -> Result<Self> {
        let ResamplerConfig {
            names,
            width,
            heads,
            ..
        } = *config;
        let norm = |name, width| config.norm.load(scope, name, width);
        let key_and_value = [
            (names.key, heads.key_width()),
            (names.value, heads.key_width()),
        ];
        Ok(Self {
            patch_norm: norm(names.patch_norm, width)?,
            latent_norm: norm(names.latent_norm, width)?,
            mlp_norm: norm(names.mlp_norm, width)?,
            queries: scope.linear(names.query, heads.query_width(), width, false)?,
            keys_and_values: scope.fused(&key_and_value, width, false)?,
            head_norms: match config.head_norms {
                Some([query, key]) => Some([norm(query, heads.size)?, norm(key, heads.size)?]),
                None => None,
            },
            out: scope.linear(names.out, width, heads.query_width(), false)?,
            mlp: Mlp::load(scope, config.mlp, width, width)?,
        })
    }
}

pub struct Resampler {
    heads: Heads,
    initial_latents: Matrix,
    layers: Vec<Layer>,
    last_norm: Norm,
    latents: Matrix,
    normed: Matrix,
    /// The rows that are attended to: the patches, then the latents.
    context: Matrix,
    queries: Matrix,
    /// The keys and values, or the hidden layer of an MLP.
    wide: Matrix,
}

impl Resampler {
    pub fn load(loader: &Loader<'_>, config: ResamplerConfig, max_patches: usize) -> Result<Self> {
        let ResamplerConfig {
            names,
            latents,
            width,
            heads,
            ..
        } = config;
        ensure!(
            heads.query.is_multiple_of(heads.key_value),
            "the resampler's heads cannot share their key heads evenly"
        );
        loader.register_attention(heads);
        let initial_latents = loader.values("latents", &[latents, width])?;
        let mut layers = Vec::new();
        for index in 0..config.layers {
            layers.push(Layer::load(&loader.at(names.layers).at(index), &config)?);
        }
        let context_rows = max_patches + latents;
        let key_and_value_capacity = context_rows * 2 * heads.key_width();
        Ok(Self {
            heads,
            initial_latents: loader.constant(&initial_latents, width)?,
            layers,
            last_norm: config.norm.load(loader, names.last_norm, width)?,
            latents: loader.matrix(latents * width)?,
            normed: loader.matrix(latents * width.max(heads.query_width()))?,
            context: loader.matrix(context_rows * width)?,
            queries: loader.matrix(latents * heads.query_width())?,
            wide: loader.matrix(key_and_value_capacity.max(latents * config.mlp.width))?,
        })
    }

    /// Returns `[latents, width]`.
    pub fn resample(&mut self, backend: &dyn Backend, patches: &Matrix) -> &Matrix {
        let Self {
            heads,
            latents,
            normed,
            context,
            queries,
            wide,
            ..
        } = self;
        let latent_count = self.initial_latents.rows();
        let context_rows = patches.rows() + latent_count;
        let all_latents: Vec<u32> = (0..latent_count as u32).collect();
        let latents_in_context: Vec<u32> = (patches.rows() as u32..context_rows as u32).collect();
        let segments = [Segment {
            queries: 0..latent_count,
            keys: 0..context_rows,
        }];

        backend.gather_rows(&self.initial_latents, &all_latents, latents);
        for layer in &self.layers {
            backend.norm(patches, &layer.patch_norm, context);
            backend.norm(latents, &layer.latent_norm, normed);
            context.reshape(context_rows, patches.width());
            backend.scatter_rows(normed, &latents_in_context, Placement::Replace, context);

            backend.linear(normed, &layer.queries, Finish::Store, queries);
            backend.linear(context, &layer.keys_and_values, Finish::Store, wide);
            if let Some([query_norm, key_norm]) = &layer.head_norms {
                backend.norm_heads(queries, 0..heads.query_width(), query_norm);
                backend.norm_heads(wide, 0..heads.key_width(), key_norm);
            }
            let columns = |matrix, first| Columns { matrix, first };
            let inputs = [
                columns(&*queries, 0),
                columns(wide, 0),
                columns(wide, heads.key_width()),
            ];
            backend.attend(inputs, *heads, &segments, normed);
            backend.linear(normed, &layer.out, Finish::Add, latents);

            backend.norm(latents, &layer.mlp_norm, normed);
            layer.mlp.apply(backend, normed, wide, Finish::Add, latents);
        }
        backend.norm(latents, &self.last_norm, normed);
        normed
    }
}
