//! The MLP of a block, a connector or a resampler.

use anyhow::{Result, ensure};
use tapetum_kernels::{Activation, Backend, Finish, Matrix};

use super::layer::{Layer, LayerPlan, Source};
use super::{MlpConfig, Rank};
use crate::checkpoint::Loader;

pub struct Mlp {
    pub(super) up: Layer,
    pub(super) down: Layer,
    pub(super) activation: Activation,
}

impl Mlp {
    pub fn load(
        loader: &Loader<'_>,
        config: MlpConfig,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        Self::load_share(loader, config, (inputs, outputs), Rank::ALONE, None, None)
    }

    /// Each output is multiplied by its scale.
    pub fn load_scaled(
        loader: &Loader<'_>,
        config: MlpConfig,
        inputs: usize,
        scales: &[f32],
    ) -> Result<Self> {
        Self::load_share(
            loader,
            config,
            (inputs, scales.len()),
            Rank::ALONE,
            Some(scales),
            None,
        )
    }

    pub(super) fn load_share(
        loader: &Loader<'_>,
        MlpConfig {
            names,
            width,
            activation,
            bias,
        }: MlpConfig,
        (inputs, outputs): (usize, usize),
        rank: Rank,
        scales: Option<&[f32]>,
        picture_rank: Option<usize>,
    ) -> Result<Self> {
        ensure!(
            width >= rank.count,
            "an MLP of {width} columns cannot be split among {} ranks",
            rank.count
        );
        let (columns, skipped) = (
            rank.columns(width),
            if names.gate == Some(names.up) {
                width
            } else {
                0
            },
        );
        let source = |name, first: usize| {
            Source::new(
                name,
                skipped + width,
                first + columns.start..first + columns.end,
            )
        };
        let up: Vec<Source> = names
            .gate
            .map(|gate| source(gate, 0))
            .into_iter()
            .chain([source(names.up, skipped)])
            .collect();
        let down = [Source::new(names.down, outputs, 0..outputs)];
        Ok(Self {
            up: LayerPlan {
                gated: names.gate.is_some(),
                picture_rank,
                ..LayerPlan::new(&up, inputs, bias)
            }
            .load(loader)?,
            down: LayerPlan {
                columns,
                adds_bias: rank.is_first(),
                scales,
                picture_rank,
                ..LayerPlan::new(&down, width, bias)
            }
            .load(loader)?,
            activation,
        })
    }

    pub fn apply(
        &self,
        backend: &dyn Backend,
        input: &Matrix,
        wide: &mut Matrix,
        finish: Finish,
        out: &mut Matrix,
    ) {
        backend.linear(
            input,
            &self.up.weights,
            Finish::Activate(self.activation),
            wide,
        );
        backend.linear(wide, &self.down.weights, finish, out);
    }

    /// Multiply-adds for one row.
    pub fn cost(&self) -> usize {
        self.up.weights.cost() + self.down.weights.cost()
    }
}
