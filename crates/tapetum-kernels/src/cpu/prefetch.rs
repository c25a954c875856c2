//! Software prefetching. The addresses here are only hints, and are never dereferenced.

use super::memory::CACHE_LINE;
use crate::simd::Simd;

/// The next address to prefetch, which moves on by a fixed stride.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub at: *const u8,
    /// The stride, in bytes.
    pub advance: usize,
}

impl Cursor {
    #[inline(always)]
    pub fn next(&mut self) -> *const u8 {
        let at = self.at;
        self.at = at.wrapping_add(self.advance);
        at
    }
}

/// Rows that a product's caller will need next. The tiles prefetch them a line at a time, between
/// their multiply-adds.
#[derive(Clone, Copy)]
pub struct Upcoming {
    /// The start of the current row.
    row: *const u8,
    /// The number of rows that remain, with the current one.
    rows: usize,
    /// The bytes from one row to the next.
    stride: usize,
    /// The bytes to prefetch in each row.
    length: usize,
    /// The bytes of the current row that cursors have covered.
    taken: usize,
}

impl Upcoming {
    pub const NOTHING: Self = Self::rows(&0.0, 0, 0, 0);

    /// `stride` and `length` count values.
    pub const fn rows(first: *const f32, rows: usize, stride: usize, length: usize) -> Self {
        Self {
            row: first.cast(),
            rows,
            stride: 4 * stride,
            length: 4 * length,
            taken: 0,
        }
    }

    /// A cursor that covers the next piece of a row in `moves` moves.
    #[inline(always)]
    pub fn take(&mut self, moves: usize) -> Cursor {
        if self.rows == 0 || moves == 0 {
            // The row after the last may not be mapped. No TLB keeps such an address, so each
            // prefetch of it would walk the page tables.
            return Cursor {
                at: std::ptr::from_ref(self).cast(),
                advance: 0,
            };
        }
        let at = self.row.wrapping_add(self.taken);
        let bytes = (self.length - self.taken).min(moves * CACHE_LINE);
        self.taken += bytes;
        if self.taken == self.length {
            self.row = self.row.wrapping_add(self.stride);
            self.rows -= 1;
            self.taken = 0;
        }
        Cursor {
            at,
            advance: (bytes as u32).div_ceil(moves as u32) as usize,
        }
    }
}

/// Prefetches every line of `values` into the first-level cache.
#[inline(always)]
pub fn request<S: Simd, T>(simd: S, values: &[T]) {
    let start = values.as_ptr().cast::<u8>();
    for line in (0..size_of_val(values)).step_by(CACHE_LINE) {
        simd.prefetch(start.wrapping_add(line));
    }
}

/// Evaluates `$body` with the constant `$count` set to the number of strips that a single row
/// should read side by side, when `$left` strips remain. Memory gives a thread a third more
/// bandwidth in eight streams than in one, so the count is as large as the registers allow.
macro_rules! with_streams {
    ($simd:ty, $left:expr, |$count:ident| $body:expr) => {
        if const { <$simd>::TILES.streams == 9 } {
            with_streams!(@among [9, 8, 7, 6, 5, 4, 3, 2], $left.div_ceil($left.div_ceil(9)), $count, $body)
        } else {
            with_streams!(@among [4, 2], $left, $count, $body)
        }
    };
    (@among [$($choice:literal),*], $wanted:expr, $count:ident, $body:expr) => {
        match $wanted {
            $($choice.. => {
                const $count: usize = $choice;
                $body
            })*
            _ => {
                const $count: usize = 1;
                $body
            }
        }
    };
}
pub(crate) use with_streams;
