//! Packing quantized weights into strips, and reading single rows back for embedding tables.
//!
//! A strip is a run of blocks. A block has two vectors of factors, one of zeros (bf16 pairs), and
//! then its codes, of which each 32-bit lane holds several terms of one column.

use super::arithmetic::{Arithmetic, Kind};
use crate::blocks::{Blocks, PADDING};
use crate::cpu::format::strip_width;
use crate::cpu::memory::{Arena, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::weights::{Column, Encoding, Packed, for_each_strip};
use crate::simd::Simd;
use crate::{Error, Scale};

/// The number of vectors before a block's codes: two of factors and one of zeros.
pub const HEADER: usize = 3;

/// The length of one block of a strip, in 32-bit words.
pub fn block_length<S: Simd>(blocks: &Blocks) -> usize {
    HEADER * S::LANES + blocks.size * blocks.code.bits() / 32 * strip_width::<S>()
}

pub fn pack<S: Simd, A: Arithmetic>(
    pool: &Pool,
    arena: &Arena,
    columns: &[Option<Column<'_>>],
    blocks: Blocks,
    kind: Kind,
) -> Result<Packed, Error> {
    let width = strip_width::<S>();
    let length = blocks.groups.len() * block_length::<S>(&blocks);
    let mut values = arena.take(columns.len().div_ceil(width) * length * 4)?;
    let out = Disjoint::new(values.values_mut::<u32>());
    for_each_strip::<S>(pool, columns, |strip, columns, _| {
        // SAFETY: each strip belongs to one task.
        let strip = unsafe { out.part(strip * length, length) };
        for (column, source) in columns.iter().enumerate() {
            if let Some(source) = source
                && let Some(quantized) = source.tensor.quantized()
            {
                let (codes, scales) = quantized.row(source.row);
                write_column::<S, A>(&blocks, &blocks.arrange(codes), scales, column, strip);
            }
        }
    });
    let encoding = Encoding::Codes(blocks, kind);
    Ok(Packed::new::<S>(encoding, values, columns))
}

/// Writes one output's codes, which are in the order of the terms, and its scales to a column of a
/// zeroed strip.
fn write_column<S: Simd, A: Arithmetic>(
    blocks: &Blocks,
    codes: &[u8],
    scales: &[Scale],
    column: usize,
    strip: &mut [u32],
) {
    let width = strip_width::<S>();
    let codes_per_word = 32 / A::BITS;
    let sources = codes.chunks(blocks.size).zip(&blocks.groups);
    for (block, (codes, &group)) in strip.chunks_mut(block_length::<S>(blocks)).zip(sources) {
        let scale = scales[group as usize];
        block[column] = scale.factor.to_bits();
        // The zeros of the first vector's columns are the low halves of their words.
        let zero_shift = if column < S::LANES { 16 } else { 0 };
        block[width + column % S::LANES] |= scale.zero.to_bits() >> zero_shift;

        let word_rows = block[HEADER * S::LANES..].chunks_mut(width);
        for (words, codes) in word_rows.zip(codes.chunks_exact(codes_per_word)) {
            words[column] = (0..codes_per_word)
                .map(|term| u32::from(codes[term]) << A::shift(term))
                .sum();
        }
    }
}

/// Writes one output's weights, times `scale`.
pub fn read_row<S: Simd, A: Arithmetic>(
    packed: &Packed,
    blocks: &Blocks,
    row: usize,
    scale: f32,
    out: &mut [f32],
) {
    let width = strip_width::<S>();
    let length = block_length::<S>(blocks);
    let codes_per_word = 32 / A::BITS;
    let column = row % width;
    let strip = &packed.values.values::<u32>()[row / width * blocks.groups.len() * length..];
    for term in 0..blocks.terms() {
        let target = match &blocks.order {
            Some(order) => order[term],
            None => term as u32,
        };
        if target == PADDING {
            continue;
        }
        let block = &strip[term / blocks.size * length..];
        let term_in_block = term % blocks.size;
        let factor = f32::from_bits(block[column]);
        let zeros = block[width + column % S::LANES];
        let zero_bits = if column < S::LANES {
            zeros << 16
        } else {
            zeros & 0xffff_0000
        };
        let word = block[HEADER * S::LANES + term_in_block / codes_per_word * width + column];
        let code = (word >> A::shift(term_in_block % codes_per_word) & ((1 << A::BITS) - 1)) as u8;
        out[target as usize] =
            (blocks.code.value(code) - f32::from_bits(zero_bits)) * factor * scale;
    }
}
