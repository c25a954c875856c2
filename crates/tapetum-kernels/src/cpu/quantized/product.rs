//! The register-tiled product over blocks of codes.
//!
//! An output takes its blocks in order, and the inputs' scales never span rows. So, as with floats, a row's bits
//! depend on nothing but that row.

use std::ops::Range;

use super::{Arithmetic, HEADER, block_length};
use crate::cpu::format::strip_width;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::prefetch::{Cursor, STREAM_AHEAD, Upcoming, with_streams};
use crate::cpu::product::{LEFT_STRIDE, TILE_ROWS};
use crate::cpu::simd::Simd;
use crate::cpu::weights::Packed;
use crate::quantized::Blocks;

/// Words of each row that are prepared at a time: few enough for the second-level cache, or as many as there is room for.
const CACHED_WORDS: usize = 400;

/// `sums[rows, strips * strip_width] = input[rows, width] * those strips`. `left` has [`LEFT_STRIDE`] values a row.
pub fn accumulate<S: Simd, A: Arithmetic>(
    simd: S,
    (input, width): (&[f32], usize),
    (packed, blocks): (&Packed, &Blocks),
    strips: Range<usize>,
    left: &mut [f32],
    sums: &mut [f32],
    outputs: Upcoming,
) {
    let (rows, length, sums_stride) = (
        input.len() / width,
        block_length::<S>(blocks),
        strips.len() * strip_width::<S>(),
    );
    // A prepared block is its steps, the worth of a unit, and minus the sum.
    let (steps, count) = (blocks.size / A::TERMS, blocks.groups.len());
    let at_once = if rows > TILE_ROWS {
        CACHED_WORDS
    } else {
        LEFT_STRIDE
    } / (steps + 2);
    let (left, sums) = (
        &mut left[..rows * LEFT_STRIDE],
        &mut sums[..rows * sums_stride],
    );
    sums.fill(0.0);
    for first in (0..count).step_by(at_once) {
        let taken = first..count.min(first + at_once);
        prepare::<S, A>(simd, (input, width), blocks, taken.clone(), left);
        let mut upcoming = match taken.end * blocks.size {
            next if next < width => Upcoming::rows(
                &input[next],
                rows,
                width,
                (at_once * blocks.size).min(width - next),
            ),
            _ => outputs,
        };
        let (mut strip, mut row) = (strips.start, 0);
        while strip < strips.end {
            let tile = Tile {
                left: &left[row * LEFT_STRIDE..],
                right: &packed.values.values::<f32>()[(strip * count + first) * length..],
                sums: &mut sums[row * sums_stride + (strip - strips.start) * strip_width::<S>()..],
                blocks: taken.len(),
                strip_stride: count * length,
                sums_stride,
                steps,
                length,
                upcoming: upcoming.take(2 * taken.len()),
            };
            let (rows_done, strips_done) = if const { S::IS_PORTABLE } {
                // Larger tiles of arrays take minutes to compile.
                tile.run::<S, A, 1, 1>(simd)
            } else {
                match rows - row {
                    1 if rows == 1 => {
                        with_streams!(S, strips.end - strip, |N| tile.run::<S, A, 1, N>(simd))
                    }
                    1 => tile.run::<S, A, 1, 1>(simd),
                    2 | 3 => tile.run::<S, A, 2, 1>(simd),
                    // With AVX2's 16 registers, more than five rows would leave some sums in memory.
                    left if const { S::LANES == 8 } && (left > 16 || left % 4 != 0) && left > 4 => {
                        tile.run::<S, A, 5, 1>(simd)
                    }
                    left if const { S::LANES == 8 } || left < 8 => tile.run::<S, A, 4, 1>(simd),
                    _ => tile.run::<S, A, 8, 1>(simd),
                }
            };
            (strip, row) = if row + rows_done == rows {
                (strip + strips_done, 0)
            } else {
                (strip, row + rows_done)
            };
        }
    }
}

