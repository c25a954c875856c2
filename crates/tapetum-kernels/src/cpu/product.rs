//! The register-tiled product under every linear layer and both halves of attention.
//!
//! Each output is one accumulator that takes its terms in order. So its bits do not depend on the
//! tile that computes it, nor on where the sum is cut into blocks.

use super::format::{Float32, Format, strip_width};
use super::memory::CACHE_LINE;
use super::prefetch::{Cursor, Upcoming, with_streams};
use crate::simd::Simd;

/// The rows of a full tile. Its accumulators take 12 of AVX2's 16 registers, or 24 of the 32 that
/// AVX-512 and NEON have.
pub const TILE_ROWS: usize = 6;
/// Up to this many rows a product is bound by memory, and long unbroken runs of weights matter more
/// than the caches do.
pub const STREAMING_ROWS: usize = 4 * TILE_ROWS;
/// The most values in a row of the left-hand side.
pub const MAX_TERMS: usize = 4096;
/// The stride of the left-hand side's rows. A constant saves the inner loop an address register for
/// each row, and an odd number of cache lines spreads the rows over the cache's sets.
pub const LEFT_STRIDE: usize = MAX_TERMS + 13 * 16;
/// The most steps of which two strips, widened to f32, fit the first-level cache.
pub const WIDENED_STEPS: usize = 128;

/// Whether the first tile that goes down a strip keeps the 16-bit values that it has widened, for
/// the other tiles.
pub const fn keeps_widened<S: Simd, F: Format>() -> bool {
    S::TILES.keeps_widened && F::TERMS == 1 && size_of::<F::Value>() == 2
}

/// The number of steps in one round of a tile's loop.
const UNROLLED: usize = 4;

// These are the kinds of tile. They are integers because a const generic cannot be an enum.

/// A tile that prefetches one line for each line that it reads. The other kinds prefetch once in
/// each round of their loop.
const PLAIN: u8 = 0;
/// One of many tiles on the same strips, which share the prefetching of the next strips.
const SHARED: u8 = 1;
/// The first of many tiles on the same strips. It stores the values that it widens.
const KEEPING: u8 = 2;
/// A later tile on the same strips, which reads the widened values that the first has stored.
const KEPT: u8 = 3;

/// `sums[rows, strips * strip_width] (+)= left[rows, steps] * right`
pub struct Product<'a, F: Format> {
    pub rows: usize,
    pub strips: usize,
    pub steps: usize,
    /// Rows that [`Format::prepare_row`] has prepared, with a stride of [`LEFT_STRIDE`].
    pub left: &'a [f32],
    pub right: &'a [F::Value],
    pub strip_stride: usize,
    /// A right side of about the same shape that is read next. If it is given, it is prefetched in
    /// place of what follows `right`.
    pub next_right: Option<&'a [F::Value]>,
    pub sums: &'a mut [f32],
    pub sums_stride: usize,
    /// Whether `sums` already holds earlier terms, to which this product is added.
    pub carry: bool,
    /// Room for two strips in f32. If it is too small, each tile widens for itself.
    pub widened: &'a mut [f32],
    pub upcoming: Upcoming,
}

