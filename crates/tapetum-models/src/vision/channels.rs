//! Reorders the inputs of a stored kernel, whose channels come first or last, to suit the rows that it multiplies.

use tapetum_kernels::Tensor;

/// Turns each row from `[channels, places]` into `[places, channels]`.
pub fn to_channels_last(kernel: &Tensor, channels: usize) -> Tensor {
    transpose_each_row(kernel, channels)
}

/// Turns each row from `[places, channels]` into `[channels, places]`.
pub fn to_channels_first(kernel: &Tensor, channels: usize) -> Tensor {
    transpose_each_row(kernel, kernel.width() / channels)
}

/// Each row of `kernel` is a matrix that has `height` rows of its own.
fn transpose_each_row(kernel: &Tensor, height: usize) -> Tensor {
    let columns = kernel.width() / height;
    let mut values = Vec::with_capacity(kernel.rows() * kernel.width());
    for row in kernel.to_f32().chunks(kernel.width()) {
        for column in 0..columns {
            values.extend(row[column..].iter().step_by(columns));
        }
    }
    Tensor::from_f32(kernel.dtype(), &values, kernel.width())
}
