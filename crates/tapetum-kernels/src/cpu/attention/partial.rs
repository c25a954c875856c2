//! One query's attention over some of its keys, in the form in which two such results are merged.
//!
//! A *partial* is the weighted sum of the values, in whole strips; then one vector whose lanes add
//! up to the sum of the weights; and then one vector that has the largest score in every lane.
//! Scores are scaled by log2(e), and a key's weight is `exp2(its score - the largest)`.

use crate::cpu::format::strip_width;
use crate::simd::Simd;
use crate::simd::math::exp2;

/// The largest score among no keys. It is finite, so that its difference from itself is defined.
pub const NO_SCORE: f32 = f32::MIN;

/// The number of f32 values in a partial.
pub fn length<S: Simd>(value_strips: usize) -> usize {
    value_strips * strip_width::<S>() + 2 * S::LANES
}

/// Makes it the result over no keys.
#[inline(always)]
pub fn clear<S: Simd>(partial: &mut [f32]) {
    let (sums, largest) = partial.split_at_mut(partial.len() - S::LANES);
    sums.fill(0.0);
    largest.fill(NO_SCORE);
}

/// The largest of the scores in `strips`.
#[inline(always)]
pub fn largest<S: Simd>(simd: S, strips: &[f32]) -> f32 {
    let mut pair = [simd.splat(NO_SCORE); 2];
    for strip in strips.chunks_exact(2 * S::LANES) {
        pair = [
            simd.max(simd.read(strip, 0.0), pair[0]),
            simd.max(simd.read(&strip[S::LANES..], 0.0), pair[1]),
        ];
    }
    simd.largest(simd.max(pair[0], pair[1]))
}

/// Writes the two vectors that follow the sum of the values.
#[inline(always)]
pub fn set_softmax<S: Simd>(simd: S, partial: &mut [f32], totals: S::Vector, largest: f32) {
    let length = partial.len();
    simd.write(&mut partial[length - 2 * S::LANES..], totals);
    simd.write(&mut partial[length - S::LANES..], simd.splat(largest));
}

/// Extends `so_far` over the keys of `next`. If `next` has none, the factors are exactly 1 and 0.
#[inline(always)]
pub fn merge<S: Simd>(simd: S, so_far: &mut [f32], next: &[f32]) {
    let (sums, largest_so_far) = so_far.split_at_mut(so_far.len() - S::LANES);
    let (next_sums, next_largest) = next.split_at(sums.len());
    let old_largest = simd.read(largest_so_far, 0.0);
    let next_largest = simd.read(next_largest, 0.0);
    let largest = simd.max(old_largest, next_largest);
    simd.write(largest_so_far, largest);

    let old_factor = exp2(simd, simd.sub(old_largest, largest));
    let next_factor = exp2(simd, simd.sub(next_largest, largest));
    let next_sums = next_sums.chunks_exact(S::LANES);
    for (sum, next_sum) in sums.chunks_exact_mut(S::LANES).zip(next_sums) {
        let rescaled = simd.mul(simd.read(sum, 0.0), old_factor);
        let merged = simd.mul_add(simd.read(next_sum, 0.0), next_factor, rescaled);
        simd.write(sum, merged);
    }
}

/// Merges each row's partial in `next` into its own in `so_far`. `length` is that of a partial.
pub fn merge_rows<S: Simd>(simd: S, so_far: &mut [f32], next: &[f32], length: usize) {
    simd.enter(
        #[inline(always)]
        || {
            for (so_far, next) in so_far
                .chunks_exact_mut(length)
                .zip(next.chunks_exact(length))
            {
                merge(simd, so_far, next);
            }
        },
    );
}

/// Writes the weighted mean of the values.
#[inline(always)]
pub fn finish<S: Simd>(simd: S, partial: &[f32], out: &mut [f32]) {
    let totals = simd.read(&partial[partial.len() - 2 * S::LANES..], 0.0);
    let factor = simd.sum(totals).recip();
    for (out, sum) in out.iter_mut().zip(partial) {
        // The sign of a zero is all that merging a partial without keys can change. Adding zero
        // makes it positive.
        *out = sum * factor + 0.0;
    }
}
