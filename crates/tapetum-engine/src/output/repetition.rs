//! Notices that an answer has fallen into a loop, by the rule of vLLM's `repetition_detection`.

use std::ops::RangeInclusive;

use crate::request::RepetitionDetection;

impl RepetitionDetection {
    /// The sizes of the patterns that can have recurred within `length` tokens.
    fn pattern_sizes(self, length: usize) -> RangeInclusive<usize> {
        let largest = match self.min_count {
            0 | 1 => 0,
            _ => self.max_pattern_size.min(length.saturating_sub(1)),
        };
        self.min_pattern_size.max(1)..=largest
    }

    /// Judges the end of an answer's tokens, or of its bytes. The time grows with
    /// `max_pattern_size` times the length.
    pub fn ends_in_loop<T: PartialEq>(self, answer: &[T]) -> bool {
        self.pattern_sizes(answer.len()).any(|size| {
            let pattern = &answer[answer.len() - size..];
            let repeats = answer.rchunks(size).take_while(|&chunk| chunk == pattern);
            repeats.count() >= self.min_count
        })
    }
}

/// Judges an answer token by token, with one comparison for each size of pattern.
#[derive(Clone, Default)]
pub struct LoopWatch {
    /// For each size from the smallest, how many of the last tokens equal the one that far back.
    matched: Vec<usize>,
}

impl LoopWatch {
    /// Returns whether `answer` loops. It must be one token longer at each call.
    pub fn push(&mut self, rule: RepetitionDetection, answer: &[u32]) -> bool {
        let last = answer.len() - 1;
        let sizes = rule.pattern_sizes(answer.len());
        self.matched.resize(sizes.clone().count(), 0);
        let mut is_loop = false;
        for (size, matched) in sizes.zip(&mut self.matched) {
            if answer[last - size] == answer[last] {
                *matched += 1;
            } else {
                *matched = 0;
            }
            is_loop |= *matched >= size.saturating_mul(rule.min_count - 1);
        }
        is_loop
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{LoopWatch, RepetitionDetection};

    #[test]
    fn a_loop_is_a_whole_number_of_repeats_at_the_end() {
        let rule = RepetitionDetection {
            min_pattern_size: 2,
            max_pattern_size: 3,
            min_count: 3,
        };
        assert!(rule.ends_in_loop(&[9, 1, 2, 1, 2, 1, 2]));
        assert!(!rule.ends_in_loop(&[9, 2, 1, 2, 1, 2]));
        assert!(!rule.ends_in_loop(&[1, 2, 1, 2, 1, 2, 9]));
        assert!(!rule.ends_in_loop(&[1, 2, 3, 4].repeat(3)));
        assert!(!rule.ends_in_loop(&[1; 5]));
        assert!(rule.ends_in_loop(&[1; 6]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn watching_agrees_with_judging_each_prefix(
            answer in prop::collection::vec(0..2_u32, 1..40),
            min_pattern_size in 0..4_usize,
            max_pattern_size in prop_oneof![0..6_usize, Just(usize::MAX)],
            min_count in prop_oneof![0..5_usize, Just(usize::MAX)],
        ) {
            let rule = RepetitionDetection { min_pattern_size, max_pattern_size, min_count };
            let mut watch = LoopWatch::default();
            for length in 1..=answer.len() {
                prop_assert_eq!(watch.push(rule, &answer[..length]), rule.ends_in_loop(&answer[..length]));
            }
        }
    }
}
