//! Rounds blocks of terms to 16-bit integers whose products cannot overflow a 32-bit sum.

use crate::cpu::format::strip_width;
use crate::cpu::scaled::{BlockLayout, LEFT_HEADER};
use crate::simd::Simd;

/// The number of terms that share a scale.
pub const BLOCK_TERMS: usize = 128;
pub const LAYOUT: BlockLayout = BlockLayout {
    steps: BLOCK_TERMS / 2,
    has_zeros: false,
};
/// The length of a whole block of the left side.
pub const LEFT_BLOCK: usize = LEFT_HEADER + LAYOUT.steps;

/// Bounds on the magnitudes of a block's integers.
#[derive(Clone, Copy)]
pub struct Limits {
    pub each: f32,
    pub together: f32,
}

pub const RIGHT: Limits = Limits {
    each: 4095.0,
    together: f32::INFINITY,
};
/// A block's sum is at most 4,095 times the sum of the left side's magnitudes, to which rounding
/// adds at most 64. So even a flat block gets 12 bits, and one with an outlier nearly 15. Crossed
/// words need a term of each side to fit 16 bits together.
pub const LEFT: Limits = Limits {
    each: i16::MAX as f32 - RIGHT.each,
    together: 524_000.0,
};
const _: () = assert!((LEFT.together as f64 + 128.0) * (RIGHT.each as f64) < i32::MAX as f64);

impl Limits {
    /// The value of one integer step, for terms with this largest magnitude and this sum of
    /// magnitudes. A NaN in the sum reaches the result.
    #[inline(always)]
    pub fn scale(self, largest: f32, total: f32) -> f32 {
        // This keeps the inverse finite when the terms are all zero.
        const SMALLEST: f32 = 1e-37;
        let for_each = largest * self.each.recip() + SMALLEST;
        let together = total * self.together.recip();
        if for_each > together {
            for_each
        } else {
            together
        }
    }
}

/// Rounds up to a block of `values` times `factors`, where each value first goes through `change`.
/// It writes a word for each two terms, in whole vectors, and returns the scale.
#[inline(always)]
pub fn round_block<S: Simd>(
    simd: S,
    [values, factors]: [&[f32]; 2],
    change: impl Fn(S::Vector) -> S::Vector + Copy,
    limits: Limits,
    out: &mut [f32],
) -> f32 {
    // A whole block has a constant length, so that its loops are unrolled.
    match (values.get(..BLOCK_TERMS), factors.get(..BLOCK_TERMS)) {
        (Some(values), Some(factors)) => round_terms(simd, [values, factors], change, limits, out),
        _ => round_terms(simd, [values, factors], change, limits, out),
    }
}

#[inline(always)]
fn round_terms<S: Simd>(
    simd: S,
    [values, factors]: [&[f32]; 2],
    change: impl Fn(S::Vector) -> S::Vector,
    limits: Limits,
    out: &mut [f32],
) -> f32 {
    let mut terms = [0.0; BLOCK_TERMS];
    let mut largest = simd.splat(0.0);
    let mut total = simd.splat(0.0);
    for first in (0..values.len()).step_by(S::LANES) {
        let value = change(simd.read(&values[first..], 0.0));
        // The padding's factor is zero, whatever `change` has made of its value.
        let term = simd.mul(value, simd.read(&factors[first..values.len()], 0.0));
        simd.write(&mut terms[first..], term);
        largest = simd.max(largest, simd.abs(term));
        total = simd.add(total, simd.abs(term));
    }
    let scale = limits.scale(simd.largest(largest), simd.sum(total));
    let padded = values.len().next_multiple_of(strip_width::<S>());
    write_words(simd, &terms[..padded], scale, out);
    scale
}

/// Divides whole strips of terms by `scale`, and writes them as pairs of integers.
#[inline(always)]
pub fn write_words<S: Simd>(simd: S, terms: &[f32], scale: f32, out: &mut [f32]) {
    let inverse = simd.splat(scale.recip());
    let out = out[..terms.len() / 2].chunks_exact_mut(S::LANES);
    for (out, terms) in out.zip(terms.chunks_exact(strip_width::<S>())) {
        let first = simd.mul(simd.read(terms, 0.0), inverse);
        let second = simd.mul(simd.read(&terms[S::LANES..], 0.0), inverse);
        simd.write(out, simd.round_to_words(first, second));
    }
}

/// Writes `values` times `factors` as blocks of the left side. Each value first goes through
/// `change`. `out` needs room for whole blocks.
#[inline(always)]
pub fn prepare_row<S: Simd>(
    simd: S,
    [values, factors]: [&[f32]; 2],
    change: impl Fn(S::Vector) -> S::Vector + Copy,
    out: &mut [f32],
) {
    let blocks = values.chunks(BLOCK_TERMS).zip(factors.chunks(BLOCK_TERMS));
    for (block, out) in blocks.zip(out.chunks_exact_mut(LEFT_BLOCK)) {
        out[0] = round_block(simd, block.into(), change, LEFT, &mut out[LEFT_HEADER..]);
    }
}
