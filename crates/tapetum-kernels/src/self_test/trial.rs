//! What each check is given: a backend, and the means to make inputs for it and to compare its
//! outputs.

use super::kit::{Kit, noise};
use crate::{Backend, DType, Error, Heads, Matrix, Tensor, Weights};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Each kernel runs once, on a small input, and attention runs with the model's own heads.
    Quick,
    /// The kernels run at awkward sizes too.
    Thorough,
}

/// A check's error says what was wrong.
pub type Outcome = Result<(), String>;

/// One backend under test, with the settings of one round of checks.
pub struct Trial<'a> {
    pub backend: &'a dyn Backend,
    pub depth: Depth,
    pub heads: &'a [Heads],
    /// Whether its matrices are the backend's 16-bit activations.
    pub is_narrow: bool,
}

impl Kit for Trial<'_> {
    fn backend(&self) -> &dyn Backend {
        self.backend
    }

    fn reserve(&self, capacity: usize) -> Result<Matrix, Error> {
        if self.is_narrow {
            self.backend.activations(capacity)
        } else {
            self.backend.matrix(capacity)
        }
    }
}

impl Trial<'_> {
    pub fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights, String> {
        self.backend
            .pack(parts, bias)
            .map_err(|error| error.to_string())
    }

    /// Makes a matrix in f32, whatever the type of the trial's others.
    pub fn exact(&self, values: &[f32], width: usize) -> Matrix {
        let reserved = self.backend.matrix(values.len());
        let mut matrix = reserved.unwrap_or_else(|error| panic!("{error}"));
        self.backend.upload(values, width, &mut matrix);
        matrix
    }

    /// Packs the identity matrix of `[width, width]`.
    pub fn identity(&self, width: usize) -> Result<Weights, String> {
        let mut values = vec![0.0; width * width];
        for index in 0..width {
            values[index * width + index] = 1.0;
        }
        self.pack(&[&Tensor::from_f32(DType::F32, &values, width)], None)
    }

    /// The cases to run: all of them, or only the first `quick` in a quick test.
    pub fn cases<'c, T>(&self, quick: usize, all: &'c [T]) -> &'c [T] {
        if self.depth == Depth::Quick {
            &all[..quick]
        } else {
            all
        }
    }

    pub fn noise(&self, seed: u64, count: usize) -> Vec<f32> {
        noise(seed, count, self.backend.dtype())
    }

    /// The relative error of rounding once to the backend's type.
    pub fn rounding_error(&self) -> f32 {
        match self.backend.dtype() {
            DType::F32 => f32::EPSILON / 2.0,
            DType::Bf16 => 1.0 / 256.0,
            DType::F16 => 1.0 / 2048.0,
        }
    }

    /// The error that rounding to integers adds to a sum of `terms` products of values within (-1, 1).
    /// A weight moves by half a step of 1/4,095, which the channels' factors may double, and the
    /// errors add up at random.
    pub fn integer_error(&self, terms: usize) -> f32 {
        if self.backend.capabilities().rounds_to_integers {
            2.0 / 4095.0 * (terms as f32).sqrt()
        } else {
            0.0
        }
    }

    /// The relative error of writing a value to one of the trial's matrices.
    pub fn storage_error(&self) -> f32 {
        if self.is_narrow {
            self.rounding_error()
        } else {
            0.0
        }
    }

    /// The values as one of the trial's matrices holds them.
    pub fn stored(&self, values: Vec<f32>) -> Vec<f32> {
        if self.is_narrow {
            Tensor::from_f32(self.backend.activation_dtype(), &values, 1).to_f32()
        } else {
            values
        }
    }

    /// The tolerance is absolute up to 1, and relative above. The result's own rounding is allowed
    /// besides.
    pub fn compare(
        &self,
        matrix: &Matrix,
        expected: &[f32],
        tolerance: f32,
        case: impl std::fmt::Debug,
    ) -> Outcome {
        let actual = self.read(matrix);
        let tolerance = tolerance + self.storage_error();
        assert_eq!(actual.len(), expected.len());
        for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            let is_close = (actual - expected).abs() <= tolerance * expected.abs().max(1.0);
            if !is_close {
                let backend = self.backend.describe();
                return Err(format!(
                    "on {backend}, for {case:?}, value {index} is {actual} and not {expected}"
                ));
            }
        }
        Ok(())
    }
}
