//! One rank's share of a gated short convolution, which LFM2 has in place of most of its attention.

use anyhow::Result;
use tapetum_kernels::{Backend, Columns, Convolution, Finish, Matrix, States, Weights};

use super::linear::{Linear, LinearPlan, Source};
use super::share::Rank;
use super::workspace::Workspace;
use crate::checkpoint::Loader;

pub struct GatedConvolution {
    /// It gives the gate before the convolution, and then the one after it.
    gates: Weights,
    input: Weights,
    convolution: Convolution,
}

/// Loads some channels of a depthwise convolution, as a matrix with a row for each tap.
pub fn load_taps(
    scope: &Loader<'_>,
    stored_channels: usize,
    taps: usize,
    channels: &[usize],
) -> Result<Matrix> {
    let by_channel = scope.values("weight", &[stored_channels, 1, taps])?;
    let mut by_tap = Vec::new();
    for tap in 0..taps {
        for channel in channels {
            by_tap.push(by_channel[channel * taps + tap]);
        }
    }
    scope.constant(&by_tap, channels.len())
}

impl GatedConvolution {
    /// Also returns the output projection. The ranks split the channels.
    pub fn load(
        loader: &Loader<'_>,
        width: usize,
        taps: usize,
        rank: Rank,
    ) -> Result<(Self, Linear)> {
        let scope = loader.at("conv");
        let own = rank.mlp_columns(width)?;
        // One tensor has the first gate, the second gate and the input.
        let third = |index: usize| {
            let rows = own.clone().map(|channel| index * width + channel);
            Source::new("in_proj", 3 * width, rows)
        };
        let project =
            |sources: &[Source]| LinearPlan::new(sources, width, false).load_weights(&scope);
        let channels: Vec<usize> = own.clone().collect();
        let layer = Self {
            gates: project(&[third(0), third(1)])?,
            input: project(&[third(2)])?,
            convolution: Convolution {
                weights: load_taps(&scope.at("conv"), width, taps, &channels)?,
                activation: None,
            },
        };
        let sources = [Source::whole("out_proj", width)];
        let out = LinearPlan {
            columns: own,
            adds_bias: rank.is_first(),
            ..LinearPlan::new(&sources, width, false)
        };
        Ok((layer, out.load(&scope)?))
    }

    /// Returns the multiply-adds of its projections for one row.
    pub fn cost(&self) -> usize {
        self.gates.cost() + self.input.cost()
    }

    pub fn state_values(&self) -> usize {
        self.convolution.state_values()
    }

    /// Reads its input from `space.narrow`, and leaves its output there.
    pub fn apply(&self, backend: &dyn Backend, space: &mut Workspace, states: States<'_>) {
        let Workspace {
            narrow, wide, side, ..
        } = space;
        backend.linear(narrow, &self.gates, Finish::Store, wide);
        backend.linear(narrow, &self.input, Finish::Store, side);
        let gate = |first| Columns {
            matrix: wide,
            first,
        };
        backend.multiply(gate(0), None, side);
        let gated = Columns {
            matrix: side,
            first: 0,
        };
        backend.convolve(gated, &self.convolution, states, narrow);
        backend.multiply(gate(side.width()), None, narrow);
    }
}
