//! Prompt lookup: where the last few tokens have been seen before, it guesses that what followed
//! then follows now.

use std::ops::RangeInclusive;

use super::suffix::continuation;

/// A shorter match than these is too often chance.
const MATCH_LENGTHS: RangeInclusive<usize> = 3..=8;
/// A match is sought only this many tokens back, which bounds the time taken for each token.
const SEARCH_WINDOW: usize = 16 * 1024;

#[derive(Clone, Default)]
pub struct PromptLookup {
    /// The last proposal, whether or not the step has taken it.
    proposed: Vec<u32>,
    /// How many tokens to propose. It grows while they are accepted.
    length: usize,
    /// The first token that would be proposed. It is kept even when `length` is zero, so that
    /// speculation can start again when a guess that cost nothing turns out right.
    first_guess: Option<u32>,
}

impl PromptLookup {
    /// Proposes tokens after a step that added the last `gained` ones to `history`. Proposals grow
    /// up to `longest`, and this one has at most `room` tokens.
    pub fn propose(
        &mut self,
        history: &[u32],
        gained: usize,
        longest: usize,
        room: usize,
    ) -> Vec<u32> {
        let new_tokens = &history[history.len() - gained..];
        let pairs = self.proposed.iter().zip(new_tokens);
        let accepted = pairs.take_while(|(guess, token)| guess == token).count();
        let accepted_all =
            self.first_guess == Some(new_tokens[0]) && accepted == self.proposed.len();
        self.length = if accepted_all {
            (2 * self.length + 1).min(longest)
        } else {
            accepted.min(gained - 1)
        };
        let window = &history[history.len().saturating_sub(SEARCH_WINDOW)..];
        let following = continuation(window, MATCH_LENGTHS);
        self.first_guess = following.first().copied();
        // The continuation runs up to the end of the history, after which the same match recurs.
        let repeated = following.iter().copied().cycle();
        self.proposed = repeated.take(self.length.min(room)).collect();
        self.proposed.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::PromptLookup;

    #[test]
    fn proposals_grow_while_the_answer_copies_and_end_when_it_stops() {
        let mut history: Vec<u32> = (0..40).chain(0..3).collect();
        let mut lookup = PromptLookup::default();
        let mut after = |tokens: &[u32]| {
            history.extend(tokens);
            lookup.propose(&history, tokens.len(), 7, 100)
        };
        assert_eq!(after(&[3]), [0_u32; 0]);
        assert_eq!(after(&[4]), [5]);
        assert_eq!(after(&[5, 6]), [7, 8, 9]);
        assert_eq!(after(&[7, 8, 9, 10]), [11, 12, 13, 14, 15, 16, 17]);
        assert_eq!(after(&[11, 99]), [0_u32; 0]);
    }
}
