//! The size of a page, and the launches that rotate keys and write them to pages with their values.

use crate::cuda::builder::{Builder, threads_for};
use crate::cuda::libraries::Address;
use crate::cuda::memory::values;
use crate::cuda::program::{Values, words};
use crate::{Columns, DType, Fused, Heads, Matrix, PAGE_TOKENS};

const LARGEST_HEAD: usize = 512;
/// The sizes that heads are padded to for the tensor cores.
pub const FLASH_HEADS: [usize; 6] = [64, 80, 96, 112, 128, 256];

/// The number of columns that a head of `size` takes in a page.
pub fn padded_size(dtype: DType, size: usize) -> usize {
    match FLASH_HEADS.into_iter().find(|&padded| size <= padded) {
        Some(padded) if dtype != DType::F32 => padded,
        _ => size.next_multiple_of(8),
    }
}

/// The number of stored values that one key head has in a page, for its keys and its values.
pub fn head_page(dtype: DType, size: usize) -> usize {
    2 * PAGE_TOKENS * padded_size(dtype, size)
}

/// The columns of a matrix from one column on.
#[derive(Clone, Copy)]
pub struct Strided {
    pub values: Values,
    /// The number of values from one row to the next.
    pub stride: usize,
}

impl Strided {
    pub fn whole(matrix: &Matrix) -> Self {
        Self {
            values: values(matrix),
            stride: matrix.width(),
        }
    }

    pub fn of(columns: Columns<'_>) -> Self {
        Self::whole(columns.matrix).skip(columns.first)
    }

    pub fn skip(self, columns: usize) -> Self {
        Self {
            values: self.values.skip(columns),
            ..self
        }
    }
}

/// One layer's pages, in the KV cache or in scratch memory.
#[derive(Clone, Copy)]
pub struct Pages {
    pub first: Address,
    /// The number of values from one page to the next.
    pub stride: usize,
}

impl Builder {
    pub fn rotate(&mut self, matrix: &Matrix, heads: usize, angles: &Matrix) {
        let size = angles.width();
        assert!(matrix.rows() == angles.rows() && heads * size <= matrix.width());
        let arguments = words![values(matrix), matrix.width(), heads, size, values(angles)];
        let threads = threads_for(heads * size.div_ceil(16), 512);
        self.launch("rotate", [matrix.rows(), 1, 1], threads, arguments);
    }

    /// Writes the keys and the values in `sources` to pages. The same kernel first rotates `fused`,
    /// if it has angles.
    ///
    /// `places` is a list like vLLM's slot mapping: row `r` becomes token `places[r]`, counted
    /// through all the pages. If it is null, row `r` becomes token `r`.
    pub(super) fn store_keys(
        &mut self,
        rows: usize,
        fused: Option<&Fused<'_>>,
        sources: [Strided; 2],
        heads: Heads,
        places: Address,
        pages: Pages,
    ) {
        assert!(heads.size <= LARGEST_HEAD);
        let mut rotated_heads = 0;
        let mut arguments = words![Values::NULL, rotated_heads, Values::NULL];
        if let Some(fused) = fused
            && let Some(angles) = fused.angles
        {
            assert_eq!((angles.rows(), angles.width()), (rows, heads.size));
            rotated_heads = heads.query + heads.key_value;
            arguments = words![values(fused.matrix), rotated_heads, values(angles)];
        }
        // A block of eight rows writes whole lines of a page. Few rows are done sooner with a block
        // for each.
        let has_many_rows = rows > 2 * self.card.multiprocessors;
        let row_shift: usize = if has_many_rows { 3 } else { 0 };
        let padded = padded_size(self.dtype, heads.size);
        let [keys, values] = sources;
        arguments.extend(words![
            keys.values,
            keys.stride,
            values.values,
            values.stride,
            rows,
            row_shift,
            places,
            heads.key_value,
            heads.size,
            padded,
            pages.first,
            pages.stride
        ]);

        // A thread rotates 16 values of a row, and then stores 8 of its keys and values.
        let rotating_threads = rotated_heads * heads.size.div_ceil(16);
        let storing_threads = heads.key_value * padded / 8;
        let threads = threads_for(rotating_threads.max(storing_threads) << row_shift, 512);
        let grid = [rows.div_ceil(1 << row_shift), 1, 1];
        self.launch("store_keys", grid, threads, arguments);
    }
}
