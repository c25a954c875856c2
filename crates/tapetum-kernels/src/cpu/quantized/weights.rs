//! Packing quantized weights into strips, and reading single rows back for embedding tables.

use super::kind::{Kind, with_arithmetic};
use crate::blocks::{Blocks, PADDING};
use crate::cpu::format::strip_width;
use crate::cpu::memory::{Arena, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::scaled::BlockLayout;
use crate::cpu::scaled::arithmetic::Arithmetic;
use crate::cpu::weights::{Column, Encoding, Packed, for_each_strip};
use crate::simd::Simd;
use crate::{Error, Scale};

#[inline(always)]
pub fn block_layout<A: Arithmetic>(blocks: &Blocks) -> BlockLayout {
    BlockLayout {
        steps: blocks.size / A::TERMS,
        has_zeros: true,
    }
}

/// The length of one block of a strip, in 32-bit words.
fn block_length<S: Simd, A: Arithmetic>(blocks: &Blocks) -> usize {
    let layout = block_layout::<A>(blocks);
    layout.right_length::<S, A>(layout.steps)
}

/// What is taken from each code and from its zero point, for an instruction that reads the codes as
/// signed.
const fn code_offset<S: Simd, A: Arithmetic>() -> u8 {
    if S::SIGNED_BYTE_CODES && A::TERMS == 4 {
        128
    } else {
        0
    }
}

pub fn pack<S: Simd>(
    pool: &Pool,
    arena: &Arena,
    columns: &[Option<Column<'_>>],
    blocks: Blocks,
    kind: Kind,
) -> Result<Packed, Error> {
    let width = strip_width::<S>();
    let length = blocks.groups.len() * with_arithmetic!(kind, |A| block_length::<S, A>(&blocks));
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
                let codes = blocks.arrange(codes);
                with_arithmetic!(kind, |A| write_column::<S, A>(
                    &blocks, &codes, scales, column, strip
                ));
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
    let offset = code_offset::<S, A>();
    let header = block_layout::<A>(blocks).header::<S>();
    let sources = codes.chunks(blocks.size).zip(&blocks.groups);
    for (block, (codes, &group)) in strip.chunks_mut(block_length::<S, A>(blocks)).zip(sources) {
        let scale = scales[group as usize];
        block[column] = scale.factor.to_bits();
        // The zeros of the first vector's columns are the low halves of their words.
        let zero_shift = if column < S::LANES { 16 } else { 0 };
        let zero = scale.zero - f32::from(offset);
        block[width + column % S::LANES] |= zero.to_bits() >> zero_shift;

        let word_rows = block[header..].chunks_mut(width);
        for (words, codes) in word_rows.zip(codes.chunks_exact(codes_per_word)) {
            words[column] = (0..codes_per_word)
                .map(|term| u32::from(codes[term].wrapping_sub(offset)) << A::shift(term))
                .sum();
        }
    }
}

/// Writes one output's weights, times `scale`.
pub fn read_row<S: Simd>(
    packed: &Packed,
    blocks: &Blocks,
    kind: Kind,
    row: usize,
    scale: f32,
    out: &mut [f32],
) {
    with_arithmetic!(kind, |A| read_column::<S, A>(
        packed, blocks, row, scale, out
    ));
}

fn read_column<S: Simd, A: Arithmetic>(
    packed: &Packed,
    blocks: &Blocks,
    row: usize,
    scale: f32,
    out: &mut [f32],
) {
    let width = strip_width::<S>();
    let length = block_length::<S, A>(blocks);
    let header = block_layout::<A>(blocks).header::<S>();
    let offset = code_offset::<S, A>();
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
        let word = block[header + term_in_block / codes_per_word * width + column];
        let code = (word >> A::shift(term_in_block % codes_per_word) & ((1 << A::BITS) - 1)) as u8;
        let value = blocks.code.value(code.wrapping_add(offset));
        let zero = f32::from_bits(zero_bits) + f32::from(offset);
        out[target as usize] = (value - zero) * factor * scale;
    }
}
