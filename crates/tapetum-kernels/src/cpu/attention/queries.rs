//! The order in which attention takes its queries.

use std::ops::Range;

use super::flash::QUERY_BLOCK;

/// The row and the query head of each query in one block.
///
/// The `group_size` query heads that share `key_head` are neighbours, so that its keys are read
/// once for all of them. The block starts at query number `first` of `rows`, counted in that order.
pub fn query_block(
    rows: &Range<usize>,
    key_head: usize,
    group_size: usize,
    first: usize,
) -> impl Iterator<Item = (usize, usize)> + Clone {
    let end = (rows.len() * group_size).min(first + QUERY_BLOCK);
    (first..end).map(move |index| {
        let row = rows.start + index / group_size;
        let head = key_head * group_size + index % group_size;
        (row, head)
    })
}
