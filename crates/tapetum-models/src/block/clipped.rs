//! Linear layers whose inputs and outputs are clamped to stored bounds, as in Gemma 4's smaller towers.

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Bounds, ClampedLinear, Finish, Matrix, Weights};

use super::workspace::LinearSpace;
use crate::checkpoint::Loader;

/// Layers that read one input, and whose outputs lie side by side.
#[derive(Default)]
pub struct Clipped {
    parts: Vec<ClampedLinear>,
    outputs: usize,
}

/// `side` is "input" or "output".
fn load_bounds(scope: &Loader<'_>, side: &str) -> Result<Bounds> {
    let min = scope.values(&format!("{side}_min"), &[])?[0];
    let max = scope.values(&format!("{side}_max"), &[])?[0];
    ensure!(
        min <= max,
        "a layer's {side}_min is {min}, which is above its {side}_max of {max}"
    );
    Ok(Bounds { min, max })
}

impl Clipped {
    /// Adds a layer of `outputs` outputs, whose bounds are stored in `scope`.
    pub fn push(&mut self, scope: &Loader<'_>, weights: Weights, outputs: usize) -> Result<()> {
        self.parts.push(ClampedLinear {
            input_bounds: load_bounds(scope, "input")?,
            weights,
            output_bounds: load_bounds(scope, "output")?,
            first_column: self.outputs,
        });
        self.outputs += outputs;
        Ok(())
    }

    pub fn cost(&self) -> usize {
        self.parts.iter().map(|part| part.weights.cost()).sum()
    }

    /// With an activation, the first of two layers is the gate of the second.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        input: &Matrix,
        finish: Finish,
        space: &mut LinearSpace,
        out: &mut Matrix,
    ) {
        let joined = match finish {
            Finish::Store => &mut *out,
            Finish::Activate(_) => &mut space.gate_and_up,
            Finish::Add => {
                panic!("a clipped layer's output goes through a norm before it is added")
            }
        };
        joined.reshape(input.rows(), self.outputs);
        for part in &self.parts {
            backend.clamped_linear(input, part, &mut space.clamps, joined);
        }
        if let Finish::Activate(activation) = finish {
            backend.gate(&space.gate_and_up, activation, out);
        }
    }
}
