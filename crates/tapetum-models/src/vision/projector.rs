//! The usual connector, which sets neighbouring patches side by side (a pixel shuffle, or a patch merger) and projects
//! them.

use anyhow::Result;
use tapetum_kernels::{Backend, Finish, Matrix, Norm, Weights};

use super::connector::{Connector, TileContext};
use crate::Features;
use crate::block::{Mlp, MlpConfig, NormConfig};
use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub enum Projection {
    /// One layer with no bias.
    Linear(&'static str),
    Mlp(MlpConfig),
}

/// A norm that comes before the projection.
#[derive(Clone, Copy, Debug)]
pub struct ProjectorNorm {
    pub name: &'static str,
    /// The width of one patch, or of a whole token.
    pub width: usize,
    pub config: NormConfig,
}

#[derive(Clone, Copy, Debug)]
pub struct ProjectorConfig {
    pub norm: Option<ProjectorNorm>,
    /// The width of one token's patches together.
    pub inputs: usize,
    pub projection: Projection,
    pub outputs: usize,
}

/// A projector's workspace. Projectors of one shape that run one at a time can share it.
pub struct ProjectorSpace {
    normed: Matrix,
    wide: Matrix,
    out: Matrix,
}

impl ProjectorSpace {
    pub fn reserve(
        loader: &Loader<'_>,
        config: ProjectorConfig,
        max_tokens: usize,
    ) -> Result<Self> {
        let normed_width = if config.norm.is_some() {
            config.inputs
        } else {
            0
        };
        let hidden_width = match config.projection {
            Projection::Mlp(mlp) => mlp.width,
            Projection::Linear(_) => 0,
        };
        Ok(Self {
            normed: loader.activations(max_tokens * normed_width)?,
            wide: loader.activations(max_tokens * hidden_width)?,
            out: loader.matrix(max_tokens * config.outputs)?,
        })
    }
}

#[expect(clippy::large_enum_variant, reason = "a model has few")]
enum Layers {
    Linear(Weights),
    Mlp(Mlp),
}

pub struct ProjectorLayers {
    inputs: usize,
    norm: Option<Norm>,
    layers: Layers,
}

impl ProjectorLayers {
    pub fn load(loader: &Loader<'_>, config: ProjectorConfig) -> Result<Self> {
        let ProjectorConfig {
            inputs, outputs, ..
        } = config;
        let layers = match config.projection {
            Projection::Linear(name) => {
                Layers::Linear(loader.linear(name, outputs, inputs, false)?)
            }
            Projection::Mlp(mlp) => Layers::Mlp(Mlp::load(loader, mlp, inputs, outputs)?),
        };
        let norm = config
            .norm
            .map(|norm| norm.config.load(loader, norm.name, norm.width))
            .transpose()?;
        Ok(Self {
            inputs,
            norm,
            layers,
        })
    }

    /// Returns `[tokens, outputs]`. A token's patches are neighbouring rows, so merging them only changes the shape.
    pub fn apply<'a>(
        &self,
        backend: &dyn Backend,
        states: &mut Matrix,
        space: &'a mut ProjectorSpace,
    ) -> &'a Matrix {
        let ProjectorSpace { normed, wide, out } = space;
        let width = states.width();
        let values = states.rows() * width;
        let set_width =
            |matrix: &mut Matrix, columns: usize| matrix.reshape(values / columns, columns);
        let merged = match &self.norm {
            Some(norm) => {
                set_width(states, norm.scale.width());
                backend.norm(states, norm, normed);
                normed
            }
            None => &mut *states,
        };
        set_width(merged, self.inputs);
        match &self.layers {
            Layers::Linear(weights) => backend.linear(merged, weights, Finish::Store, out),
            Layers::Mlp(mlp) => mlp.apply(backend, merged, wide, Finish::Store, out),
        }
        set_width(states, width);
        out
    }
}

pub struct Projector {
    layers: ProjectorLayers,
    space: ProjectorSpace,
}

impl Projector {
    pub fn load(loader: &Loader<'_>, config: ProjectorConfig, max_tokens: usize) -> Result<Self> {
        Ok(Self {
            layers: ProjectorLayers::load(loader, config)?,
            space: ProjectorSpace::reserve(loader, config, max_tokens)?,
        })
    }

    /// Returns `[tokens, outputs]`.
    pub fn project(&mut self, backend: &dyn Backend, states: &mut Matrix) -> &Matrix {
        self.layers.apply(backend, states, &mut self.space)
    }
}

impl Connector for Projector {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        tile.keep(self.project(tile.backend, states))
    }
}
