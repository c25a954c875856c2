//! One rank's share of a mixture of experts. Each expert is split among the ranks as an MLP is.

use anyhow::Result;
use tapetum_kernels::{Backend, Finish, Mixture, MixtureSpace, Tensor, Weights};

use super::config::{BlockConfig, ExpertsConfig, MlpConfig, MlpNames};
use super::linear::Linear;
use super::mlp::{Mlp, MlpOptions};
use super::share::Rank;
use super::workspace::{ExpertSpace, Workspace};
use crate::checkpoint::{Loader, StackEntry};

const EXPERT_NAMES: MlpNames = MlpNames::gated("gate_proj", "up_proj", "down_proj");
/// Where the experts are stacked, these two tensors hold all of them.
const STACKED_UP: &str = "gate_up_proj";
const STACKED_DOWN: &str = "down_proj";

pub struct Experts {
    /// Its last output is the gate of the shared expert, if there is one.
    router: Weights,
    mixture: Mixture,
}

/// Reads experts from two tensors that have them along their first axis.
struct Stacks<'a> {
    scope: &'a Loader<'a>,
    count: usize,
    /// Whether an expert is stored as `[inputs, outputs]`, as Qwen3-VL publishes it.
    is_transposed: bool,
}

impl<'a> Stacks<'a> {
    /// One of the two tensors may be square, but never both.
    fn open(scope: &'a Loader<'a>, count: usize, width: usize, inner: usize) -> Result<Self> {
        let is_flipped = |name, outputs, inputs| -> Result<bool> {
            let shape = scope.stored_shape(name)?;
            Ok(outputs != inputs && shape == Some(&[count, inputs, outputs]))
        };
        Ok(Self {
            scope,
            count,
            is_transposed: is_flipped(STACKED_UP, 2 * inner, width)?
                || is_flipped(STACKED_DOWN, width, inner)?,
        })
    }

    fn read(&self, name: &str, expert: usize, outputs: usize, inputs: usize) -> Result<Tensor> {
        let entry = StackEntry {
            index: expert,
            count: self.count,
            outputs,
            inputs,
            is_transposed: self.is_transposed,
        };
        self.scope.stacked(name, entry)
    }

    fn load(&self, expert: usize, mlp: MlpConfig, width: usize, rank: Rank) -> Result<Mlp> {
        let inner = mlp.width;
        let columns = rank.mlp_columns(inner)?;
        let gate_and_up = self.read(STACKED_UP, expert, 2 * inner, width)?;
        let gate = gate_and_up.select_rows(columns.clone());
        let up = gate_and_up.select_rows(inner + columns.start..inner + columns.end);
        let down = self.read(STACKED_DOWN, expert, width, inner)?;
        let down = down.select(0..width, columns);
        Ok(Mlp {
            up: Linear::Plain(self.scope.pack_gated(&gate, &up, None)?),
            down: Linear::Plain(self.scope.pack(&down, None)?),
            activation: mlp.activation,
        })
    }
}

/// Rounding its weights would change which experts are chosen, so it is never quantized here.
fn load_router(scope: &Loader<'_>, config: &ExpertsConfig, width: usize) -> Result<Weights> {
    let mut layers = vec![(config.names.router, config.count)];
    if config.shared_width.is_some() {
        layers.push(("mlp.shared_expert_gate", 1));
    }
    scope.quantizing(None).fused(&layers, width, false)
}

impl Experts {
    pub fn load(
        loader: &Loader<'_>,
        block: &BlockConfig,
        config: ExpertsConfig,
        rank: Rank,
    ) -> Result<Self> {
        let width = block.width;
        let mlp = MlpConfig {
            names: EXPERT_NAMES,
            width: config.width,
            activation: block.mlp.activation,
            bias: false,
        };
        let options = MlpOptions {
            rank,
            ..MlpOptions::AS_STORED
        };
        let load_alone =
            |scope: &Loader<'_>, mlp| Mlp::load_with(scope, mlp, width, width, options);

        let routed = loader.at(config.names.experts);
        let mut experts = Vec::new();
        if routed.has(STACKED_UP) {
            let stacks = Stacks::open(&routed, config.count, width, config.width)?;
            for expert in 0..config.count {
                experts.push(stacks.load(expert, mlp, width, rank)?);
            }
        } else {
            for expert in 0..config.count {
                experts.push(load_alone(&routed.at(expert), mlp)?);
            }
        }
        if let Some(width) = config.shared_width {
            experts.push(load_alone(
                &loader.at("mlp.shared_expert"),
                MlpConfig { width, ..mlp },
            )?);
        }
        let (ups, downs) = experts.into_iter().map(Mlp::into_weights).unzip();
        let scales = match config.names.scales {
            Some(name) => loader.values(name, &[config.count])?,
            None => vec![1.0; config.count],
        };
        Ok(Self {
            router: load_router(loader, &config, width)?,
            mixture: Mixture {
                router: config.router(),
                scales: loader.constant(&scales, config.count)?,
                up: loader.stack(ups)?,
                down: loader.stack(downs)?,
                activation: mlp.activation,
            },
        })
    }

    /// Returns the multiply-adds for one row, which count only the experts that it uses.
    pub fn cost(&self) -> usize {
        self.router.cost() + self.mixture.cost()
    }

    /// Reads its input from `space.narrow`. `finish` says whether the result is added to the residual stream, or
    /// replaces it.
    pub fn apply(&self, backend: &dyn Backend, space: &mut Workspace, finish: Finish) {
        self.score(backend, space);
        self.compute(backend, space);
        if finish == Finish::Add {
            backend.add(&space.experts.result, &mut space.hidden);
        } else {
            let rows: Vec<u32> = (0..space.hidden.rows() as u32).collect();
            backend.gather_rows(&space.experts.result, &rows, &mut space.hidden);
        }
    }

    /// Leaves the router's logits for the rows of `space.narrow` in `space.scores`.
    pub fn score(&self, backend: &dyn Backend, space: &mut Workspace) {
        backend.linear(
            &space.narrow,
            &self.router,
            Finish::Store,
            &mut space.scores,
        );
    }

    /// Takes the rows of `space.narrow` through the experts that those logits choose, and leaves the weighted sums in
    /// `space.experts.result`.
    pub fn compute(&self, backend: &dyn Backend, space: &mut Workspace) {
        let ExpertSpace { result, outputs } = &mut space.experts;
        let work = MixtureSpace {
            hidden: &mut space.wide,
            outputs,
        };
        backend.mix_experts(&space.narrow, &space.scores, &self.mixture, work, result);
    }
}