fn prepare<S: Simd, A: Arithmetic>(
    simd: S,
    (input, width): (&[f32], usize),
    blocks: &Blocks,
    taken: Range<usize>,
    left: &mut [f32],
) {
    let (size, mut gathered) = (blocks.size, [0.0; Blocks::LARGEST]);
    simd.enter(
        #[inline(always)]
        || {
            for (row, left) in input.chunks(width).zip(left.chunks_mut(LEFT_STRIDE)) {
                for (block, out) in taken
                    .clone()
                    .zip(left.chunks_exact_mut(size / A::TERMS + 2))
                {
                    let inputs = match &blocks.order {
                        None => &row[block * size..][..size],
                        Some(order) => {
                            for (value, &column) in
                                gathered.iter_mut().zip(&order[block * size..][..size])
                            {
                                *value = row.get(column as usize).copied().unwrap_or(0.0);
                            }
                            &gathered[..size]
                        }
                    };
                    let (steps, tail) = out.split_at_mut(size / A::TERMS);
                    let (unit, sum) = A::prepare(inputs, steps);
                    tail.copy_from_slice(&[unit, -sum]);
                }
            }
        },
    );
}

struct Tile<'a> {
    left: &'a [f32],
    right: &'a [f32],
    sums: &'a mut [f32],
    blocks: usize,
    strip_stride: usize,
    sums_stride: usize,
    /// Of one block.
    steps: usize,
    length: usize,
    /// Moves twice a block.
    upcoming: Cursor,
}

impl Tile<'_> {
    /// Returns the numbers of rows and strips done.
    #[inline(always)]
    fn run<S: Simd, A: Arithmetic, const ROWS: usize, const STRIPS: usize>(
        self,
        simd: S,
    ) -> (usize, usize) {
        assert!((ROWS - 1) * LEFT_STRIDE + self.blocks * (self.steps + 2) <= self.left.len());
        assert!((STRIPS - 1) * self.strip_stride + self.blocks * self.length <= self.right.len());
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

    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "constant indices keep the sums in registers"
    )]
    unsafe fn multiply<S: Simd, A: Arithmetic, const ROWS: usize, const STRIPS: usize>(
        mut self,
        simd: S,
    ) {
        let (mut left, mut right, steps_in_lane) = (
            self.left.as_ptr(),
            self.right.as_ptr(),
            32 / A::BITS / A::TERMS,
        );
        macro_rules! prefetch {
            ($values:expr) => {
                for s in 0..STRIPS {
                    for line in (0..4 * $values).step_by(CACHE_LINE) {
                        simd.prefetch(
                            right
                                .add(s * self.strip_stride)
                                .cast::<u8>()
                                .wrapping_add(STREAM_AHEAD + line),
                        );
                    }
                }
            };
        }
        for _ in 0..self.blocks {
            unsafe {
                let (mut parts, header) = ([[[simd.splat(0.0); 2]; STRIPS]; ROWS], right);
                prefetch!(HEADER * S::LANES);
                if ROWS > 2 {
                    simd.prefetch_far(self.upcoming.next());
                    simd.prefetch_far(self.upcoming.next());
                }
                right = right.add(HEADER * S::LANES);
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
                    (left, right) = (left.add(steps_in_lane), right.add(strip_width::<S>()));
                }
                for s in 0..STRIPS {
                    let header = header.add(s * self.strip_stride);
                    let zeros = simd.split_bf16(simd.load(header.add(strip_width::<S>())));
                    let factors = [simd.load(header), simd.load(header.add(S::LANES))];
                    for r in 0..ROWS {
                        let (unit, minus_sum) = (
                            simd.splat(*left.add(r * LEFT_STRIDE)),
                            simd.splat(*left.add(r * LEFT_STRIDE + 1)),
                        );
                        for half in 0..2 {
                            let part = if A::TERMS > 1 {
                                simd.to_float(parts[r][s][half])
                            } else {
                                parts[r][s][half]
                            };
                            let scaled = simd.mul(simd.mul_add(zeros[half], minus_sum, part), unit);
                            let out = self
                                .sums
                                .as_mut_ptr()
                                .add(r * self.sums_stride + (2 * s + half) * S::LANES);
                            simd.store(out, simd.mul_add(scaled, factors[half], simd.load(out)));
                        }
                    }
                }
                left = left.add(2);
            }
        }
    }
}
