//! Cuts a call of paged attention into tasks.
//!
//! A task is usually one block of queries with all its keys. A decode step has only one such block
//! for each key head and stream, so the keys of a long one are split among several tasks. How the
//! work is cut never changes a result.

use std::ops::Range;

use super::queries::{QUERY_BLOCK, QueryBlock, TASKS_PER_THREAD, block_size};
use crate::{Heads, PagedBatch, PagedRun};

/// The keys of a sequence are cut into blocks of this many. At 4,096 tokens, two key heads give 64.
pub const KEY_BLOCK: usize = 128;
/// The room for the partials of split keys, for each thread. They should stay in the caches.
const PARTIAL_BYTES_PER_THREAD: usize = 256 << 10;

/// A block of queries with some blocks of its keys.
#[derive(Clone)]
pub struct Task<'a> {
    pub pages: &'a [u32],
    pub block: QueryBlock,
    /// The keys that any of the queries sees.
    keys: Range<usize>,
    /// Where the keys are split, this is the number of the task's first partial. It leaves one for
    /// each block of keys and, within that, for each query.
    pub first_partial: Option<usize>,
}

impl Task<'_> {
    pub fn key_blocks(&self) -> Range<usize> {
        self.keys.start / KEY_BLOCK..self.keys.end.div_ceil(KEY_BLOCK)
    }

    /// The number of its scores, which measures its work.
    pub fn scores(&self) -> usize {
        self.block.queries().len() * self.keys.len()
    }

    fn num_partials(&self) -> usize {
        self.block.queries().len() * self.key_blocks().len()
    }
}

/// One query whose keys were split.
pub struct Merge {
    pub row: usize,
    pub head: usize,
    /// The numbers of its partials, in the order of their keys.
    pub partials: std::iter::StepBy<Range<usize>>,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub tasks: Vec<Task<'a>>,
    pub merges: Vec<Merge>,
    pub num_partials: usize,
}

impl<'a> Plan<'a> {
    pub fn new(batch: PagedBatch<'a>, heads: Heads, threads: usize, partial_bytes: usize) -> Self {
        let cut = |run: &PagedRun<'a>, size| whole_tasks(batch, run, heads, size);
        let runs: Vec<_> = batch.runs.iter().map(|run| cut(run, QUERY_BLOCK)).collect();
        let scores: Vec<_> = runs.iter().flatten().map(Task::scores).collect();
        let are_equal = scores.iter().all(|&count| count == scores[0]);
        // Whether every thread gets the same work if each task is split in so many parts.
        let is_even = |parts: usize| are_equal && (scores.len() * parts).is_multiple_of(threads);
        let total_scores: usize = scores.iter().sum();
        let wanted_scores = total_scores.div_ceil(TASKS_PER_THREAD * threads).max(1);
        let max_partials = threads * PARTIAL_BYTES_PER_THREAD / partial_bytes;
        let size = block_size(batch.visible.len() * heads.query, threads);

        let mut plan = Self::default();
        for (run, tasks) in batch.runs.iter().zip(runs) {
            let is_too_long = tasks.iter().any(|task| task.scores() > wanted_scores);
            let num_partials: usize = tasks.iter().map(Task::num_partials).sum();
            if threads == 1 || is_even(1) || !is_too_long {
                plan.tasks.extend(tasks);
            } else if plan.num_partials + num_partials <= max_partials {
                for task in tasks {
                    let most_parts = task.scores().div_ceil(wanted_scores);
                    let even_parts = (1..most_parts).find(|&parts| is_even(parts));
                    plan.split(task, even_parts.unwrap_or(most_parts));
                }
            } else {
                plan.tasks.extend(cut(run, size));
            }
        }
        plan
    }

    /// Adds the work of `whole` as up to `parts` tasks.
    fn split(&mut self, whole: Task<'a>, parts: usize) {
        let key_blocks = whole.key_blocks();
        let parts = parts.min(key_blocks.len());
        if parts <= 1 {
            return self.tasks.push(whole);
        }
        let first_partial = self.num_partials;
        let edge = |part: usize| {
            let key_block = key_blocks.start + key_blocks.len() * part / parts;
            (key_block * KEY_BLOCK).clamp(whole.keys.start, whole.keys.end)
        };
        for part in 0..parts {
            let task = Task {
                keys: edge(part)..edge(part + 1),
                first_partial: Some(self.num_partials),
                ..whole.clone()
            };
            self.num_partials += task.num_partials();
            self.tasks.push(task);
        }
        let num_queries = whole.block.queries().len();
        for (query, (row, head)) in whole.block.queries().enumerate() {
            self.merges.push(Merge {
                row,
                head,
                partials: (first_partial + query..self.num_partials).step_by(num_queries),
            });
        }
    }
}

/// One task for each key head and each block of `size` queries of a run.
fn whole_tasks<'a>(
    batch: PagedBatch<'a>,
    run: &PagedRun<'a>,
    heads: Heads,
    size: usize,
) -> Vec<Task<'a>> {
    let num_blocks = (run.rows.len() * heads.group_size()).div_ceil(size);
    let mut tasks = Vec::with_capacity(heads.key_value * num_blocks);
    for key_head in 0..heads.key_value {
        // A run's last rows see the most keys. They go first, so that the threads end together.
        for index in (0..num_blocks).rev() {
            let block = QueryBlock::new(&run.rows, key_head, heads.group_size(), size, index);
            let visible = &batch.visible[block.rows()];
            let first = visible.iter().map(|seen| seen.start).min().unwrap_or(0);
            let end = visible.iter().map(|seen| seen.end).max().unwrap_or(0);
            tasks.push(Task {
                pages: run.pages,
                block,
                keys: first..end,
                first_partial: None,
            });
        }
    }
    tasks
}
