//! Winograd's inner product, which trades half of the multiplications of words for additions.
//!
//! For two steps of a row, `x0` and `x1`, and of a column, `y0` and `y1`:
//!
//! ```text
//! x0 y0 + x1 y1 = (x0 + y1) (x1 + y0) - x0 x1 - y0 y1
//! ```
//!
//! The last two are the row's and the column's *own products*, which are summed once for all the
//! tiles. Sums that wrap around on the way still end exact, so the bits are those of plain words.
//! An input plus a code must fit 16 bits.

use super::arithmetic::{Arithmetic, Words};
use super::layout::{BlockLayout, LEFT_HEADER};
use super::tile::ROUND_STEPS;
use crate::cpu::format::strip_width;
use crate::cpu::product::LEFT_STRIDE;
use crate::simd::{MAX_LANES, Simd};

/// In a shorter block, the own products cost more than crossing saves.
pub const MIN_BLOCK_STEPS: usize = 16;

/// 16-bit words. The steps of a block's whole rounds are crossed, and any others are plain.
pub struct Crossed;

impl Arithmetic for Crossed {
    type Unpacked = Self;
    const BITS: usize = 16;
    const TERMS: usize = 2;
    const IS_CROSSED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(_: S, lanes: S::Vector, _: usize) -> S::Vector {
        lanes
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        simd.dot_words(inputs, codes, sums)
    }
}

/// How many steps are crossed in each block of a sum of `steps` steps.
#[inline(always)]
fn crossed_steps(layout: BlockLayout, steps: usize) -> impl Iterator<Item = usize> {
    let firsts = (0..steps).step_by(layout.steps);
    firsts.map(move |first| layout.steps.min(steps - first) / ROUND_STEPS * ROUND_STEPS)
}

/// Completes the header of each block of the rows in `left`.
pub fn note_row_products<S: Simd>(
    simd: S,
    layout: BlockLayout,
    [rows, steps]: [usize; 2],
    left: &mut [f32],
) {
    simd.enter(
        #[inline(always)]
        || {
            for row in left.chunks_mut(LEFT_STRIDE).take(rows) {
                let blocks = row.chunks_mut(layout.left_length(layout.steps));
                for (steps, block) in crossed_steps(layout, steps).zip(blocks) {
                    let sum = sum_neighbours(simd, &block[LEFT_HEADER..], steps);
                    block[LEFT_HEADER - 1] = f32::from_bits(sum.wrapping_neg());
                }
            }
        },
    );
}

/// The sum of the products of each even step with the next, over the first `steps` of `words`.
#[inline(always)]
fn sum_neighbours<S: Simd>(simd: S, words: &[f32], steps: usize) -> u32 {
    let mut sums = simd.splat(0.0);
    for first in (0..steps).step_by(S::LANES) {
        let even = simd.read(&words[first..steps], 0.0);
        let odd = simd.read(&words[first + 1..], 0.0);
        sums = simd.dot_words(even, odd, sums);
    }
    let mut lanes = [0.0; MAX_LANES];
    simd.write(&mut lanes, sums);
    let even_lanes = (0..S::LANES / 2).map(|pair| lanes[2 * pair].to_bits());
    even_lanes.fold(0, u32::wrapping_add)
}

/// Writes each column's own products for each block of the first `steps` steps of a strip.
pub fn sum_column_products<S: Simd>(
    simd: S,
    layout: BlockLayout,
    steps: usize,
    strip: &[f32],
    out: &mut [f32],
) {
    let width = strip_width::<S>();
    let blocks = strip.chunks(layout.right_length::<S, Words<16>>(layout.steps));
    simd.enter(
        #[inline(always)]
        || {
            for (index, (steps, block)) in crossed_steps(layout, steps).zip(blocks).enumerate() {
                let codes = &block[layout.header::<S>()..][..steps * width];
                let mut sums = [simd.splat(0.0); 2];
                for pair in codes.chunks_exact(2 * width) {
                    for (half, sum) in sums.iter_mut().enumerate() {
                        let first = simd.read(&pair[half * S::LANES..], 0.0);
                        let second = simd.read(&pair[width + half * S::LANES..], 0.0);
                        *sum = simd.dot_words(first, second, *sum);
                    }
                }
                let out = &mut out[index * width..][..width];
                simd.write(out, sums[0]);
                simd.write(&mut out[S::LANES..], sums[1]);
            }
        },
    );
}
