//! Finds the factor of each channel: its root mean square over the columns of the right side.

use crate::simd::Simd;

/// A channel that is zero everywhere gets this factor, which has a finite inverse.
const SMALLEST_FACTOR: f32 = 1e-15;

/// Adds the squares of one column's terms to `squares`. The column is first divided by its mean
/// magnitude, so that a few large columns do not decide the factors for all the others.
#[inline(always)]
pub fn add_squares<S: Simd>(simd: S, column: &[f32], squares: &mut [f32]) {
    let mut total = simd.splat(0.0);
    for terms in column.chunks(S::LANES) {
        total = simd.add(total, simd.abs(simd.read(terms, 0.0)));
    }
    let mean = simd.sum(total) / column.len() as f32;
    // A column of zeros says nothing, and one with a NaN must spoil only its own output.
    if !mean.is_normal() {
        return;
    }
    let inverse = simd.splat(mean.recip());
    for (terms, squares) in column.chunks(S::LANES).zip(squares.chunks_mut(S::LANES)) {
        let relative = simd.mul(simd.read(terms, 0.0), inverse);
        let sums = simd.mul_add(relative, relative, simd.read(squares, 0.0));
        simd.write(squares, sums);
    }
}

/// Turns the sums of `columns` columns' squares into factors, and writes their inverses.
#[inline(always)]
pub fn finish(squares: &mut [f32], columns: usize, inverses: &mut [f32]) {
    for (value, inverse) in squares.iter_mut().zip(inverses) {
        *value = (*value / columns as f32).sqrt().max(SMALLEST_FACTOR);
        *inverse = value.recip();
    }
}
