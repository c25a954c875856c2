//! The register-tiled product over blocks of codes.
//!
//! An output takes its blocks in order, and the inputs' scales never span rows. So, as with floats,
//! a row's bits depend on nothing but that row.

use std::ops::Range;

use super::arithmetic::Arithmetic;
use super::weights::{HEADER, block_length};
use crate::blocks::Blocks;
use crate::cpu::format::strip_width;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::prefetch::{Cursor, STREAM_AHEAD, Upcoming, with_streams};
use crate::cpu::product::{LEFT_STRIDE, TILE_ROWS};
use crate::cpu::weights::Packed;
use crate::simd::Simd;

/// With many rows, this many words of each are prepared at a time, so that they stay in the
/// second-level cache. With few rows, as many are prepared as there is room for.
const CACHED_WORDS: usize = 400;
/// A prepared block of inputs is one word for each step, and then these: its scale, and minus its
/// sum.
const TRAILER_WORDS: usize = 2;

/// `sums[rows, strips * strip_width] = input[rows, width] * those strips`
pub struct QuantizedProduct<'a> {
    pub input: &'a [f32],
    pub width: usize,
    pub packed: &'a Packed,
    pub blocks: &'a Blocks,
    pub strips: Range<usize>,
    /// Room for the prepared inputs, with [`LEFT_STRIDE`] values for each row.
    pub left: &'a mut [f32],
    pub sums: &'a mut [f32],
    /// The caller's outputs, which are prefetched during the last pass.
    pub outputs: Upcoming,
}

impl QuantizedProduct<'_> {
    #[inline(never)]
    pub fn run<S: Simd, A: Arithmetic>(self, simd: S) {
        let Self {
            input,
            width,
            packed,
            blocks,
            strips,
            left,
            sums,
            outputs,
        } = self;
        let rows = input.len() / width;
        let length = block_length::<S>(blocks);
        let sums_stride = strips.len() * strip_width::<S>();
        let steps = blocks.size / A::TERMS;
        let num_blocks = blocks.groups.len();
        let words_per_pass = if rows > TILE_ROWS {
            CACHED_WORDS
        } else {
            LEFT_STRIDE
        };
        let blocks_per_pass = words_per_pass / (steps + TRAILER_WORDS);
        let left = &mut left[..rows * LEFT_STRIDE];
        let sums = &mut sums[..rows * sums_stride];
        sums.fill(0.0);
        for first in (0..num_blocks).step_by(blocks_per_pass) {
            let taken = first..num_blocks.min(first + blocks_per_pass);
            prepare::<S, A>(simd, input, width, blocks, taken.clone(), left);
            let next_column = taken.end * blocks.size;
            let mut upcoming = if next_column < width {
                let next_terms = (blocks_per_pass * blocks.size).min(width - next_column);
                Upcoming::rows(&input[next_column], rows, width, next_terms)
            } else {
                outputs
            };
            let mut strip = strips.start;
            let mut row = 0;
            while strip < strips.end {
                let first_weight = (strip * num_blocks + first) * length;
                let first_sum = row * sums_stride + (strip - strips.start) * strip_width::<S>();
                let tile = Tile {
                    left: &left[row * LEFT_STRIDE..],
                    right: &packed.values.values::<f32>()[first_weight..],
                    sums: &mut sums[first_sum..],
                    blocks: taken.len(),
                    strip_stride: num_blocks * length,
                    sums_stride,
                    steps,
                    block_length: length,
                    upcoming: upcoming.take(2 * taken.len()),
                };
                let (rows_done, strips_done) =
                    tile.run_largest::<S, A>(simd, rows, rows - row, strips.end - strip);
                row += rows_done;
                if row == rows {
                    strip += strips_done;
                    row = 0;
                }
            }
        }
    }
}

/// Writes the blocks `taken` of each input row to `left`, in the order of the terms and in the form
/// that the arithmetic takes.
fn prepare<S: Simd, A: Arithmetic>(
    simd: S,
    input: &[f32],
    width: usize,
    blocks: &Blocks,
    taken: Range<usize>,
    left: &mut [f32],
) {
    let size = blocks.size;
    let mut gathered = [0.0; Blocks::MAX_SIZE];
    simd.enter(
        #[inline(always)]
        || {
            for (row, left) in input.chunks(width).zip(left.chunks_mut(LEFT_STRIDE)) {
                let prepared_blocks = left.chunks_exact_mut(size / A::TERMS + TRAILER_WORDS);
                for (block, out) in taken.clone().zip(prepared_blocks) {
                    let inputs = match &blocks.order {
                        None => &row[block * size..][..size],
                        Some(order) => {
                            let columns = &order[block * size..][..size];
                            for (value, &column) in gathered.iter_mut().zip(columns) {
                                *value = row.get(column as usize).copied().unwrap_or(0.0);
                            }
                            &gathered[..size]
                        }
                    };
                    let (steps, trailer) = out.split_at_mut(size / A::TERMS);
                    let (scale, sum) = A::prepare(inputs, steps);
                    trailer.copy_from_slice(&[scale, -sum]);
                }
            }
        },
    );
}

/// The operands of one register tile. Each slice starts at the tile's first row, strip and block.
struct Tile<'a> {
    left: &'a [f32],
    right: &'a [f32],
    sums: &'a mut [f32],
    blocks: usize,
    strip_stride: usize,
    sums_stride: usize,
    /// The number of steps in one block.
    steps: usize,
    block_length: usize,
    /// It moves twice for each block.
    upcoming: Cursor,
}

