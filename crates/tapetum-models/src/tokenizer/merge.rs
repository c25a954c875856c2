//! The merging that tiktoken, tekken and SentencePiece's BPE share. None has a list of merges: any two neighbours
//! whose union is a token may join.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Stands for an offset where there is no part.
const NONE: usize = usize::MAX;

/// Two neighbouring parts whose union is a token. The order is that in which they are joined.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    start: usize,
    end: usize,
}

/// Starts from parts of these `lengths`, which add up to `text`. Joins the two neighbours whose union has the lowest
/// rank, the leftmost first, until no union has a rank.
pub fn merge(
    text: &[u8],
    lengths: impl Iterator<Item = usize>,
    rank: impl Fn(&[u8]) -> Option<u32>,
) -> Vec<&[u8]> {
    // The parts are a linked list. For the part that starts at each byte, these hold where it ends and where the one
    // before it starts.
    let mut ends = vec![NONE; text.len()];
    let mut previous = vec![NONE; text.len() + 1];
    let mut start = 0;
    for length in lengths {
        ends[start] = start + length;
        previous[start + length] = start;
        start += length;
    }

    let pair_at = |ends: &[usize], start: usize| {
        let middle = *ends.get(start)?;
        let end = *ends.get(middle)?;
        let rank = rank(&text[start..end])?;
        Some(Reverse(Pair { rank, start, end }))
    };
    let mut pairs: BinaryHeap<_> = (0..text.len())
        .filter_map(|start| pair_at(&ends, start))
        .collect();
    while let Some(Reverse(Pair { start, end, .. })) = pairs.pop() {
        let middle = ends[start];
        // One of its parts may have been joined to another since the pair was queued.
        if ends.get(middle) != Some(&end) {
            continue;
        }
        ends[start] = end;
        ends[middle] = NONE;
        previous[end] = start;
        pairs.extend(pair_at(&ends, previous[start]));
        pairs.extend(pair_at(&ends, start));
    }

    let mut parts = Vec::new();
    let mut start = 0;
    while start < text.len() {
        parts.push(&text[start..ends[start]]);
        start = ends[start];
    }
    parts
}
