//! Linear layers: blocking for the caches, sharing among threads, and the fused bias, activation
//! and residual.

use std::ops::Range;

use super::adapters::Terms;
use super::format::{Format, strip_width, uses_pairs, with_format};
use super::memory::Disjoint;
use super::pool::Pool;
use super::prefetch::Upcoming;
use super::product::{
    LEFT_STRIDE, MAX_TERMS, Product, STREAMING_ROWS, TILE_ROWS, WIDENED_STEPS, keeps_widened,
};
use super::scaled::ScaledLinear;
use super::weights::{Encoding, Packed};
use super::{integers, quantized};
use crate::simd::Simd;
use crate::simd::math::{activate, clamp};
use crate::{Activation, Bounds, DType, Finish, Weights};

/// These three bound a task's rows, steps and columns, so that its left-hand side stays in the
/// second-level cache while the strips go by.
const BLOCK_ROWS: usize = 16 * TILE_ROWS;
const BLOCK_STEPS: usize = 384;
const BLOCK_COLUMNS: usize = 768;
/// Above [`STREAMING_ROWS`], the work is cut into small tasks so that the threads end together.
const TASKS_PER_THREAD: usize = 8;
/// With fewer, a thread that is held up would leave the others nothing to take from it.
const MIN_EVEN_TASKS_PER_THREAD: usize = 3;

/// The `index`th of `parts` near-equal parts of `0..total`, cut at multiples of `unit`.
fn split_evenly(total: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| (total.div_ceil(unit) * index / parts * unit).min(total);
    edge(index)..edge(index + 1)
}

/// How a product's output is cut into blocks of rows and strips. Each block is one task.
#[derive(Clone, Copy)]
pub struct Grid {
    row_parts: usize,
    strip_parts: usize,
    /// The strips are cut at multiples of this.
    strip_unit: usize,
}

impl Grid {
    pub fn blocks(self) -> usize {
        self.row_parts * self.strip_parts
    }
}

/// One call of a linear layer.
pub struct Linear<'a, S> {
    pub simd: S,
    /// The backend's type, which decides whether the inputs are rounded to bf16.
    pub dtype: DType,
    pub input: &'a [f32],
    pub weights: &'a Weights,
    pub finish: Finish,
    /// The bounds of the inputs and of the outputs. They need weights that are not quantized, and a
    /// plain store.
    pub bounds: Option<[Bounds; 2]>,
    /// What the rows' adapters add to the sums.
    pub terms: Option<&'a Terms<'a>>,
    pub out: Disjoint<'a, f32>,
    /// The values from one row of `out` to the next.
    pub out_stride: usize,
}

