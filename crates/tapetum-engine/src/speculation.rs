//! Speculation by prompt lookup: where the last few tokens have been seen before, it guesses that what followed then
//! follows now.
//!
//! It only saves steps. Each token is still drawn from its own logits, so it never changes an answer.

/// A shorter match is too often chance.
const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 8;
const MAX_SPECULATIVE_TOKENS: usize = 7;
/// How far back a match is sought, which bounds the time taken on each token.
const REACH: usize = 16 * 1024;

#[derive(Clone, Default)]
pub struct PromptLookup {
    pub tokens: Vec<u32>,
    /// Grows while guesses are accepted. At zero, guesses are checked against the answer but not computed.
    length: usize,
    guess: Option<u32>,
}

impl PromptLookup {
    /// `history` has just gained the last `gained` tokens. It will propose at most `room`.
    pub fn update(&mut self, history: &[u32], gained: usize, room: usize) {
        let all_right = self.guess.is_some()
            && self.guess == history.get(history.len() - gained).copied()
            && gained > self.tokens.len();
        self.length = if all_right {
            (2 * self.length + 1).min(MAX_SPECULATIVE_TOKENS)
        } else {
            gained - 1
        };
        let following = continuation(&history[history.len().saturating_sub(REACH)..]);
        self.guess = following.first().copied();
        self.tokens = following
            .iter()
            .cycle()
            .take(self.length.min(room))
            .copied()
            .collect();
    }
}

/// What came after the longest, and then the latest, earlier occurrence of the end of `history`.
fn continuation(history: &[u32]) -> &[u32] {
    let matched = |end: usize| {
        history[..end]
            .iter()
            .rev()
            .zip(history.iter().rev())
            .take(LONGEST_MATCH)
            .take_while(|(a, b)| a == b)
            .count()
    };
    let best = (SHORTEST_MATCH..history.len())
        .map(|end| (matched(end), end))
        .max();
    best.filter(|&(length, _)| length >= SHORTEST_MATCH)
        .map_or(&[], |(_, end)| &history[end..])
}

#[cfg(test)]
mod tests {
    use super::PromptLookup;

    #[test]
    fn proposals_grow_while_the_answer_copies_and_end_when_it_stops() {
        let (mut history, mut lookup): (Vec<u32>, _) =
            ((0..40).chain(0..3).collect(), PromptLookup::default());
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
