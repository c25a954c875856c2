//! Finds where the end of a history has been seen before.

use std::ops::RangeInclusive;

/// Returns what came after an earlier occurrence of the end of `history`, or nothing if no match is
/// long enough. It takes the longest match within `lengths`, and the latest of those that are
/// equally long.
pub fn continuation<T: PartialEq>(history: &[T], lengths: RangeInclusive<usize>) -> &[T] {
    let (shortest, longest) = lengths.into_inner();
    let match_length = |end: usize| {
        let pairs = history[..end].iter().rev().zip(history.iter().rev());
        pairs.take(longest).take_while(|(a, b)| a == b).count()
    };
    let matches = (shortest..history.len()).map(|end| (match_length(end), end));
    match matches.max() {
        Some((length, end)) if length >= shortest => &history[end..],
        _ => &[],
    }
}
