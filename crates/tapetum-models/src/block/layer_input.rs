//! Adds a layer's own embedding of each token to the residual stream, as Gemma 4's smaller models do.

use anyhow::Result;
use tapetum_kernels::{Activation, Backend, Columns, Finish, Norm, Weights};

use super::config::BlockConfig;
use super::workspace::Workspace;
use crate::checkpoint::Loader;

/// It is small, so each rank runs it whole.
pub struct LayerInput {
    gate: Weights,
    activation: Activation,
    projection: Weights,
    norm: Norm,
}

impl LayerInput {
    pub fn load(loader: &Loader<'_>, block: &BlockConfig, input_width: usize) -> Result<Self> {
        let width = block.width;
        Ok(Self {
            gate: loader.linear("per_layer_input_gate", input_width, width, false)?,
            activation: block.mlp.activation,
            projection: loader.linear("per_layer_projection", width, input_width, false)?,
            norm: block
                .norm
                .load(loader, "post_per_layer_input_norm", width)?,
        })
    }

    pub fn cost(&self) -> usize {
        self.gate.cost() + self.projection.cost()
    }

    pub fn apply(&self, backend: &dyn Backend, input: Columns<'_>, space: &mut Workspace) {
        let Workspace {
            hidden,
            narrow,
            wide,
            ..
        } = space;
        backend.linear(hidden, &self.gate, Finish::Activate(self.activation), wide);
        backend.multiply(input, None, wide);
        backend.linear(wide, &self.projection, Finish::Store, narrow);
        backend.norm(narrow, &self.norm, wide);
        backend.add(wide, hidden);
    }
}