impl<F: Format> Product<'_, F> {
    pub fn run<S: Simd>(mut self, simd: S) {
        if self.rows == 0 || self.strips == 0 {
            return;
        }
        let step_values = F::TERMS * strip_width::<S>();
        assert!((self.rows - 1) * LEFT_STRIDE + self.steps <= self.left.len());
        assert!(
            (self.strips - 1) * self.strip_stride + self.steps * step_values <= self.right.len()
        );
        assert!(
            (self.rows - 1) * self.sums_stride + self.strips * strip_width::<S>()
                <= self.sums.len()
        );

        simd.enter(
            #[inline(always)]
            || {
                let mut strip = 0;
                while strip < self.strips {
                    // Few rows take several strips at once, to have enough sums in flight to hide
                    // the latency.
                    let remaining = self.strips - strip;
                    let ahead = match self.next_right {
                        Some(next) => next.as_ptr().wrapping_add(strip * self.strip_stride).cast(),
                        None => self.strip_start(strip).wrapping_add(simd.stream_lead()),
                    };
                    let stream = Cursor {
                        at: ahead,
                        advance: CACHE_LINE,
                    };
                    // SAFETY: the assertions above cover every row and strip.
                    strip += unsafe {
                        match self.rows {
                            1 => with_streams!(S, remaining, |N| self
                                .tile::<S, 1, N, PLAIN>(simd, 0, strip, stream)),
                            2 if const { S::TILES.strips == 2 } && remaining >= 4 => {
                                self.tile::<S, 2, 4, PLAIN>(simd, 0, strip, stream)
                            }
                            2 if remaining >= 2 => {
                                self.tile::<S, 2, 2, PLAIN>(simd, 0, strip, stream)
                            }
                            2 => self.tile::<S, 2, 1, PLAIN>(simd, 0, strip, stream),
                            _ if const { S::TILES.strips == 2 } && remaining >= 2 => {
                                self.all_rows::<S, 2>(simd, strip, stream)
                            }
                            _ => self.all_rows::<S, 1>(simd, strip, stream),
                        }
                    };
                }
            },
        );
    }

    #[inline(always)]
    fn strip_start(&self, strip: usize) -> *const u8 {
        self.right
            .as_ptr()
            .wrapping_add(strip * self.strip_stride)
            .cast()
    }

    /// Multiplies all the rows, of which there are at least three, by `STRIPS` strips. While the
    /// tiles go down these strips, each prefetches its share of the next ones. Returns the number
    /// of strips done.
    ///
    /// # Safety
    /// The strips must lie within those that `run` checked.
    #[inline(always)]
    unsafe fn all_rows<S: Simd, const STRIPS: usize>(
        &mut self,
        simd: S,
        strip: usize,
        stream: Cursor,
    ) -> usize {
        let step_bytes = F::TERMS * strip_width::<S>() * size_of::<F::Value>();
        let bytes = self.steps * step_bytes;
        let are_last = strip + STRIPS == self.strips;
        let are_read_whole = bytes == self.strip_stride * size_of::<F::Value>();
        // The memory to prefetch is whatever is read next.
        let next = match self.next_right {
            Some(next) if are_last => next.as_ptr().cast(),
            // After the last strips come the first ones' later steps.
            None if are_last && !are_read_whole => self.strip_start(0).wrapping_add(bytes),
            _ => self.strip_start(strip + STRIPS),
        };
        let tiles = self.rows.div_ceil(TILE_ROWS);
        let mut row = 0;
        let mut ahead = if tiles == 1 {
            stream
        } else {
            Cursor {
                at: next,
                advance: CACHE_LINE.div_ceil(tiles),
            }
        };

        // One full tile is held back if the last loop would otherwise have only one or two rows.
        let full_tiles =
            self.rows / TILE_ROWS - usize::from(matches!(self.rows % TILE_ROWS, 1 | 2));
        let keeps = const { keeps_widened::<S, F>() }
            && 2 * self.steps * strip_width::<S>() <= self.widened.len();
        // The full tiles share the prefetching, if there are enough that each needs at most one
        // line in a round.
        if (keeps || const { !keeps_widened::<S, F>() })
            && full_tiles * CACHE_LINE >= UNROLLED * step_bytes
        {
            let advance = (UNROLLED * step_bytes).div_ceil(full_tiles);
            for tile in 0..full_tiles {
                let ahead = Cursor {
                    at: next.wrapping_add(tile * self.steps / UNROLLED * advance),
                    advance,
                };
                unsafe {
                    match tile {
                        _ if const { !keeps_widened::<S, F>() } => {
                            self.tile::<S, 6, STRIPS, SHARED>(simd, row, strip, ahead)
                        }
                        0 => self.tile::<S, 6, STRIPS, KEEPING>(simd, row, strip, ahead),
                        _ => self.tile::<S, 6, STRIPS, KEPT>(simd, row, strip, ahead),
                    };
                }
                row += TILE_ROWS;
            }
            ahead.advance = 0;
        }
        while row < self.rows {
            // Two tiles of four beat one of six and one of two, which would wait on its own sums.
            let rows = match self.rows - row {
                7 | 8 => 4,
                remaining => remaining.min(TILE_ROWS),
            };
            unsafe {
                match rows {
                    6 => self.tile::<S, 6, STRIPS, PLAIN>(simd, row, strip, ahead),
                    5 => self.tile::<S, 5, STRIPS, PLAIN>(simd, row, strip, ahead),
                    4 => self.tile::<S, 4, STRIPS, PLAIN>(simd, row, strip, ahead),
                    _ => self.tile::<S, 3, STRIPS, PLAIN>(simd, row, strip, ahead),
                };
            }
            row += rows;
            ahead.at = ahead.at.wrapping_add(bytes / CACHE_LINE * ahead.advance);
        }
        STRIPS
    }

    /// Multiplies `ROWS` rows by `STRIPS` strips, with all the sums in registers. The indices `r`
    /// and `s` count rows and strips, and `half` picks one of a strip's two vectors. Returns the
    /// number of strips done.
    ///
    /// # Safety
    /// The tile must lie within the rows and strips that `run` checked. If its kind uses `widened`,
    /// that must have room for all its steps.
    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "constant indices keep the sums in registers"
    )]
    unsafe fn tile<S: Simd, const ROWS: usize, const STRIPS: usize, const KIND: u8>(
        &mut self,
        simd: S,
        row: usize,
        strip: usize,
        mut ahead: Cursor,
    ) -> usize {
        unsafe {
            let mut left = self.left.as_ptr().add(row * LEFT_STRIDE);
            let mut right = self.right.as_ptr().add(strip * self.strip_stride);
            let mut widened = self.widened.as_mut_ptr();
            let out = self.sums.as_mut_ptr();
            let stride = self.sums_stride;
            let out = out.add(row * stride + strip * strip_width::<S>());
            let out_at =
                |r: usize, s: usize, half: usize| out.add(r * stride + (2 * s + half) * S::LANES);

            let mut sums = [[[simd.splat(0.0); 2]; STRIPS]; ROWS];
            if self.carry {
                for r in 0..ROWS {
                    for s in 0..STRIPS {
                        sums[r][s] = [simd.load(out_at(r, s, 0)), simd.load(out_at(r, s, 1))];
                    }
                }
            }
            let step_values = F::TERMS * strip_width::<S>();
            let strip_stride = self.strip_stride;
            let step_bytes = step_values * size_of::<F::Value>();
            let strip_bytes = strip_stride * size_of::<F::Value>();
            macro_rules! prefetch_strips {
                ($prefetch:ident) => {{
                    let line = ahead.next();
                    for s in 0..STRIPS {
                        simd.$prefetch(line.wrapping_add(s * strip_bytes));
                    }
                }};
            }
            macro_rules! step {
                ($index:expr) => {{
                    if KIND == PLAIN {
                        for _ in
                            $index * step_bytes / CACHE_LINE..($index + 1) * step_bytes / CACHE_LINE
                        {
                            prefetch_strips!(prefetch);
                        }
                    }
                    let mut columns = [[simd.splat(0.0); 2]; STRIPS];
                    for s in 0..STRIPS {
                        let kept = widened.wrapping_add(($index * STRIPS + s) * strip_width::<S>());
                        columns[s] = if KIND == KEPT {
                            Float32::load_step(simd, kept)
                        } else {
                            F::load_step(simd, right.add(s * strip_stride + $index * step_values))
                        };
                        if KIND == KEEPING {
                            simd.store(kept, columns[s][0]);
                            simd.store(kept.add(S::LANES), columns[s][1]);
                        }
                    }
                    for r in 0..ROWS {
                        let term = simd.splat(*left.add(r * LEFT_STRIDE + $index));
                        for s in 0..STRIPS {
                            for half in 0..2 {
                                sums[r][s][half] =
                                    F::accumulate(simd, term, columns[s][half], sums[r][s][half]);
                            }
                        }
                    }
                }};
            }
            macro_rules! advance {
                ($steps:expr) => {
                    left = left.add($steps);
                    right = right.add($steps * step_values);
                    widened = widened.wrapping_add($steps * STRIPS * strip_width::<S>());
                };
            }
            let mut upcoming = (KIND != PLAIN).then(|| self.upcoming.take(self.steps / UNROLLED));
            for _ in 0..self.steps / UNROLLED {
                if let Some(upcoming) = &mut upcoming {
                    simd.prefetch_far(upcoming.next());
                    prefetch_strips!(prefetch_far);
                }
                step!(0);
                step!(1);
                step!(2);
                step!(3);
                advance!(UNROLLED);
            }
            for _ in 0..self.steps % UNROLLED {
                step!(0);
                advance!(1);
            }
            for r in 0..ROWS {
                for s in 0..STRIPS {
                    simd.store(out_at(r, s, 0), sums[r][s][0]);
                    simd.store(out_at(r, s, 1), sums[r][s][1]);
                }
            }
        }
        STRIPS
    }
}
