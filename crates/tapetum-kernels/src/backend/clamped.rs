//! Linear layers whose inputs and outputs are clamped, as in Gemma 4's smaller towers.

use crate::handles::{Matrix, Weights};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub min: f32,
    pub max: f32,
}

pub struct ClampedLinear {
    pub input_bounds: Bounds,
    /// They are not gated.
    pub weights: Weights,
    pub output_bounds: Bounds,
    /// Its outputs go to the columns from this one on, beside those of other layers.
    pub first_column: usize,
}

/// Room for a backend that clamps in passes of its own.
pub struct ClampSpace {
    pub inputs: Matrix,
    pub outputs: Matrix,
}
