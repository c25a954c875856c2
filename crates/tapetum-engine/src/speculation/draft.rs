//! When to ask a model's layer for multi-token prediction for a guess.
//!
//! A guess costs a pass over the output head, which is a third of a small model's step. So where
//! guesses keep failing, they are asked for ever more seldom.

/// This many failures in a row are still bad luck.
const TOLERATED_MISSES: u32 = 2;
/// The longest pause is 2 to this power steps.
const MAX_DOUBLINGS: u32 = 5;

#[derive(Clone, Default)]
pub struct DraftPace {
    /// The guess that awaits the next token.
    guess: Option<u32>,
    misses: u32,
    /// The steps to wait before the next guess.
    pause: usize,
}

impl DraftPace {
    pub fn is_due(&self) -> bool {
        self.pause == 0
    }

    pub fn guess(&mut self, token: u32) {
        self.guess = Some(token);
    }

    /// Takes the first token that a step has drawn.
    pub fn observe(&mut self, drawn: u32) {
        match self.guess.take() {
            None => self.pause = self.pause.saturating_sub(1),
            Some(guess) if guess == drawn => self.misses = 0,
            Some(_) => {
                self.misses += 1;
                if self.misses > TOLERATED_MISSES {
                    self.pause = 1 << (self.misses - TOLERATED_MISSES).min(MAX_DOUBLINGS);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DraftPace;

    #[test]
    fn guesses_that_fail_become_rare_until_one_is_right() {
        let mut pace = DraftPace::default();
        let mut guesses_in = |steps: usize, drawn: u32| {
            let mut guesses = 0;
            for _ in 0..steps {
                if pace.is_due() {
                    pace.guess(1);
                    guesses += 1;
                }
                pace.observe(drawn);
            }
            guesses
        };
        // The pauses are 2, 4, 8, 16, 32 and 32 steps.
        assert_eq!(guesses_in(102, 0), 8);
        assert_eq!(guesses_in(50, 1), 50);
    }
}
