//! Products with quantized weights, which are unpacked in registers and never in memory.
//!
//! A strip is a run of blocks. A block has two vectors of factors, one of zeros (bf16 pairs), and then its codes, of
//! which each 32-bit lane holds several terms of one column.

mod arithmetic;
mod product;

pub use self::arithmetic::Arithmetic;
pub(super) use self::arithmetic::{Bytes, Floats, Fp8, Kind, Words, with_arithmetic};
pub use self::product::accumulate;
use super::format::strip_width;
use super::memory::{Arena, Disjoint};
use super::pool::Pool;
use super::simd::Simd;
use super::weights::{Column, Encoding, Packed};
use crate::Error;
use crate::quantized::{Blocks, PADDING};

/// Vectors before a block's codes.
const HEADER: usize = 3;

/// In 32-bit words.
fn block_length<S: Simd>(blocks: &Blocks) -> usize {
    HEADER * S::LANES + blocks.size * blocks.code.bits() / 32 * strip_width::<S>()
}

pub fn pack<S: Simd, A: Arithmetic>(
    pool: &Pool,
    arena: &Arena,
    columns: &[Column<'_>],
    blocks: Blocks,
    kind: Kind,
) -> Result<Packed, Error> {
    let (width, length) = (
        strip_width::<S>(),
        blocks.groups.len() * block_length::<S>(&blocks),
    );
    let mut values = arena.take(columns.len().div_ceil(width) * length * 4)?;
    let out = Disjoint::new(values.values_mut::<u32>());
    super::weights::for_each_strip::<S>(pool, columns, |strip, columns, _| {
        // SAFETY: each strip belongs to one task.
        let strip = unsafe { out.part(strip * length, length) };
        for (column, source) in columns.iter().enumerate() {
            let Some((codes, scales)) =
                source.and_then(|(tensor, row, _)| Some(tensor.quantized()?.row(row)))
            else {
                continue;
            };
            let codes = blocks.arrange(codes);
            let sources = codes.chunks(blocks.size).zip(&blocks.groups);
            for (block, (codes, &group)) in
                strip.chunks_mut(block_length::<S>(&blocks)).zip(sources)
            {
                let scale = scales[group as usize];
                block[column] = scale.factor.to_bits();
                block[width + column % S::LANES] |=
                    scale.zero.to_bits() >> if column < S::LANES { 16 } else { 0 };
                for (words, codes) in block[HEADER * S::LANES..]
                    .chunks_mut(width)
                    .zip(codes.chunks_exact(32 / A::BITS))
                {
                    words[column] = (0..32 / A::BITS)
                        .map(|term| u32::from(codes[term]) << A::shift(term))
                        .sum();
                }
            }
        }
    });
    Ok(Packed::new::<S>(
        Encoding::Codes(blocks, kind),
        values,
        columns,
    ))
}

/// One output's weights, times `scale`.
pub fn read_row<S: Simd, A: Arithmetic>(
    packed: &Packed,
    blocks: &Blocks,
    row: usize,
    scale: f32,
    out: &mut [f32],
) {
    let (width, length, column) = (
        strip_width::<S>(),
        block_length::<S>(blocks),
        row % strip_width::<S>(),
    );
    let strip = &packed.values.values::<u32>()[row / width * blocks.groups.len() * length..];
    for term in 0..blocks.terms() {
        let target = blocks
            .order
            .as_ref()
            .map_or(term as u32, |order| order[term]);
        if target != PADDING {
            let (block, term) = (&strip[term / blocks.size * length..], term % blocks.size);
            let zeros = block[width + column % S::LANES];
            let zero = f32::from_bits(if column < S::LANES {
                zeros << 16
            } else {
                zeros & 0xffff_0000
            });
            let word = block[HEADER * S::LANES + term / (32 / A::BITS) * width + column];
            let code = (word >> A::shift(term % (32 / A::BITS)) & ((1 << A::BITS) - 1)) as u8;
            out[target as usize] =
                (blocks.code.value(code) - zero) * f32::from_bits(block[column]) * scale;
        }
    }
}
