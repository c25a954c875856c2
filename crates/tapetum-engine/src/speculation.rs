//! Speculation by prompt lookup: where the last few tokens have been seen before, it guesses that
//! what followed then follows now.
//!
//! It only saves steps. Each token is still drawn from its own logits, so it never changes an
//! answer.

/// A shorter match than this is too often chance.
const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 8;
const MAX_SPECULATIVE_TOKENS: usize = 7;
/// A match is sought only this many tokens back, which bounds the time taken for each token.
const SEARCH_WINDOW: usize = 16 * 1024;

#[derive(Clone, Default)]
pub struct PromptLookup {
    /// The speculative tokens for the next step.
    pub tokens: Vec<u32>,
    /// How many tokens to propose. It grows while they are accepted.
    length: usize,
    /// The first token that would be proposed. It is kept even when `length` is zero, so that
    /// speculation can start again when a guess that cost nothing turns out right.
    first_guess: Option<u32>,
}

impl PromptLookup {
    /// Proposes at most `room` tokens, after a step that added the last `gained` ones to `history`.
    pub fn update(&mut self, history: &[u32], gained: usize, room: usize) {
        let first_gained = history[history.len() - gained];
        let accepted_all = self.first_guess == Some(first_gained) && gained > self.tokens.len();
        self.length = if accepted_all {
            (2 * self.length + 1).min(MAX_SPECULATIVE_TOKENS)
        } else {
            gained - 1
        };
        let window = &history[history.len().saturating_sub(SEARCH_WINDOW)..];
        let following = continuation(window);
        self.first_guess = following.first().copied();
        // The continuation runs up to the end of the history, after which the same match recurs.
        let repeated = following.iter().copied().cycle();
        self.tokens = repeated.take(self.length.min(room)).collect();
    }
}

/// Returns what came after an earlier occurrence of the end of `history`. It takes the longest
/// match, and the latest of those that are equally long.
fn continuation(history: &[u32]) -> &[u32] {
    let match_length = |end: usize| {
        let pairs = history[..end].iter().rev().zip(history.iter().rev());
        pairs
            .take(LONGEST_MATCH)
            .take_while(|(a, b)| a == b)
            .count()
    };
    let matches = (SHORTEST_MATCH..history.len()).map(|end| (match_length(end), end));
    match matches.max() {
        Some((length, end)) if length >= SHORTEST_MATCH => &history[end..],
        _ => &[],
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
            lookup.update(&history, tokens.len(), 100);
            lookup.tokens.clone()
        };
        assert_eq!(after(&[3]), [0_u32; 0]);
        assert_eq!(after(&[4]), [5]);
        assert_eq!(after(&[5, 6]), [7, 8, 9]);
        assert_eq!(after(&[7, 8, 9, 10]), [11, 12, 13, 14, 15, 16, 17]);
        assert_eq!(after(&[11, 99]), [0_u32; 0]);
    }
}
