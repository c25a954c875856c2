//! Packing weights into strips, and reading single rows back for embedding tables.

use super::format::{Format, strip_width};
use super::memory::{Arena, Disjoint, Region};
use super::pool::Pool;
use super::prefetch::request;
use super::quantized::Kind;
use crate::blocks::Blocks;
use crate::simd::Simd;
use crate::{DType, Error, Tensor};

pub enum Encoding {
    Floats(DType),
    /// 16-bit integers, with a factor for each input.
    Integers {
        factors: Vec<f32>,
    },
    Codes(Blocks, Kind),
}

/// What a [`Weights`](crate::Weights) holds on this backend.
pub struct Packed {
    pub encoding: Encoding,
    pub strips: usize,
    pub values: Region,
    /// There is one value for each packed column. They are zeros if the layer has no bias.
    pub bias: Vec<f32>,
}

impl Packed {
    pub fn new<S: Simd>(
        encoding: Encoding,
        values: Region,
        columns: &[Option<Column<'_>>],
    ) -> Self {
        let strips = columns.len().div_ceil(strip_width::<S>());
        let mut bias: Vec<f32> = columns
            .iter()
            .map(|column| column.map_or(0.0, |column| column.bias))
            .collect();
        bias.resize(strips * strip_width::<S>(), 0.0);
        Self {
            encoding,
            strips,
            values,
            bias,
        }
    }
}

/// The source of one packed column: a tensor's row and its bias. In a list of columns, `None` is
/// padding.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub tensor: &'a Tensor,
    pub row: usize,
    pub bias: f32,
}

/// The number of terms that are packed at a time, so that the part of a strip being written stays
/// in the first-level cache.
const BLOCK_TERMS: usize = 256;

pub fn pack<S: Simd, F: Format>(
    simd: S,
    pool: &Pool,
    arena: &Arena,
    columns: &[Option<Column<'_>>],
    inputs: usize,
) -> Result<Packed, Error> {
    let width = strip_width::<S>();
    let length = F::strip_length::<S>(inputs);
    let mut values = arena.take(columns.len().div_ceil(width) * length * size_of::<F::Value>())?;
    let out = Disjoint::new(values.values_mut::<F::Value>());
    for_each_strip::<S>(pool, columns, |strip, columns, scratch| {
        // SAFETY: each strip belongs to one task.
        let strip = unsafe { out.part(strip * length, length) };
        fill_strip::<S, F>(simd, columns, inputs, scratch, strip);
    });
    let encoding = Encoding::Floats(F::DTYPE);
    Ok(Packed::new::<S>(encoding, values, columns))
}

/// Calls `fill(index, its columns, scratch)` once for each strip.
pub fn for_each_strip<S: Simd>(
    pool: &Pool,
    columns: &[Option<Column<'_>>],
    fill: impl Fn(usize, &[Option<Column<'_>>], &mut [f32]) + Sync,
) {
    // Each thread writes the strips that it will read, which puts them on its own memory node.
    let strips = columns.chunks(strip_width::<S>()).enumerate();
    pool.run_shares(strips.len(), |share, scratch| {
        for (strip, columns) in strips.clone().skip(share.start).take(share.len()) {
            fill(strip, columns, scratch);
        }
    });
}

/// Lays each column's terms in a row, in the order of the format, and transposes them.
fn fill_strip<S: Simd, F: Format>(
    simd: S,
    columns: &[Option<Column<'_>>],
    inputs: usize,
    scratch: &mut [f32],
    strip: &mut [F::Value],
) {
    let (wide, rows) = scratch.split_at_mut(BLOCK_TERMS);
    let rows: &mut [F::Value] = bytemuck::cast_slice_mut(rows);
    let blocks = strip.chunks_mut(F::strip_length::<S>(BLOCK_TERMS));
    for (block, out) in blocks.enumerate() {
        let first = block * BLOCK_TERMS;
        let length = out.len() / strip_width::<S>();
        let terms = BLOCK_TERMS.min(inputs - first);
        for column in 0..strip_width::<S>() {
            let row = &mut rows[F::index::<S>(0, column) / F::TERMS * length..][..length];
            let Some(Some(source)) = columns.get(column) else {
                row.fill(F::round(0.0));
                continue;
            };
            if let Some(bytes) = source.tensor.row_bytes(source.row, F::DTYPE) {
                let (stored, later) = bytemuck::cast_slice(bytes)[first..].split_at(terms);
                row[..terms].copy_from_slice(stored);
                request(simd, &later[..later.len().min(BLOCK_TERMS)]);
            } else {
                source
                    .tensor
                    .read_row(source.row, first, &mut wide[..terms]);
                for (out, &x) in row.iter_mut().zip(&wide[..terms]) {
                    *out = F::round(x);
                }
            }
            row[terms..].fill(F::round(0.0));
        }
        let rows = &mut rows[..2 * out.len()];
        // One column's part of a step moves as a unit, which has two bytes or four.
        if F::TERMS * size_of::<F::Value>() == 2 {
            transpose::<S, u16>(
                simd,
                bytemuck::cast_slice_mut(rows),
                bytemuck::cast_slice_mut(out),
            );
        } else {
            transpose::<S, u32>(
                simd,
                bytemuck::cast_slice_mut(rows),
                bytemuck::cast_slice_mut(out),
            );
        }
    }
}

/// Transposes `[strip_width, steps]` to `[steps, strip_width]` by perfect shuffles, which the
/// compiler vectorises. Each shuffle halves the number of rows. The input is the first half of
/// `rows`, and the second half is scratch space.
pub fn transpose<S: Simd, T: Copy>(simd: S, rows: &mut [T], out: &mut [T]) {
    let (mut from, mut spare) = rows.split_at_mut(out.len());
    simd.enter(
        #[inline(always)]
        || {
            for shuffles_left in (0..strip_width::<S>().ilog2()).rev() {
                let to = if shuffles_left == 0 {
                    &mut *out
                } else {
                    &mut *spare
                };
                let (low, high) = from.split_at(from.len() / 2);
                let (pairs, _) = to.as_chunks_mut();
                for (pair, (&low, &high)) in pairs.iter_mut().zip(low.iter().zip(high)) {
                    *pair = [low, high];
                }
                std::mem::swap(&mut from, &mut spare);
            }
        },
    );
}

/// Writes one output's weights, times `scale`. A tied embedding table is the output head, read this
/// way.
pub fn read_row<S: Simd, F: Format>(packed: &Packed, row: usize, scale: f32, out: &mut [f32]) {
    let strip_start = row / strip_width::<S>() * F::strip_length::<S>(out.len());
    let strip = &packed.values.values::<F::Value>()[strip_start..];
    for (term, out) in out.iter_mut().enumerate() {
        *out = F::widen(strip[F::index::<S>(term, row % strip_width::<S>())]) * scale;
    }
}
