//! Rounds columns into a strip of the right side.

use super::rounding::{BLOCK_TERMS, LAYOUT, RIGHT, round_block};
use crate::cpu::format::strip_width;
use crate::cpu::scaled::arithmetic::Words;
use crate::cpu::weights::transpose;
use crate::quantized::ROUNDER;
use crate::simd::{MAX_LANES, Simd};

/// The length of a strip whose sum has `terms` terms, in words.
pub fn strip_length<S: Simd>(terms: usize) -> usize {
    LAYOUT.right_length::<S, Words<16>>(terms.div_ceil(2))
}

/// Fills a strip with columns times `inverse_factors`. `read(column, first, out)` gives a column's
/// terms from `first` on.
pub fn fill_strip<S: Simd>(
    simd: S,
    inverse_factors: &[f32],
    read: impl Fn(usize, usize, &mut [f32]),
    scratch: &mut [f32],
    strip: &mut [f32],
) {
    let width = strip_width::<S>();
    let (values, rows) = scratch.split_at_mut(BLOCK_TERMS);
    let blocks = strip.chunks_mut(strip_length::<S>(BLOCK_TERMS));
    for (index, (block, factors)) in blocks.zip(inverse_factors.chunks(BLOCK_TERMS)).enumerate() {
        let (scales, words) = block.split_at_mut(width);
        let values = &mut values[..factors.len()];
        let steps = words.len() / width;
        simd.enter(
            #[inline(always)]
            || {
                for (column, scale) in scales.iter_mut().enumerate() {
                    read(column, index * BLOCK_TERMS, values);
                    // The last vector may reach into the next column's row, which comes later.
                    let row = &mut rows[column * steps..][..steps + MAX_LANES];
                    *scale = round_block(
                        simd,
                        [values, factors],
                        #[inline(always)]
                        |x| x,
                        RIGHT,
                        row,
                    );
                }
            },
        );
        let rows = bytemuck::cast_slice_mut(&mut rows[..2 * words.len()]);
        transpose::<S, u32>(simd, rows, bytemuck::cast_slice_mut(words));
    }
}

/// Fills a strip whose terms are `rows`, and whose columns are theirs from `first_column` on.
pub fn fill_strip_from_rows<S: Simd>(
    simd: S,
    rows: &[&[f32]],
    first_column: usize,
    strip: &mut [f32],
) {
    let width = strip_width::<S>();
    let blocks = strip.chunks_mut(strip_length::<S>(BLOCK_TERMS));
    simd.enter(
        #[inline(always)]
        || {
            for (block, rows) in blocks.zip(rows.chunks(BLOCK_TERMS)) {
                let (scales, words) = block.split_at_mut(width);
                for (half, scales) in scales.chunks_exact_mut(S::LANES).enumerate() {
                    let words = &mut words[half * S::LANES..];
                    round_columns(simd, rows, first_column + half * S::LANES, scales, words);
                }
            }
        },
    );
}

/// Rounds one vector's columns of a block. Each step's words lie a strip's width after the last's.
#[inline(always)]
fn round_columns<S: Simd>(
    simd: S,
    rows: &[&[f32]],
    first_column: usize,
    scales: &mut [f32],
    words: &mut [f32],
) {
    let mut largest = simd.splat(0.0);
    let mut total = simd.splat(0.0);
    for row in rows {
        let magnitudes = simd.abs(simd.read(&row[first_column.min(row.len())..], 0.0));
        largest = simd.max(largest, magnitudes);
        total = simd.add(total, magnitudes);
    }
    let mut totals = [0.0; MAX_LANES];
    simd.write(&mut totals, total);
    simd.write(scales, largest);
    for (scale, total) in scales.iter_mut().zip(totals) {
        *scale = RIGHT.scale(*scale, total);
    }

    let inverses = simd.div(simd.splat(1.0), simd.read(scales, 0.0));
    for (pair, words) in rows.chunks(2).zip(words.chunks_mut(strip_width::<S>())) {
        // Adding the rounder leaves each integer in the low bits of its float.
        let mut rounded = [[ROUNDER; MAX_LANES]; 2];
        for (row, rounded) in pair.iter().zip(&mut rounded) {
            let values = simd.read(&row[first_column.min(row.len())..], 0.0);
            simd.write(rounded, simd.mul_add(values, inverses, simd.splat(ROUNDER)));
        }
        for (lane, word) in words[..S::LANES].iter_mut().enumerate() {
            let low = rounded[0][lane].to_bits() & 0xffff;
            *word = f32::from_bits(rounded[1][lane].to_bits() << 16 | low);
        }
    }
}