impl<S: Simd> Linear<'_, S> {
    fn packed(&self) -> &Packed {
        self.weights.storage.get()
    }

    fn rows(&self) -> usize {
        self.input.len() / self.weights.inputs
    }

    pub fn run(&self, pool: &Pool) {
        let grid = self.grid(pool.threads());
        let cost = |block| self.cost(grid, block);
        pool.run_costed("product", grid.blocks(), cost, |block, scratch| {
            self.run_block(grid, block, scratch)
        });
    }

    pub fn grid(&self, threads: usize) -> Grid {
        let rows = self.rows();
        let strips = self.packed().strips;
        let row_parts = rows.div_ceil(BLOCK_ROWS);
        let wanted_tasks = if rows > STREAMING_ROWS {
            TASKS_PER_THREAD * threads
        } else {
            threads
        };
        let parts_for_cache = (strips * strip_width::<S>()).div_ceil(BLOCK_COLUMNS);
        let parts_for_threads = wanted_tasks.div_ceil(row_parts.max(1));
        let mut strip_parts = parts_for_cache.max(parts_for_threads);
        // Each task prepares its rows anew. So fewer tasks are better, if every thread gets as many.
        let is_even = |&parts: &usize| {
            let tasks = row_parts * parts;
            tasks >= MIN_EVEN_TASKS_PER_THREAD * threads && tasks.is_multiple_of(threads)
        };
        strip_parts = (parts_for_cache..strip_parts)
            .find(is_even)
            .unwrap_or(strip_parts);
        if row_parts == 1 {
            strip_parts = strip_parts.next_multiple_of(threads);
        }
        // Tiles of several rows take strips in twos, unless that would leave threads without any.
        let has_few_strips = row_parts * strips < 4 * threads;
        let strip_unit = if has_few_strips { 1 } else { rows.clamp(1, 2) };
        Grid {
            row_parts,
            strip_parts: strip_parts.min(strips.div_ceil(strip_unit)),
            strip_unit,
        }
    }

    /// The rows and the strips of one block. Consecutive blocks have the same strips or the next.
    fn block(&self, grid: Grid, block: usize) -> [Range<usize>; 2] {
        let Grid {
            row_parts,
            strip_parts,
            strip_unit,
        } = grid;
        [
            split_evenly(self.rows(), TILE_ROWS, row_parts, block % row_parts),
            split_evenly(
                self.packed().strips,
                strip_unit,
                strip_parts,
                block / row_parts,
            ),
        ]
    }

    /// The multiply-adds of one block.
    pub fn cost(&self, grid: Grid, block: usize) -> usize {
        let [rows, strips] = self.block(grid, block);
        rows.len() * strips.len() * strip_width::<S>() * self.weights.inputs
    }

    /// Accumulates one block's sums, and then finishes them.
    pub fn run_block(&self, grid: Grid, block: usize, scratch: &mut [f32]) {
        let packed = self.packed();
        let [rows, strips] = self.block(grid, block);
        // `left` is room for the prepared left-hand side.
        let (left, sums) = scratch.split_at_mut(rows.len() * LEFT_STRIDE);
        match &packed.encoding {
            Encoding::Floats(stored) => {
                with_format!(stored, uses_pairs::<S>(self.dtype), |F| self
                    .accumulate::<F>(rows.clone(), strips.clone(), left, sums))
            }
            Encoding::Integers { factors } => {
                let linear = self.scaled(&rows, &strips, left, sums);
                let bounds = self.bounds.map(|[inputs, _]| inputs);
                integers::multiply(self.simd, linear, factors, bounds);
            }
            Encoding::Codes(blocks, kind) => {
                let linear = self.scaled(&rows, &strips, left, sums);
                quantized::multiply(self.simd, linear, blocks, *kind);
            }
        }
        if let Some(terms) = self.terms {
            terms.add(self.simd, rows.clone(), strips.clone(), sums);
        }
        self.finish_block(rows, strips, sums);
    }

    fn scaled<'b>(
        &'b self,
        rows: &Range<usize>,
        strips: &Range<usize>,
        left: &'b mut [f32],
        sums: &'b mut [f32],
    ) -> ScaledLinear<'b> {
        let width = self.weights.inputs;
        ScaledLinear {
            input: &self.input[rows.start * width..rows.end * width],
            width,
            right: self.packed().values.values(),
            strips: strips.clone(),
            left,
            sums,
            outputs: self.upcoming_outputs(rows, strips),
        }
    }

    /// Writes the products of some rows with some strips of floats to `sums`. It goes through the
    /// terms a block at a time.
    #[inline(never)]
    fn accumulate<F: Format>(
        &self,
        rows: Range<usize>,
        strips: Range<usize>,
        left: &mut [f32],
        sums: &mut [f32],
    ) {
        let simd = self.simd;
        let inputs = self.weights.inputs;
        let strip_stride = F::strip_length::<S>(inputs);
        let sums_stride = strips.len() * strip_width::<S>();
        let right = &self.packed().values.values::<F::Value>()[strips.start * strip_stride..];
        let block_steps = if keeps_widened::<S, F>() {
            WIDENED_STEPS
        } else {
            BLOCK_STEPS
        };
        let block_terms = if rows.len() > STREAMING_ROWS {
            block_steps * F::TERMS
        } else {
            MAX_TERMS
        };
        let (sums, widened) = sums.split_at_mut(rows.len() * sums_stride);
        let widened = &mut widened[..2 * WIDENED_STEPS * strip_width::<S>()];

        for first in (0..inputs).step_by(block_terms) {
            let terms = block_terms.min(inputs - first);
            simd.enter(
                #[inline(always)]
                || {
                    for (row, left) in rows.clone().zip(left.chunks_mut(LEFT_STRIDE)) {
                        let values = &self.input[row * inputs + first..][..terms];
                        match self.bounds {
                            None => F::prepare_row(
                                simd,
                                values,
                                #[inline(always)]
                                |x| x,
                                left,
                            ),
                            Some([bounds, _]) => F::prepare_row(
                                simd,
                                values,
                                #[inline(always)]
                                |x| clamp(simd, bounds, x),
                                left,
                            ),
                        }
                    }
                },
            );
            let next_term = first + terms;
            let upcoming = if next_term < inputs {
                let next_input = &self.input[rows.start * inputs + next_term];
                let next_terms = block_terms.min(inputs - next_term);
                Upcoming::rows(next_input, rows.len(), inputs, next_terms)
            } else {
                self.upcoming_outputs(&rows, &strips)
            };
            Product::<F> {
                rows: rows.len(),
                strips: strips.len(),
                steps: terms.div_ceil(F::TERMS),
                left,
                right: &right[F::strip_length::<S>(first)..],
                strip_stride,
                next_right: None,
                sums,
                sums_stride,
                carry: first > 0,
                widened,
                upcoming,
            }
            .run(simd);
        }
    }

    /// The outputs that a block is about to write, for its last product to prefetch.
    fn upcoming_outputs(&self, rows: &Range<usize>, strips: &Range<usize>) -> Upcoming {
        let columns = self.columns(strips);
        let stride = self.out_stride;
        Upcoming::rows(
            self.out.address(rows.start * stride + columns.start),
            rows.len(),
            stride,
            columns.len(),
        )
    }

    /// The outputs that these strips give.
    fn columns(&self, strips: &Range<usize>) -> Range<usize> {
        let per_strip = if self.weights.gated {
            S::LANES
        } else {
            strip_width::<S>()
        };
        strips.start * per_strip..(strips.end * per_strip).min(self.weights.outputs)
    }

    /// Adds the bias to a block's sums, applies the [`Finish`], and writes the outputs.
    fn finish_block(&self, rows: Range<usize>, strips: Range<usize>, sums: &[f32]) {
        let simd = self.simd;
        let gated = self.weights.gated;
        let bias =
            &self.packed().bias[strips.start * strip_width::<S>()..strips.end * strip_width::<S>()];
        let columns = self.columns(&strips);
        simd.enter(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.chunks(bias.len())) {
                    // SAFETY: each block of rows and columns belongs to one task.
                    let out = unsafe {
                        self.out
                            .part(row * self.out_stride + columns.start, columns.len())
                    };
                    match self.finish {
                        Finish::Activate(activation) if gated => {
                            gate_row(simd, activation, sums, bias, out)
                        }
                        finish => finish_row(simd, finish, sums, bias, out),
                    }
                    if let Some([_, bounds]) = self.bounds {
                        for values in out.chunks_mut(S::LANES) {
                            let clamped = clamp(simd, bounds, simd.read(values, 0.0));
                            simd.write(values, clamped);
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn finish_row<S: Simd>(simd: S, finish: Finish, sums: &[f32], bias: &[f32], out: &mut [f32]) {
    let inputs = sums.chunks_exact(S::LANES).zip(bias.chunks_exact(S::LANES));
    for (out, (sums, bias)) in out.chunks_mut(S::LANES).zip(inputs) {
        let sum = simd.add(simd.read(sums, 0.0), simd.read(bias, 0.0));
        let result = match finish {
            Finish::Store => sum,
            Finish::Activate(activation) => activate(simd, activation, sum),
            Finish::Add => simd.add(simd.read(out, 0.0), sum),
        };
        simd.write(out, result);
    }
}

/// A gated strip holds one vector of gates, then the vector that they multiply.
#[inline(always)]
fn gate_row<S: Simd>(simd: S, activation: Activation, sums: &[f32], bias: &[f32], out: &mut [f32]) {
    let inputs = sums
        .chunks_exact(2 * S::LANES)
        .zip(bias.chunks_exact(2 * S::LANES));
    for (out, (sums, bias)) in out.chunks_mut(S::LANES).zip(inputs) {
        let gate = simd.add(simd.read(sums, 0.0), simd.read(bias, 0.0));
        let up = simd.add(
            simd.read(&sums[S::LANES..], 0.0),
            simd.read(&bias[S::LANES..], 0.0),
        );
        simd.write(out, simd.mul(activate(simd, activation, gate), up));
    }
}
