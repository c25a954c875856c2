//! The order in which attention takes its queries, and how many it takes at once.

use std::ops::Range;

/// The most queries that share one pass over the keys.
pub const QUERY_BLOCK: usize = 48;
/// With this many tasks for each thread, the threads end nearly together.
pub const TASKS_PER_THREAD: usize = 4;

/// The size of the blocks into which a loop over `num_queries` queries is cut. Smaller blocks read
/// the keys more often, so they are only for a loop that would have too few tasks.
pub fn block_size(num_queries: usize, threads: usize) -> usize {
    if threads > 1 && num_queries < QUERY_BLOCK * TASKS_PER_THREAD * threads {
        QUERY_BLOCK / 2
    } else {
        QUERY_BLOCK
    }
}

/// Queries that share one pass over a key head.
///
/// The `group_size` query heads that share `key_head` are neighbours, so that its keys are read
/// once for all of them. Queries are numbered in that order, from the first head of `first_row`.
#[derive(Clone)]
pub struct QueryBlock {
    pub key_head: usize,
    first_row: usize,
    group_size: usize,
    numbers: Range<usize>,
}

impl QueryBlock {
    /// Block number `index` of `rows`, among blocks of `size` queries. It is empty if the rows end
    /// before it.
    pub fn new(
        rows: &Range<usize>,
        key_head: usize,
        group_size: usize,
        size: usize,
        index: usize,
    ) -> Self {
        Self {
            key_head,
            first_row: rows.start,
            group_size,
            numbers: index * size..(rows.len() * group_size).min((index + 1) * size),
        }
    }

    /// The row and the query head of each query.
    pub fn queries(&self) -> impl ExactSizeIterator<Item = (usize, usize)> {
        self.numbers.clone().map(|number| {
            let row = self.first_row + number / self.group_size;
            let head = self.key_head * self.group_size + number % self.group_size;
            (row, head)
        })
    }

    /// The rows that have a query in it.
    pub fn rows(&self) -> Range<usize> {
        let first = self.first_row + self.numbers.start / self.group_size;
        first..self.first_row + self.numbers.end.div_ceil(self.group_size)
    }
}
