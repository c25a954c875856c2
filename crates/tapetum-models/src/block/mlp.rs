//! The MLP of a block, a connector or a resampler.

use anyhow::Result;
use tapetum_kernels::{Activation, Backend, Finish, Matrix, Weights};

use super::config::MlpConfig;
use super::linear::{Linear, LinearPlan, Source};
use super::share::Rank;
use crate::checkpoint::Loader;

/// How an MLP differs from its stored layers.
#[derive(Clone, Copy)]
pub struct MlpOptions<'a> {
    /// The rank whose columns of the hidden layer are loaded.
    pub rank: Rank,
    /// A factor for each output.
    pub scales: Option<&'a [f32]>,
    pub lora_rank: Option<usize>,
    pub is_clipped: bool,
}

impl MlpOptions<'_> {
    pub const AS_STORED: Self = Self {
        rank: Rank::ALONE,
        scales: None,
        lora_rank: None,
        is_clipped: false,
    };
}

pub struct Mlp {
    pub(super) up: Linear,
    pub(super) down: Linear,
    pub(super) activation: Activation,
}

impl Mlp {
    pub fn load(
        loader: &Loader<'_>,
        config: MlpConfig,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        Self::load_with(loader, config, inputs, outputs, MlpOptions::AS_STORED)
    }

    pub fn load_with(
        loader: &Loader<'_>,
        config: MlpConfig,
        inputs: usize,
        outputs: usize,
        options: MlpOptions<'_>,
    ) -> Result<Self> {
        let MlpConfig { names, width, .. } = config;
        let rank = options.rank;
        let columns = rank.mlp_columns(width)?;

        // Where one tensor holds both, the rows of the up projection follow those of the gate.
        let up_offset = if names.gate == Some(names.up) {
            width
        } else {
            0
        };
        let stored_rows = up_offset + width;
        let mut up_sources = Vec::new();
        if let Some(gate) = names.gate {
            up_sources.push(Source::new(gate, stored_rows, columns.clone()));
        }
        let up_rows = up_offset + columns.start..up_offset + columns.end;
        up_sources.push(Source::new(names.up, stored_rows, up_rows));
        let up = LinearPlan {
            gated: names.gate.is_some(),
            lora_rank: options.lora_rank,
            is_clipped: options.is_clipped,
            ..LinearPlan::new(&up_sources, inputs, config.bias)
        };

        let down_sources = [Source::whole(names.down, outputs)];
        let down = LinearPlan {
            columns,
            adds_bias: rank.is_first(),
            scales: options.scales,
            lora_rank: options.lora_rank,
            is_clipped: options.is_clipped,
            ..LinearPlan::new(&down_sources, width, config.bias)
        };
        Ok(Self {
            up: up.load(loader)?,
            down: down.load(loader)?,
            activation: config.activation,
        })
    }

    /// Runs an MLP that has neither a LoRA nor bounds. `wide` takes the hidden layer.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        input: &Matrix,
        wide: &mut Matrix,
        finish: Finish,
        out: &mut Matrix,
    ) {
        let activate = Finish::Activate(self.activation);
        backend.linear(input, self.up.plain(), activate, wide);
        backend.linear(wide, self.down.plain(), finish, out);
    }

    /// Returns the up and the down projection of an MLP that has neither a LoRA nor bounds.
    pub(super) fn into_weights(self) -> (Weights, Weights) {
        match (self.up, self.down) {
            (Linear::Plain(up), Linear::Plain(down)) => (up, down),
            _ => panic!("a layer of the MLP is more than one product"),
        }
    }

    /// Returns the multiply-adds for one row.
    pub fn cost(&self) -> usize {
        self.up.cost() + self.down.cost()
    }
}
