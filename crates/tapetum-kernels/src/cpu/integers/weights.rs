//! Rounds a layer's weights to integers, and reads single rows back for embedding tables.

use super::factors;
use super::rounding::BLOCK_TERMS;
use super::strips::{fill_strip, strip_length};
use crate::Error;
use crate::cpu::format::strip_width;
use crate::cpu::memory::{Arena, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::weights::{Column, Encoding, Packed, for_each_strip};
use crate::simd::Simd;

/// The columns' squares are summed in at most this many parts, whatever the number of threads, so
/// that the factors always have the same bits.
const MAX_PARTS: usize = 64;
const MIN_PART_COLUMNS: usize = 64;

/// About what [`pack`] takes for a layer of this shape.
pub fn packed_bytes(outputs: usize, inputs: usize) -> usize {
    outputs * (2 * inputs + 4 * inputs.div_ceil(BLOCK_TERMS))
}

pub fn pack<S: Simd>(
    simd: S,
    pool: &Pool,
    arena: &Arena,
    columns: &[Option<Column<'_>>],
    inputs: usize,
) -> Result<Packed, Error> {
    let mut factors = sum_squares(simd, pool, columns, inputs);
    let mut inverses = vec![0.0; inputs];
    factors::finish(&mut factors, columns.len(), &mut inverses);

    let length = strip_length::<S>(inputs);
    let mut values = arena.take(columns.len().div_ceil(strip_width::<S>()) * length * 4)?;
    let out = Disjoint::new(values.values_mut::<f32>());
    for_each_strip::<S>(pool, columns, |strip, columns, scratch| {
        // SAFETY: each strip belongs to one task.
        let strip = unsafe { out.part(strip * length, length) };
        let read = |column: usize, first: usize, out: &mut [f32]| match columns.get(column) {
            Some(Some(source)) => source.tensor.read_row(source.row, first, out),
            _ => out.fill(0.0),
        };
        fill_strip(simd, &inverses, read, scratch, strip);
    });
    let encoding = Encoding::Integers { factors };
    Ok(Packed::new::<S>(encoding, values, columns))
}

fn sum_squares<S: Simd>(
    simd: S,
    pool: &Pool,
    columns: &[Option<Column<'_>>],
    inputs: usize,
) -> Vec<f32> {
    let part_columns = columns.len().div_ceil(MAX_PARTS).max(MIN_PART_COLUMNS);
    let parts: Vec<_> = columns.chunks(part_columns).collect();
    let mut part_squares = vec![0.0; parts.len() * inputs];
    let out = Disjoint::new(&mut part_squares);
    pool.run(parts.len(), |part, _| {
        // SAFETY: each part belongs to one task.
        let squares = unsafe { out.part(part * inputs, inputs) };
        let mut values = vec![0.0; inputs];
        simd.enter(
            #[inline(always)]
            || {
                for column in parts[part].iter().flatten() {
                    column.tensor.read_row(column.row, 0, &mut values);
                    factors::add_squares(simd, &values, squares);
                }
            },
        );
    });
    let mut squares = vec![0.0; inputs];
    for part in part_squares.chunks(inputs) {
        for (total, square) in squares.iter_mut().zip(part) {
            *total += square;
        }
    }
    squares
}

/// Writes one output's weights, times `scale`.
pub fn read_row<S: Simd>(
    packed: &Packed,
    factors: &[f32],
    row: usize,
    scale: f32,
    out: &mut [f32],
) {
    let width = strip_width::<S>();
    let column = row % width;
    let length = strip_length::<S>(out.len());
    let strip = &packed.values.values::<f32>()[row / width * length..][..length];
    let blocks = strip.chunks(strip_length::<S>(BLOCK_TERMS));
    let sources = blocks.zip(factors.chunks(BLOCK_TERMS));
    for (out, (block, factors)) in out.chunks_mut(BLOCK_TERMS).zip(sources) {
        let (scales, words) = block.split_at(width);
        let pairs: &[[i16; 2]] = bytemuck::cast_slice(words);
        for (term, (out, factor)) in out.iter_mut().zip(factors).enumerate() {
            let integer = pairs[term / 2 * width + column][term % 2];
            *out = f32::from(integer) * scales[column] * factor * scale;
        }
    }
}
