//! One rank's share of a Gated DeltaNet, the recurrent layer that Qwen3.5 has in place of most of its attention.

use std::ops::Range;

use anyhow::Result;
use tapetum_kernels::{
    Activation, Backend, Columns, Convolution, DeltaHeads, DeltaRule, Finish, Heads, Matrix, Norm,
    States, Weights,
};

use super::config::{BlockConfig, DeltaNetConfig};
use super::convolution::load_taps;
use super::linear::{Linear, LinearPlan, Source};
use super::norm::NormConfig;
use super::share::Rank;
use super::workspace::Workspace;
use crate::checkpoint::Loader;

pub struct DeltaNet {
    /// It gives the queries, the keys, the values, and then the gate of the output.
    projection: Weights,
    /// It gives the two gates of the rule.
    rule_gates: Weights,
    convolution: Convolution,
    rule: DeltaRule,
    output_norm: Norm,
    output_gate: Activation,
}

/// The heads that one rank computes.
struct Share {
    key: Range<usize>,
    value: Range<usize>,
    is_duplicate: bool,
}

impl Share {
    /// Value heads share a key head as attention's query heads do, so they are split in the same way.
    fn of(rank: Rank, heads: DeltaHeads) -> Self {
        let share = rank.heads(Heads::new(heads.value, heads.key, heads.key_size));
        Self {
            key: share.key_value,
            value: share.query,
            is_duplicate: share.is_duplicate,
        }
    }

    fn value_columns(&self, heads: DeltaHeads) -> Range<usize> {
        self.value.start * heads.value_size..self.value.end * heads.value_size
    }

    /// Its channels among all the queries, keys and values.
    fn channels(&self, heads: DeltaHeads) -> Vec<usize> {
        let queries = self.key.start * heads.key_size..self.key.end * heads.key_size;
        let keys = queries.clone().map(|query| heads.key_width() + query);
        let values = self.value_columns(heads);
        let values = values.map(|value| 2 * heads.key_width() + value);
        queries.chain(keys).chain(values).collect()
    }
}

fn load_decay(scope: &Loader<'_>, heads: DeltaHeads, own: Range<usize>) -> Result<Matrix> {
    let log_rates = scope.values("A_log", &[heads.value])?;
    let biases = scope.values("dt_bias", &[heads.value])?;
    let mut decay: Vec<f32> = log_rates[own.clone()].iter().map(|log| log.exp()).collect();
    decay.extend(&biases[own.clone()]);
    scope.constant(&decay, own.len())
}

impl DeltaNet {
    /// Also returns the output projection.
    pub fn load(
        loader: &Loader<'_>,
        block: &BlockConfig,
        config: DeltaNetConfig,
        rank: Rank,
    ) -> Result<(Self, Linear)> {
        let scope = loader.at("linear_attn");
        let heads = config.heads;
        let share = Share::of(rank, heads);
        let channels = share.channels(heads);

        let sources = [
            Source::new("in_proj_qkv", heads.fused_width(), channels.clone()),
            Source::new("in_proj_z", heads.value_width(), share.value_columns(heads)),
        ];
        let projection = LinearPlan::new(&sources, block.width, false).load_weights(&scope)?;
        // The gates are few, and an error in one compounds over the tokens, so they are never quantized here.
        let sources = ["in_proj_b", "in_proj_a"]
            .map(|name| Source::new(name, heads.value, share.value.clone()));
        let rule_gates =
            LinearPlan::new(&sources, block.width, false).load_weights(&scope.quantizing(None))?;

        let sources = [Source::whole("out_proj", block.width)];
        let out = LinearPlan {
            columns: share.value_columns(heads),
            adds_bias: rank.is_first(),
            is_duplicate: share.is_duplicate,
            ..LinearPlan::new(&sources, heads.value_width(), false)
        };
        let rule = DeltaRule {
            heads: DeltaHeads {
                key: share.key.len(),
                value: share.value.len(),
                ..heads
            },
            decay: load_decay(&scope, heads, share.value)?,
        };
        let convolution = Convolution {
            weights: load_taps(
                &scope.at("conv1d"),
                heads.fused_width(),
                config.taps,
                &channels,
            )?,
            activation: Some(config.activation),
        };
        // Unlike the model's other norms, this one stores its weights as they are.
        let norm = NormConfig::rms(block.norm.epsilon);
        let delta_net = Self {
            projection,
            rule_gates,
            convolution,
            rule,
            output_norm: norm.load(&scope, "norm", heads.value_size)?,
            output_gate: config.output_gate,
        };
        Ok((delta_net, out.load(&scope)?))
    }

    /// Returns the multiply-adds for one row. The rule makes three for each value of its state.
    pub fn cost(&self) -> usize {
        self.projection.cost() + self.rule_gates.cost() + 3 * self.rule.heads.state_values()
    }

    /// Returns the size of its part of a slot: the convolution's state, and then the rule's.
    pub fn state_values(&self) -> usize {
        self.convolution.state_values() + self.rule.heads.state_values()
    }

    /// Reads its input from `space.narrow`, and leaves the heads' outputs there.
    pub fn apply(&self, backend: &dyn Backend, space: &mut Workspace, states: States<'_>) {
        let Workspace {
            narrow,
            wide,
            side,
            scores,
            ..
        } = space;
        let heads = self.rule.heads;
        backend.linear(narrow, &self.projection, Finish::Store, wide);
        backend.linear(narrow, &self.rule_gates, Finish::Store, scores);

        let projected = Columns {
            matrix: wide,
            first: 0,
        };
        let convolution_states = States {
            slots: &mut *states.slots,
            ..states
        };
        backend.convolve(projected, &self.convolution, convolution_states, side);

        let gates = Columns {
            matrix: scores,
            first: 0,
        };
        let rule_states = States {
            first: states.first + self.convolution.state_values(),
            ..states
        };
        backend.delta_rule(side, gates, &self.rule, rule_states, narrow);

        backend.norm_heads(narrow, 0..heads.value_width(), &self.output_norm);
        let output_gate = Columns {
            first: heads.fused_width(),
            ..projected
        };
        backend.multiply(output_gate, Some(self.output_gate), narrow);
    }
}
