//! Cuts a scaled product into tiles, in an order that keeps their operands in the caches.

use std::ops::Range;

use super::arithmetic::Arithmetic;
use super::crossed::{self, Crossed, MIN_BLOCK_STEPS};
use super::layout::BlockLayout;
use super::tile::{ROUND_STEPS, Tiles};
use crate::cpu::format::strip_width;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::prefetch::{Cursor, Upcoming, request, with_streams};
use crate::cpu::product::LEFT_STRIDE;
use crate::simd::Simd;

/// Up to this many rows make one tile, which unpacks its codes in registers.
const FEW_ROWS: usize = 4;
/// More rows go over a chunk of about this many unpacked words, which stays in the first-level
/// cache, before they take the next.
const CHUNK_WORDS: usize = 4096;
/// The room for a chunk. One block of f32 codes may be twice as large as a chunk should be.
pub const WIDENED_WORDS: usize = 3 * CHUNK_WORDS;

const fn may_cross<S: Simd, A: Arithmetic>() -> bool {
    S::MAY_CROSS_WORDS && A::TERMS == 2 && !A::NEEDS_DOT
}

/// `sums[rows, strips * strip_width] (+)= left[rows, steps] * right`
pub struct ScaledProduct<'a> {
    pub rows: usize,
    pub strips: usize,
    pub steps: usize,
    pub layout: BlockLayout,
    /// Prepared rows, with a stride of [`LEFT_STRIDE`].
    pub left: &'a mut [f32],
    pub right: &'a [f32],
    pub strip_stride: usize,
    pub sums: &'a mut [f32],
    pub sums_stride: usize,
    /// Whether `sums` already holds earlier terms, to which this product is added.
    pub carry: bool,
    /// Room for [`WIDENED_WORDS`], if the codes need unpacking.
    pub widened: &'a mut [f32],
    pub upcoming: Upcoming,
}

