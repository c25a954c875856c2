//! Chooses the groups of tokens that each row of sparse attention reads.

use crate::cuda::builder::{Builder, threads_for};
use crate::cuda::memory::values;
use crate::cuda::program::words;
use crate::{Indexer, Matrix, PagedBatch};

/// A block of `score_groups` has four warps, and a multiprocessor runs this many blocks at once.
const SCORING_THREADS: usize = 128;
const SCORING_BLOCKS: usize = 4;
const MAX_CHOOSING_THREADS: usize = 256;

impl Builder {
    pub fn choose_groups(
        &mut self,
        [queries, keys]: [&Matrix; 2],
        indexer: &Indexer,
        batch: PagedBatch<'_>,
        cache: &Matrix,
        out: &Matrix,
    ) {
        assert!(!values(cache).is_bf16 && !values(out).is_bf16);
        let tables = self.page_tables(batch.runs);
        // Each is an `IndexedRow` of `kernels/indexer.cuh`.
        let mut rows: Vec<[u32; 2]> = Vec::new();
        for (run, &table) in batch.runs.iter().zip(&tables.starts) {
            let tokens = run.start + 1..=run.start + run.rows.len();
            rows.extend(tokens.map(|tokens| [table as u32, tokens as u32]));
        }
        let row_list = self.repeated_list(0, &rows);
        let rows_from = |first: usize| row_list + (first * size_of::<[u32; 2]>()) as u64;
        let group_keys = |first_row: usize| {
            words![
                values(cache),
                tables.address,
                rows_from(first_row),
                indexer.group,
                indexer.size
            ]
        };
        let mut arguments = group_keys(0);
        arguments.extend(words![values(keys)]);
        let threads = threads_for(indexer.size, 256);
        self.launch("store_group_keys", [rows.len(), 1, 1], threads, arguments);

        // The launches of a recording may not depend on how long its sequences are.
        let longest = rows.iter().map(|&[_, tokens]| tokens as usize).max();
        let most_tokens = match longest {
            Some(longest) if !self.is_recording() => longest,
            _ => indexer.context,
        };
        let score_stride = most_tokens.div_ceil(indexer.group);
        let scores = self.scratch.sums.address;
        let pass_rows = self.scratch.sums.bytes / (score_stride * size_of::<f32>());
        for first in (0..rows.len()).step_by(pass_rows) {
            let count = pass_rows.min(rows.len() - first);
            let mut arguments = group_keys(first);
            arguments.extend(words![
                values(queries).skip(first * queries.width()),
                indexer.heads,
                indexer.budget,
                scores,
                score_stride
            ]);
            let to_fill_card = (SCORING_BLOCKS * self.card.multiprocessors).div_ceil(count);
            let grid = [count, to_fill_card.min(score_stride.div_ceil(4)), 1];
            self.launch("score_groups", grid, SCORING_THREADS, arguments);

            let arguments = words![
                rows_from(first),
                indexer.group,
                indexer.budget,
                scores,
                score_stride,
                values(out).skip(first * indexer.budget)
            ];
            let threads = threads_for(score_stride.div_ceil(8), MAX_CHOOSING_THREADS);
            self.launch("choose_groups", [count, 1, 1], threads, arguments);
        }
    }
}
