//! Experts that run beside a block's MLP, as in Gemma 4.

use anyhow::Result;
use tapetum_kernels::{Backend, Norm};

use super::config::{BlockConfig, ExpertsConfig};
use super::experts::Experts;
use super::share::Rank;
use super::workspace::Workspace;
use crate::checkpoint::Loader;

pub struct PairedExperts {
    experts: Experts,
    router_norm: Norm,
    input_norm: Norm,
    output_norm: Norm,
    mlp_output_norm: Norm,
}

impl PairedExperts {
    pub fn load(
        loader: &Loader<'_>,
        block: &BlockConfig,
        config: ExpertsConfig,
        rank: Rank,
    ) -> Result<Self> {
        let width = block.width;
        let norm = |name| block.norm.load(loader, name, width);
        let mut router_weights = loader.values("router.scale", &[width])?;
        for weight in &mut router_weights {
            *weight /= (width as f32).sqrt();
        }
        Ok(Self {
            experts: Experts::load(loader, block, config, rank)?,
            router_norm: block.norm.with_weights(loader, &router_weights)?,
            input_norm: norm("pre_feedforward_layernorm_2")?,
            output_norm: norm("post_feedforward_layernorm_2")?,
            mlp_output_norm: norm("post_feedforward_layernorm_1")?,
        })
    }

    pub fn cost(&self) -> usize {
        self.experts.cost()
    }

    /// Reads the residual stream, and leaves this rank's part of the result in `space.experts.result`.
    pub fn apply(&self, backend: &dyn Backend, space: &mut Workspace) {
        backend.norm(&space.hidden, &self.router_norm, &mut space.narrow);
        self.experts.score(backend, space);
        backend.norm(&space.hidden, &self.input_norm, &mut space.narrow);
        self.experts.compute(backend, space);
    }

    /// Normalises the MLP's output in `space.narrow`, and adds that of the experts to it.
    pub fn join(&self, backend: &dyn Backend, space: &mut Workspace) {
        let width = space.narrow.width();
        backend.norm_heads(&mut space.narrow, 0..width, &self.mlp_output_norm);
        backend.norm(&space.experts.result, &self.output_norm, &mut space.wide);
        backend.add(&space.wide, &mut space.narrow);
    }
}