impl ScaledProduct<'_> {
    #[inline(never)]
    pub fn run<S: Simd, A: Arithmetic>(mut self, simd: S) {
        if self.crosses_words::<S, A>(simd) {
            crossed::note_row_products(simd, self.layout, [self.rows, self.steps], self.left);
        }
        let mut strip = 0;
        while strip < self.strips {
            strip += if const { S::TILES.scaled_rows == 1 } {
                self.row_by_row::<S, A>(simd, strip)
            } else if self.rows <= FEW_ROWS {
                self.few_rows::<S, A>(simd, strip)
            } else if const { S::TILES.strips == 2 } && strip + 2 <= self.strips {
                self.many_rows::<S, A, 2>(simd, strip)
            } else {
                self.many_rows::<S, A, 1>(simd, strip)
            };
        }
    }

    #[inline(always)]
    fn crosses_words<S: Simd, A: Arithmetic>(&self, simd: S) -> bool {
        let is_large = self.rows > FEW_ROWS && self.layout.steps >= MIN_BLOCK_STEPS;
        may_cross::<S, A>() && simd.prefers_crossed_words() && is_large
    }

    /// Returns the number of strips done, as the other ways to go down some strips do.
    fn row_by_row<S: Simd, A: Arithmetic>(&mut self, simd: S, strip: usize) -> usize {
        for row in 0..self.rows {
            self.stream::<S, A, 1, 1>(simd, row, strip);
        }
        1
    }

    /// Few rows are bound by memory. They take several strips at once, to have enough sums in
    /// flight and enough streams.
    fn few_rows<S: Simd, A: Arithmetic>(&mut self, simd: S, strip: usize) -> usize {
        let remaining = self.strips - strip;
        match self.rows {
            1 => with_streams!(S, remaining, |N| self.stream::<S, A, 1, N>(simd, 0, strip)),
            2 if remaining >= 2 => self.stream::<S, A, 2, 2>(simd, 0, strip),
            2 => self.stream::<S, A, 2, 1>(simd, 0, strip),
            3 => self.stream::<S, A, 3, 1>(simd, 0, strip),
            _ => self.stream::<S, A, 4, 1>(simd, 0, strip),
        }
    }

    /// Runs one tile down the whole length of its strips.
    fn stream<S: Simd, A: Arithmetic, const ROWS: usize, const STRIPS: usize>(
        &mut self,
        simd: S,
        row: usize,
        strip: usize,
    ) -> usize {
        let right = &self.right[strip * self.strip_stride..];
        // The tile's own prefetches begin this far into each strip.
        let lead = simd.stream_lead();
        for strip in right.chunks(self.strip_stride).take(STRIPS) {
            request(simd, &strip[..strip.len().min(lead / size_of::<f32>())]);
        }
        let tiles = Tiles {
            count: 1,
            layout: self.layout,
            steps: self.steps,
            left: &self.left[row * LEFT_STRIDE..],
            right,
            strip_stride: self.strip_stride,
            column_products: &[],
            sums: &mut self.sums[row * self.sums_stride + strip * strip_width::<S>()..],
            sums_stride: self.sums_stride,
            carry: self.carry,
            ahead: &mut Cursor {
                at: right.as_ptr().cast::<u8>().wrapping_add(lead),
                advance: CACHE_LINE,
            },
            ahead_stride: 4 * self.strip_stride,
            upcoming: &mut self.upcoming,
        };
        tiles.run::<S, A, ROWS, STRIPS, false>(simd);
        STRIPS
    }

    /// Goes down `STRIPS` strips a chunk at a time. Codes are unpacked once for all the rows, and
    /// the tiles share the prefetching of the next chunk.
    fn many_rows<S: Simd, A: Arithmetic, const STRIPS: usize>(
        &mut self,
        simd: S,
        strip: usize,
    ) -> usize {
        let layout = self.layout;
        let crosses_words = self.crosses_words::<S, A>(simd);
        let block_words = STRIPS * layout.steps * strip_width::<S>();
        let mut chunk_steps = (CHUNK_WORDS / block_words).max(1) * layout.steps;
        if A::STEPS_IN_LANE > 1 {
            // The headers of tiny blocks must fit too.
            let unpacked_block = STRIPS * layout.right_length::<S, A::Unpacked>(layout.steps);
            chunk_steps = chunk_steps.min(WIDENED_WORDS / unpacked_block * layout.steps);
        }
        for first in (0..self.steps).step_by(chunk_steps) {
            let steps = chunk_steps.min(self.steps - first);
            let start = strip * self.strip_stride + layout.right_length::<S, A>(first);
            let next = self.chunk_after::<S, A>(strip..strip + STRIPS, first + steps);
            let mut right = &self.right[start..];
            let mut strip_stride = self.strip_stride;
            if const { A::STEPS_IN_LANE > 1 } {
                let length = layout.right_length::<S, A::Unpacked>(steps);
                let unpacked = &mut self.widened[..STRIPS * length];
                for (index, out) in unpacked.chunks_mut(length).enumerate() {
                    unpack::<S, A>(simd, layout, &right[index * strip_stride..], out);
                }
                right = unpacked;
                strip_stride = length;
            }
            let tiles = Tiles {
                count: 0,
                layout,
                steps,
                left: &self.left[layout.left_length(first)..],
                right,
                strip_stride,
                column_products: &[],
                sums: &mut self.sums[strip * strip_width::<S>()..],
                sums_stride: self.sums_stride,
                carry: self.carry || first > 0,
                ahead: &mut Cursor {
                    at: next,
                    advance: 0,
                },
                ahead_stride: 4 * self.strip_stride,
                upcoming: &mut self.upcoming,
            };
            let next_bytes = 4 * layout.right_length::<S, A>(chunk_steps.min(self.steps));
            if const { may_cross::<S, A>() && STRIPS == 1 } && crosses_words {
                let column_products = &mut [0.0; CHUNK_WORDS / MIN_BLOCK_STEPS];
                crossed::sum_column_products(simd, layout, steps, right, column_products);
                let tiles = Tiles {
                    column_products,
                    ..tiles
                };
                cover_rows::<S, Crossed, 1>(simd, tiles, self.rows, next_bytes);
            } else {
                cover_rows::<S, A::Unpacked, STRIPS>(simd, tiles, self.rows, next_bytes);
            }
        }
        STRIPS
    }

    /// The address of the chunk that is read once `strips` have been multiplied up to `step`.
    fn chunk_after<S: Simd, A: Arithmetic>(&self, strips: Range<usize>, step: usize) -> *const u8 {
        let done = self.layout.right_length::<S, A>(step);
        let offset = if step < self.steps {
            strips.start * self.strip_stride + done
        } else if strips.end < self.strips || done == self.strip_stride {
            strips.end * self.strip_stride
        } else {
            // After the last strips come the first ones' later steps.
            done
        };
        self.right.as_ptr().wrapping_add(offset).cast()
    }
}

