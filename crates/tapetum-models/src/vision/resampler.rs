//! The Perceiver resampler: learned latents attend to the patches and to each other, so any picture gives as many rows.

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Columns, Finish, Heads, Matrix, Norm, Placement, Segment, Weights};

use crate::block::{Mlp, MlpConfig, NormConfig};
use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub struct ResamplerConfig {
    /// Their name and number.
    pub layers: (&'static str, usize),
    pub latents: usize,
    pub width: usize,
    pub heads: Heads,
    pub norm: NormConfig,
    /// Of the patches, of the latents, and before the MLP.
    pub norms: [&'static str; 3],
    /// Queries, keys, values and the output.
    pub projections: [&'static str; 4],
    /// Of each query head and each key head.
    pub head_norms: Option<[&'static str; 2]>,
    pub mlp: MlpConfig,
    pub last_norm: &'static str,
}

struct Layer {
    norms: [Norm; 3],
    queries: Weights,
    keys_and_values: Weights,
    head_norms: Option<[Norm; 2]>,
    out: Weights,
    mlp: Mlp,
}

pub struct Resampler {
    heads: Heads,
    initial: Matrix,
    layers: Vec<Layer>,
    last_norm: Norm,
    latents: Matrix,
    normed: Matrix,
    /// The patches, then the latents.
    both: Matrix,
    queries: Matrix,
    wide: Matrix,
}

impl Resampler {
    pub fn load(loader: &Loader<'_>, config: ResamplerConfig, max_patches: usize) -> Result<Self> {
        let ResamplerConfig {
            latents,
            width,
            heads,
            projections: [query, key, value, out],
            ..
        } = config;
        ensure!(
            heads.query.is_multiple_of(heads.key_value),
            "the resampler's heads cannot share their key heads evenly"
        );
        let layer = |index| {
            let scope = loader.at(config.layers.0).at(index);
            let norm = |name, width| scope.norm(name, &[width], config.norm);
            Ok(Layer {
                norms: [
                    norm(config.norms[0], width)?,
                    norm(config.norms[1], width)?,
                    norm(config.norms[2], width)?,
                ],
                queries: scope.linear(query, heads.query_width(), width, false)?,
                keys_and_values: scope.fused(
                    &[key, value].map(|name| (name, heads.key_width())),
                    width,
                    false,
                )?,
                head_norms: config
                    .head_norms
                    .map(|[query, key]| {
                        anyhow::Ok([norm(query, heads.size)?, norm(key, heads.size)?])
                    })
                    .transpose()?,
                out: scope.linear(out, width, heads.query_width(), false)?,
                mlp: Mlp::load(&scope, config.mlp, width, width)?,
            })
        };
        let rows = max_patches + latents;
        Ok(Self {
            heads: loader.attending_with(heads),
            initial: loader.constant(&loader.values("latents", &[latents, width])?, width)?,
            layers: (0..config.layers.1).map(layer).collect::<Result<_>>()?,
            last_norm: loader.norm(config.last_norm, &[width], config.norm)?,
            latents: loader.matrix(latents * width)?,
            normed: loader.matrix(latents * width.max(heads.query_width()))?,
            both: loader.matrix(rows * width)?,
            queries: loader.matrix(latents * heads.query_width())?,
            wide: loader.matrix((rows * 2 * heads.key_width()).max(latents * config.mlp.width))?,
        })
    }

    /// `[latents, width]`
    pub fn resample(&mut self, backend: &dyn Backend, patches: &Matrix) -> &Matrix {
        let Self {
            heads,
            latents,
            normed,
            both,
            queries,
            wide,
            ..
        } = self;
        let (count, rows) = (self.initial.rows(), patches.rows() + self.initial.rows());
        backend.gather_rows(
            &self.initial,
            &(0..count as u32).collect::<Vec<_>>(),
            latents,
        );
        let latent_rows: Vec<u32> = (patches.rows() as u32..rows as u32).collect();
        for layer in &self.layers {
            backend.norm(patches, &layer.norms[0], both);
            backend.norm(latents, &layer.norms[1], normed);
            both.reshape(rows, patches.width());
            backend.scatter_rows(normed, &latent_rows, Placement::Replace, both);
            backend.linear(normed, &layer.queries, Finish::Store, queries);
            backend.linear(both, &layer.keys_and_values, Finish::Store, wide);
            if let Some([query_norm, key_norm]) = &layer.head_norms {
                backend.norm_heads(queries, 0..heads.query_width(), query_norm);
                backend.norm_heads(wide, 0..heads.key_width(), key_norm);
            }
            let inputs = [(&*queries, 0), (wide, 0), (wide, heads.key_width())]
                .map(|(matrix, first)| Columns { matrix, first });
            backend.attend(
                inputs,
                *heads,
                &[Segment {
                    queries: 0..count,
                    keys: 0..rows,
                }],
                normed,
            );
            backend.linear(normed, &layer.out, Finish::Add, latents);
            backend.norm(latents, &layer.norms[2], normed);
            layer.mlp.apply(backend, normed, wide, Finish::Add, latents);
        }
        backend.norm(latents, &self.last_norm, normed);
        normed
    }
}
