//! The innermost loops of a scaled product, which keep a tile's sums in registers.

use super::arithmetic::{Arithmetic, enter};
use super::layout::{BlockLayout, LEFT_HEADER};
use crate::cpu::format::strip_width;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::prefetch::{Cursor, Upcoming};
use crate::cpu::product::LEFT_STRIDE;
use crate::simd::{MAX_LANES, Simd};

/// The number of steps in one round of a tile's loop, unless a lane holds more.
pub const ROUND_STEPS: usize = 4;

/// What the first block of a sum is added to. It is as wide as the widest tile.
static NO_SUMS: [f32; 9 * 2 * MAX_LANES] = [0.0; _];

/// One tile of `ROWS` rows by `STRIPS` strips after another, down the same strips. Each slice starts
/// at the first tile's row, strip and block.
pub struct Tiles<'a> {
    pub count: usize,
    pub layout: BlockLayout,
    /// The number of steps in all the blocks.
    pub steps: usize,
    pub left: &'a [f32],
    pub right: &'a [f32],
    pub strip_stride: usize,
    /// For [crossed](super::crossed) words, the columns' own products in each block of the one strip.
    pub column_products: &'a [f32],
    pub sums: &'a mut [f32],
    pub sums_stride: usize,
    /// Whether `sums` already holds earlier blocks.
    pub carry: bool,
    /// What to prefetch for the first strip. It moves once for each line that is read, or with
    /// `SPARSE` once in each round.
    pub ahead: &'a mut Cursor,
    /// The bytes from there to what is prefetched for the next strip.
    pub ahead_stride: usize,
    /// Only `SPARSE` tiles prefetch these.
    pub upcoming: &'a mut Upcoming,
}

/// The sums of one block: `[row][strip][half of the strip]`.
type Parts<S, const ROWS: usize, const STRIPS: usize> = [[[<S as Simd>::Vector; 2]; STRIPS]; ROWS];