/// Runs tiles over `rows` rows, of which there are at least three. Together they prefetch
/// `next_bytes` of each strip. It sets the count of `all`, and the pace of its cursor.
fn cover_rows<S: Simd, A: Arithmetic, const STRIPS: usize>(
    simd: S,
    all: Tiles<'_>,
    rows: usize,
    next_bytes: usize,
) {
    let height = S::TILES.scaled_rows;
    // One full tile is held back if the last would otherwise have only one or two rows, and wait on
    // its own sums.
    let full_tiles = rows / height - usize::from(matches!(rows % height, 1 | 2));
    let rounds = full_tiles * (all.steps / ROUND_STEPS);
    let mut row = 0;
    macro_rules! run {
        ($count:expr, $rows:literal, $sparse:literal) => {{
            let tiles = Tiles {
                count: $count,
                left: &all.left[row * LEFT_STRIDE..],
                sums: &mut all.sums[row * all.sums_stride..],
                ahead: &mut *all.ahead,
                upcoming: &mut *all.upcoming,
                ..all
            };
            tiles.run::<S, A, $rows, STRIPS, $sparse>(simd);
            row += $count * $rows;
        }};
    }

    if rounds * CACHE_LINE >= next_bytes {
        all.ahead.advance = next_bytes.div_ceil(rounds);
        if const { S::TILES.scaled_rows == 6 } {
            run!(full_tiles, 6, true);
        } else {
            run!(full_tiles, 5, true);
        }
        all.ahead.advance = 0;
    } else {
        let lines = (4 * all.layout.right_length::<S, A>(all.steps)).div_ceil(CACHE_LINE);
        let moves = rows.div_ceil(height) * lines;
        all.ahead.advance = next_bytes.div_ceil(moves).min(CACHE_LINE);
    }
    while row < rows {
        let remaining = rows - row;
        match remaining.div_ceil(remaining.div_ceil(height)) {
            6 if const { S::TILES.scaled_rows == 6 } => run!(1, 6, false),
            5 => run!(1, 5, false),
            4 => run!(1, 4, false),
            _ => run!(1, 3, false),
        }
    }
}

/// Fills `out` with the first blocks of a strip, in the form that `A::Unpacked` reads.
fn unpack<S: Simd, A: Arithmetic>(simd: S, layout: BlockLayout, strip: &[f32], out: &mut [f32]) {
    let width = strip_width::<S>();
    let header = layout.header::<S>();
    let blocks = strip.chunks(layout.right_length::<S, A>(layout.steps));
    let out_blocks = out.chunks_mut(layout.right_length::<S, A::Unpacked>(layout.steps));
    simd.enter(
        #[inline(always)]
        || {
            for (out, block) in out_blocks.zip(blocks) {
                let (out_header, out_codes) = out.split_at_mut(header);
                let header_vectors = out_header.chunks_exact_mut(S::LANES);
                for (out, values) in header_vectors.zip(block.chunks_exact(S::LANES)) {
                    simd.write(out, simd.read(values, 0.0));
                }
                let out_lanes = out_codes.chunks_exact_mut(A::STEPS_IN_LANE * width);
                for (out, lanes) in out_lanes.zip(block[header..].chunks_exact(width)) {
                    for half in 0..2 {
                        let lanes = simd.read(&lanes[half * S::LANES..], 0.0);
                        for step in 0..A::STEPS_IN_LANE {
                            let out = &mut out[step * width + half * S::LANES..];
                            simd.write(out, A::unpack(simd, lanes, step));
                        }
                    }
                }
            }
        },
    );
}