impl Tile<'_> {
    /// Runs the best tile shape for what remains of a product of `total_rows` rows. Returns the
    /// numbers of rows and strips done.
    #[inline(always)]
    fn run_largest<S: Simd, A: Arithmetic>(
        self,
        simd: S,
        total_rows: usize,
        remaining_rows: usize,
        remaining_strips: usize,
    ) -> (usize, usize) {
        if const { S::IS_PORTABLE } {
            // Larger tiles of arrays take minutes to compile.
            self.run::<S, A, 1, 1>(simd)
        } else {
            match remaining_rows {
                1 if total_rows == 1 => {
                    with_streams!(S, remaining_strips, |N| self.run::<S, A, 1, N>(simd))
                }
                1 => self.run::<S, A, 1, 1>(simd),
                2 | 3 => self.run::<S, A, 2, 1>(simd),
                // With AVX2's 16 registers, more than five rows would leave some sums in memory.
                rows if const { S::LANES == 8 } && (rows > 16 || rows % 4 != 0) && rows > 4 => {
                    self.run::<S, A, 5, 1>(simd)
                }
                rows if const { S::LANES == 8 } || rows < 8 => self.run::<S, A, 4, 1>(simd),
                _ => self.run::<S, A, 8, 1>(simd),
            }
        }
    }

    /// Returns the numbers of rows and strips done.
    #[inline(always)]
    fn run<S: Simd, A: Arithmetic, const ROWS: usize, const STRIPS: usize>(
        self,
        simd: S,
    ) -> (usize, usize) {
        let left_length = self.blocks * (self.steps + TRAILER_WORDS);
        let right_length = self.blocks * self.block_length;
        assert!((ROWS - 1) * LEFT_STRIDE + left_length <= self.left.len());
        assert!((STRIPS - 1) * self.strip_stride + right_length <= self.right.len());
        assert!((ROWS - 1) * self.sums_stride + STRIPS * strip_width::<S>() <= self.sums.len());
        // SAFETY: the assertions cover every row, strip and block.
        if const { A::NEEDS_VNNI } {
            simd.enter_with_bytes(
                #[inline(always)]
                || unsafe { self.multiply::<S, A, ROWS, STRIPS>(simd) },
            );
        } else {
            simd.enter(
                #[inline(always)]
                || unsafe { self.multiply::<S, A, ROWS, STRIPS>(simd) },
            );
        }
        (ROWS, STRIPS)
    }

    /// Adds each block's product to the sums. The indices `r` and `s` count rows and strips, and
    /// `half` picks one of a strip's two vectors.
    ///
    /// # Safety
    /// The slices must cover the tile, as `run` checks.
    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "constant indices keep the sums in registers"
    )]
    unsafe fn multiply<S: Simd, A: Arithmetic, const ROWS: usize, const STRIPS: usize>(
        mut self,
        simd: S,
    ) {
        let mut left = self.left.as_ptr();
        let mut right = self.right.as_ptr();
        let steps_in_lane = 32 / A::BITS / A::TERMS;
        macro_rules! prefetch {
            ($values:expr) => {
                for s in 0..STRIPS {
                    for line in (0..4 * $values).step_by(CACHE_LINE) {
                        let strip = right.add(s * self.strip_stride).cast::<u8>();
                        simd.prefetch(strip.wrapping_add(STREAM_AHEAD + line));
                    }
                }
            };
        }
        for _ in 0..self.blocks {
            unsafe {
                let mut parts = [[[simd.splat(0.0); 2]; STRIPS]; ROWS];
                let header = right;
                prefetch!(HEADER * S::LANES);
                if ROWS > 2 {
                    simd.prefetch_far(self.upcoming.next());
                    simd.prefetch_far(self.upcoming.next());
                }
                right = right.add(HEADER * S::LANES);
                // First the inputs are multiplied by the bare codes.
                for _ in 0..self.steps / steps_in_lane {
                    prefetch!(strip_width::<S>());
                    for s in 0..STRIPS {
                        let at = right.add(s * self.strip_stride);
                        for step in 0..steps_in_lane {
                            let codes = [
                                A::unpack(simd, simd.load(at), step),
                                A::unpack(simd, simd.load(at.add(S::LANES)), step),
                            ];
                            for r in 0..ROWS {
                                let inputs = simd.splat(*left.add(r * LEFT_STRIDE + step));
                                for half in 0..2 {
                                    parts[r][s][half] =
                                        A::accumulate(simd, inputs, codes[half], parts[r][s][half]);
                                }
                            }
                        }
                    }
                    left = left.add(steps_in_lane);
                    right = right.add(strip_width::<S>());
                }
                // Then the zero points are taken out, and both sides' scales are applied.
                for s in 0..STRIPS {
                    let header = header.add(s * self.strip_stride);
                    let zeros = simd.split_bf16(simd.load(header.add(strip_width::<S>())));
                    let factors = [simd.load(header), simd.load(header.add(S::LANES))];
                    for r in 0..ROWS {
                        let input_scale = simd.splat(*left.add(r * LEFT_STRIDE));
                        let minus_sum = simd.splat(*left.add(r * LEFT_STRIDE + 1));
                        for half in 0..2 {
                            let part = if A::TERMS > 1 {
                                simd.to_float(parts[r][s][half])
                            } else {
                                parts[r][s][half]
                            };
                            let centred = simd.mul_add(zeros[half], minus_sum, part);
                            let scaled = simd.mul(centred, input_scale);
                            let offset = r * self.sums_stride + (2 * s + half) * S::LANES;
                            let out = self.sums.as_mut_ptr().add(offset);
                            simd.store(out, simd.mul_add(scaled, factors[half], simd.load(out)));
                        }
                    }
                }
                left = left.add(TRAILER_WORDS);
            }
        }
    }
}