#[allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]
impl Tiles<'_> {
    #[inline(never)]
    pub fn run<S, A, const ROWS: usize, const STRIPS: usize, const SPARSE: bool>(mut self, simd: S)
    where
        S: Simd,
        A: Arithmetic,
    {
        assert!(STRIPS * strip_width::<S>() <= NO_SUMS.len());
        assert!(self.layout.has_zeros || A::BITS == 16);
        if const { A::IS_CROSSED } {
            let blocks = self.steps.div_ceil(self.layout.steps);
            assert!(STRIPS == 1 && blocks * strip_width::<S>() <= self.column_products.len());
        }
        let last_row = self.count * ROWS - 1;
        let right_length = self.layout.right_length::<S, A>(self.steps);
        assert!(last_row * LEFT_STRIDE + self.layout.left_length(self.steps) <= self.left.len());
        assert!((STRIPS - 1) * self.strip_stride + right_length <= self.right.len());
        assert!(last_row * self.sums_stride + STRIPS * strip_width::<S>() <= self.sums.len());
        enter::<S, A>(
            simd,
            #[inline(always)]
            || {
                for tile in 0..self.count {
                    // SAFETY: the assertions cover every row, strip and block.
                    unsafe { self.multiply::<S, A, ROWS, STRIPS, SPARSE>(simd, tile * ROWS) };
                }
            },
        );
    }

    /// Multiplies the tile that starts at `row`. The indices `r` and `s` count rows and strips.
    ///
    /// # Safety
    /// The slices must cover the tile, as `run` checks, and it must be called inside [`enter`].
    #[inline(always)]
    unsafe fn multiply<S, A, const ROWS: usize, const STRIPS: usize, const SPARSE: bool>(
        &mut self,
        simd: S,
        row: usize,
    ) where
        S: Simd,
        A: Arithmetic,
    {
        let width = strip_width::<S>();
        let strip_stride = self.strip_stride;
        let ahead_stride = self.ahead_stride;
        let mut ahead = *self.ahead;
        let mut left = self.left.as_ptr().wrapping_add(row * LEFT_STRIDE);
        let mut right = self.right.as_ptr();
        let mut column_products = self.column_products.as_ptr();
        let mut upcoming = SPARSE.then(|| self.upcoming.take(self.steps / ROUND_STEPS));

        macro_rules! prefetch_strips {
            ($prefetch:ident) => {{
                let line = ahead.next();
                for s in 0..STRIPS {
                    simd.$prefetch(line.wrapping_add(s * ahead_stride));
                }
            }};
        }
        macro_rules! prefetch_lines {
            ($words:expr) => {
                if const { !SPARSE } {
                    for _ in 0..($words * 4_usize).div_ceil(CACHE_LINE) {
                        prefetch_strips!(prefetch);
                    }
                }
            };
        }

        let mut done = 0;
        while done < self.steps {
            let steps = self.layout.steps.min(self.steps - done);
            let left_header = left;
            let right_header = right;
            let mut parts: Parts<S, ROWS, STRIPS> = [[[simd.splat(0.0); 2]; STRIPS]; ROWS];
            if const { A::IS_CROSSED } {
                for r in 0..ROWS {
                    let of_row =
                        simd.splat(unsafe { *left.add(r * LEFT_STRIDE + LEFT_HEADER - 1) });
                    for half in 0..2 {
                        let of_columns = unsafe { simd.load(column_products.add(half * S::LANES)) };
                        parts[r][0][half] = simd.sub_integers(of_row, of_columns);
                    }
                }
                column_products = column_products.wrapping_add(width);
            }
            prefetch_lines!(self.layout.header::<S>());
            left = left.wrapping_add(LEFT_HEADER);
            right = right.wrapping_add(self.layout.header::<S>());

            // It multiplies the `$load`th pair of vectors from `right`, in each strip.
            macro_rules! multiply_lanes {
                ($load:expr) => {{
                    prefetch_lines!(width);
                    for step in 0..A::STEPS_IN_LANE {
                        let mut codes = [[simd.splat(0.0); 2]; STRIPS];
                        for s in 0..STRIPS {
                            for half in 0..2 {
                                let offset = s * strip_stride + $load * width + half * S::LANES;
                                let lanes = unsafe { simd.load(right.add(offset)) };
                                codes[s][half] = A::unpack(simd, lanes, step);
                            }
                        }
                        for r in 0..ROWS {
                            let offset = r * LEFT_STRIDE + $load * A::STEPS_IN_LANE + step;
                            let inputs = simd.splat(unsafe { *left.add(offset) });
                            for s in 0..STRIPS {
                                for half in 0..2 {
                                    let part = &mut parts[r][s][half];
                                    *part = unsafe {
                                        A::accumulate(simd, inputs, codes[s][half], *part)
                                    };
                                }
                            }
                        }
                    }
                }};
            }
            // It multiplies the step `$step` and the next.
            macro_rules! multiply_two_steps {
                ($step:expr) => {
                    if const { A::IS_CROSSED } {
                        prefetch_lines!(2 * width);
                        for r in 0..ROWS {
                            unsafe {
                                let words = left.add(r * LEFT_STRIDE + $step);
                                let inputs = [simd.splat(*words), simd.splat(*words.add(1))];
                                let codes = right.add($step * width);
                                parts[r][0] = simd.dot_crossed_words(inputs, codes, parts[r][0]);
                            }
                        }
                    } else {
                        multiply_lanes!($step);
                        multiply_lanes!($step + 1);
                    }
                };
            }
            macro_rules! advance {
                ($loads:expr) => {
                    left = left.wrapping_add($loads * A::STEPS_IN_LANE);
                    right = right.wrapping_add($loads * width);
                };
            }

            // Only a tile that is bound by arithmetic gains from an unrolled loop.
            let mut loads = steps / A::STEPS_IN_LANE;
            if const { ROWS > 2 && A::STEPS_IN_LANE == 1 } {
                for _ in 0..loads / ROUND_STEPS {
                    if let Some(upcoming) = &mut upcoming {
                        simd.prefetch_far(upcoming.next());
                        prefetch_strips!(prefetch_far);
                    }
                    multiply_two_steps!(0);
                    multiply_two_steps!(2);
                    advance!(ROUND_STEPS);
                }
                loads %= ROUND_STEPS;
            }
            for _ in 0..loads {
                multiply_lanes!(0);
                advance!(1);
            }

            let carry = self.carry || done > 0;
            let headers = [left_header, right_header];
            unsafe { self.add_block::<S, A, ROWS, STRIPS>(simd, row, headers, parts, carry) };
            done += steps;
        }
        *self.ahead = ahead;
    }

    /// Takes the zero points out of a block's bare sums, applies both sides' scales, and adds the
    /// results to the outputs.
    ///
    /// # Safety
    /// As for [`Tiles::multiply`], whose block the headers must belong to.
    #[inline(always)]
    unsafe fn add_block<S: Simd, A: Arithmetic, const ROWS: usize, const STRIPS: usize>(
        &mut self,
        simd: S,
        row: usize,
        [left, right]: [*const f32; 2],
        parts: Parts<S, ROWS, STRIPS>,
        carry: bool,
    ) {
        let width = strip_width::<S>();
        macro_rules! add_all {
            (zeros: $has_zeros:literal) => {
                for r in 0..ROWS {
                    let left = left.add(r * LEFT_STRIDE);
                    let out = self.sums.as_mut_ptr().add((row + r) * self.sums_stride);
                    let earlier = if carry { out } else { NO_SUMS.as_ptr() };
                    for s in 0..STRIPS {
                        let right = right.add(s * self.strip_stride);
                        for half in 0..2 {
                            let mut part = parts[r][s][half];
                            if const { A::TERMS > 1 } {
                                part = simd.to_float(part);
                            }
                            if $has_zeros {
                                let zeros = simd.split_bf16(simd.load(right.add(width)));
                                part = simd.mul_add(zeros[half], simd.splat(*left.add(1)), part);
                            }
                            let scaled = simd.mul(part, simd.splat(*left));
                            let factors = simd.load(right.add(half * S::LANES));
                            let column = s * width + half * S::LANES;
                            let sum = simd.mul_add(scaled, factors, simd.load(earlier.add(column)));
                            simd.store(out.add(column), sum);
                        }
                    }
                }
            };
        }
        // Only 16-bit codes ever come without zero points.
        unsafe {
            if const { A::BITS == 16 } && !self.layout.has_zeros {
                add_all!(zeros: false);
            } else {
                add_all!(zeros: true);
            }
        }
    }
}
