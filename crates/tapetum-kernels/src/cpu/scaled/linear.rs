//! One task of a linear layer with scaled weights. It prepares its inputs a pass at a time.

use std::ops::Range;

use super::arithmetic::Arithmetic;
use super::layout::BlockLayout;
use super::product::{ScaledProduct, WIDENED_WORDS};
use crate::cpu::format::strip_width;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::product::{LEFT_STRIDE, MAX_TERMS, STREAMING_ROWS};
use crate::simd::Simd;

/// With many rows, this many words of each are prepared at a time, so that they stay in the
/// second-level cache. With few rows, as many are prepared as there is room for.
const CACHED_WORDS: usize = 400;

/// `prepare(row, terms, out)` writes those terms of one row of the input, as blocks of the left side.
type Prepare<'a> = dyn Fn(&[f32], Range<usize>, &mut [f32]) + 'a;

/// `sums[rows, strips * strip_width] = input[rows, width] * those strips`
pub struct ScaledLinear<'a> {
    pub input: &'a [f32],
    pub width: usize,
    /// All the strips of the layer.
    pub right: &'a [f32],
    pub strips: Range<usize>,
    /// Room for the prepared inputs, with [`LEFT_STRIDE`] values for each row.
    pub left: &'a mut [f32],
    /// The sums, and after them room for [`WIDENED_WORDS`].
    pub sums: &'a mut [f32],
    /// The caller's outputs, which are prefetched during the last pass.
    pub outputs: Upcoming,
}

impl ScaledLinear<'_> {
    /// The sum has `steps` steps.
    pub fn run<S: Simd, A: Arithmetic>(
        self,
        simd: S,
        layout: BlockLayout,
        steps: usize,
        prepare: &Prepare<'_>,
    ) {
        let width = self.width;
        let rows = self.input.len() / width;
        let strip_stride = layout.right_length::<S, A>(steps);
        let right = &self.right[self.strips.start * strip_stride..];
        let sums_stride = self.strips.len() * strip_width::<S>();
        let (sums, widened) = self.sums.split_at_mut(rows * sums_stride);
        let pass_words = if rows > STREAMING_ROWS {
            CACHED_WORDS
        } else {
            MAX_TERMS
        };
        let pass_steps = pass_words / layout.left_length(layout.steps) * layout.steps;

        for first in (0..steps).step_by(pass_steps) {
            let end = steps.min(first + pass_steps);
            let inputs = self.input.chunks(width);
            for (row, left) in inputs.zip(self.left.chunks_mut(LEFT_STRIDE)) {
                prepare(row, first * A::TERMS..end * A::TERMS, left);
            }
            let next_column = end * A::TERMS;
            let upcoming = if next_column < width {
                let next_terms = (pass_steps * A::TERMS).min(width - next_column);
                Upcoming::rows(&self.input[next_column], rows, width, next_terms)
            } else {
                self.outputs
            };
            let product = ScaledProduct {
                rows,
                strips: self.strips.len(),
                steps: end - first,
                layout,
                left: self.left,
                right: &right[layout.right_length::<S, A>(first)..],
                strip_stride,
                sums,
                sums_stride,
                carry: first > 0,
                widened: &mut widened[..WIDENED_WORDS],
                upcoming,
            };
            product.run::<S, A>(simd);
        }
    }
}
