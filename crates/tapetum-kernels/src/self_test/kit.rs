//! Inputs and outputs for checks of a backend.

use crate::{Backend, DType, Error, Matrix, Tensor};

/// Values in (-1, 1) that `dtype` holds exactly.
pub fn noise(seed: u64, count: usize, dtype: DType) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let values: Vec<f32> = (0..count).map(|_| 2.0 * random.f32() - 1.0).collect();
    Tensor::from_f32(dtype, &values, 1).to_f32()
}

/// Moves values between the host and a backend's matrices. It panics if memory runs out.
pub trait Kit {
    fn backend(&self) -> &dyn Backend;

    fn reserve(&self, capacity: usize) -> Result<Matrix, Error> {
        self.backend().matrix(capacity)
    }

    fn matrix(&self, values: &[f32], width: usize) -> Matrix {
        let mut matrix = self
            .reserve(values.len())
            .unwrap_or_else(|error| panic!("{error}"));
        self.backend().upload(values, width, &mut matrix);
        matrix
    }

    /// A matrix that is filled with NaN, so that an output which is never written shows.
    fn output(&self, count: usize) -> Matrix {
        self.matrix(&vec![f32::NAN; count], 1)
    }

    fn read(&self, matrix: &Matrix) -> Vec<f32> {
        let mut values = Vec::new();
        self.backend().download(matrix, &mut values);
        values
    }
}
