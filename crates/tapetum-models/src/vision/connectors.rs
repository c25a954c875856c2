//! What lies between a vision tower and the decoder.

use anyhow::Result;
use tapetum_kernels::{Backend, Finish, Matrix, Norm, Placement, Weights};

use super::PatchGrid;
use crate::block::{Mlp, MlpConfig, NormConfig};
use crate::checkpoint::Loader;
use crate::{FeatureStore, Features};

/// The tile whose states a connector is given, and where its features go.
pub struct TileContext<'a> {
    pub backend: &'a dyn Backend,
    pub grid: &'a PatchGrid,
    pub store: &'a FeatureStore,
}

impl TileContext<'_> {
    /// Features of one depth.
    pub fn keep(&self, rows: &Matrix) -> Features {
        Features {
            depths: vec![self.store.keep(self.backend, rows)],
        }
    }
}

/// It sees one tile at a time, with one row of states for each patch.
pub trait Connector: Send {
    /// From the tower's final states.
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features;

    /// Whether [`Connector::connect_layer`] gives anything for this layer.
    fn reads_layer(&self, _layer: usize) -> bool {
        false
    }

    /// Further depths, from the states after a layer, which it leaves as they are.
    fn connect_layer(
        &mut self,
        _tile: &TileContext<'_>,
        _layer: usize,
        _states: &mut Matrix,
    ) -> Features {
        Features::default()
    }
}

/// Puts `rows` after the first `kept` rows of `out`, such as a separator after a tile's features.
pub fn join_rows(backend: &dyn Backend, kept: usize, rows: &Matrix, out: &mut Matrix) {
    out.reshape(kept + rows.rows(), rows.width());
    backend.scatter_rows(
        rows,
        &(kept as u32..out.rows() as u32).collect::<Vec<_>>(),
        Placement::Replace,
        out,
    );
}

#[derive(Clone, Copy, Debug)]
pub enum Projection {
    /// One layer with no bias.
    Linear(&'static str),
    Mlp(MlpConfig),
}

/// Sets neighbouring patches side by side (a pixel shuffle, or a patch merger) and projects them.
#[derive(Clone, Copy, Debug)]
pub struct ProjectorConfig {
    /// A norm and its width: that of one patch, or of a whole token.
    pub norm: Option<(&'static str, usize, NormConfig)>,
    /// The width of one token's patches together.
    pub inputs: usize,
    pub projection: Projection,
    pub outputs: usize,
}

/// Projectors of one shape that run one at a time can share it.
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
        let inside = if let Projection::Mlp(mlp) = config.projection {
            mlp.width
        } else {
            0
        };
        Ok(Self {
            normed: loader.activations(max_tokens * config.norm.map_or(0, |_| config.inputs))?,
            wide: loader.activations(max_tokens * inside)?,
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
            .map(|(name, width, norm)| loader.norm(name, &[width], norm))
            .transpose()?;
        Ok(Self {
            inputs,
            norm,
            layers,
        })
    }

    /// `[tokens, outputs]`
    pub fn apply<'a>(
        &self,
        backend: &dyn Backend,
        states: &mut Matrix,
        space: &'a mut ProjectorSpace,
    ) -> &'a Matrix {
        let (ProjectorSpace { normed, wide, out }, rows, width) =
            (space, states.rows(), states.width());
        let set_width =
            |matrix: &mut Matrix, columns: usize| matrix.reshape(rows * width / columns, columns);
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

pub struct Projector(ProjectorLayers, ProjectorSpace);

impl Projector {
    pub fn load(loader: &Loader<'_>, config: ProjectorConfig, max_tokens: usize) -> Result<Self> {
        Ok(Self(
            ProjectorLayers::load(loader, config)?,
            ProjectorSpace::reserve(loader, config, max_tokens)?,
        ))
    }

    /// `[tokens, outputs]`
    pub fn project(&mut self, backend: &dyn Backend, states: &mut Matrix) -> &Matrix {
        self.0.apply(backend, states, &mut self.1)
    }
}

impl Connector for Projector {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        tile.keep(self.project(tile.backend, states))
    }
}
