//! The keys that one row of sparse attention reads, among those that it could see.

use std::ops::Range;

use crate::ChosenGroups;
use crate::cpu::memory::values;

#[derive(Clone, Copy)]
pub struct Selection<'a> {
    /// The numbers of its groups, in rising order.
    numbers: &'a [f32],
    group: usize,
    /// It reads every key from this one on, since they make no whole group.
    tail: usize,
}

impl<'a> Selection<'a> {
    /// Returns `None` for a row that reads all the `tokens` that it sees.
    pub fn of_row(chosen: ChosenGroups<'a>, row: usize, tokens: usize) -> Option<Self> {
        let budget = chosen.numbers.width();
        chosen.leaves_out_any(tokens).then(|| Self {
            numbers: &values(chosen.numbers)[row * budget..][..budget],
            group: chosen.group,
            tail: tokens - tokens % chosen.group,
        })
    }

    /// The first key of each of its groups that starts among `keys`.
    fn starts(self, keys: &Range<usize>) -> impl Iterator<Item = usize> {
        let start = move |&number: &f32| number as usize * self.group;
        let before = self.numbers.partition_point(|n| start(n) < keys.start);
        let later = self.numbers[before..].iter().map(start);
        later.take_while(|&start| start < keys.end)
    }

    /// `keys` start where a group does.
    pub fn reads_any(self, keys: &Range<usize>) -> bool {
        self.tail < keys.end || self.starts(keys).next().is_some()
    }

    /// Rules out the keys that it does not read. `scores` are those of `keys`, which start where a
    /// group does.
    pub fn hide_others(self, keys: &Range<usize>, scores: &mut [f32]) {
        let mut hidden_from = keys.start;
        let tail = self.tail.min(keys.end);
        for shown_from in self.starts(keys).chain([tail]) {
            if hidden_from < shown_from {
                scores[hidden_from - keys.start..shown_from - keys.start].fill(f32::NEG_INFINITY);
            }
            hidden_from = shown_from + self.group;
        }
    }
}
