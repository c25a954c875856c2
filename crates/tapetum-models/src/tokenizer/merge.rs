//! The merging that tiktoken, tekken and SentencePiece's BPE share. None has a list of merges: any two neighbours
//! whose union is a token may join.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Starts from parts of these `lengths`, which add up to `text`, and joins the two neighbours whose union has the lowest rank, the
/// leftmost first, until no union has one.
pub fn merge(
    text: &[u8],
    lengths: impl Iterator<Item = usize>,
    rank: impl Fn(&[u8]) -> Option<u32>,
) -> Vec<&[u8]> {
    // For the part that starts at each byte, where it ends and where the one before it starts.
    let (mut ends, mut previous) = (
        vec![usize::MAX; text.len()],
        vec![usize::MAX; text.len() + 1],
    );
    lengths.fold(0, |start, length| {
        (ends[start], previous[start + length]) = (start + length, start);
        start + length
    });
    let union = |ends: &[usize], start: usize| {
        let end = *ends.get(*ends.get(start)?)?;
        Some(Reverse((rank(&text[start..end])?, start, end)))
    };
    let mut unions: BinaryHeap<_> = (0..text.len())
        .filter_map(|start| union(&ends, start))
        .collect();
    while let Some(Reverse((_, start, end))) = unions.pop() {
        let middle = ends[start];
        if ends.get(middle) == Some(&end) {
            (ends[start], ends[middle], previous[end]) = (end, usize::MAX, start);
            unions.extend(
                [previous[start], start]
                    .into_iter()
                    .filter_map(|start| union(&ends, start)),
            );
        }
    }
    let starts = std::iter::successors(Some(0), |&start| ends.get(start).copied())
        .take_while(|&start| start < text.len());
    starts.map(|start| &text[start..ends[start]]).collect()
}
