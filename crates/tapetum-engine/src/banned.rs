//! Token sequences that an answer never completes, indexed so that a draw does not read them all.

use std::collections::{BTreeSet, HashMap};

#[derive(Debug, Default)]
pub struct BannedSequences {
    /// The last tokens of the sequences, by all the tokens before them.
    ends: HashMap<Vec<u32>, BTreeSet<u32>>,
    /// The lengths of the keys of `ends`.
    start_lengths: BTreeSet<usize>,
    highest_token: Option<u32>,
}

impl BannedSequences {
    pub fn insert(&mut self, sequence: &[u32]) {
        let Some((&last, start)) = sequence.split_last() else {
            return;
        };
        self.ends.entry(start.to_vec()).or_default().insert(last);
        self.start_lengths.insert(start.len());
        self.highest_token = self.highest_token.max(sequence.iter().copied().max());
    }

    pub(crate) fn highest_token(&self) -> Option<u32> {
        self.highest_token
    }

    /// The tokens that may not follow `answer`.
    pub(crate) fn after(&self, answer: &[u32]) -> Vec<u32> {
        let mut tokens = Vec::new();
        for length in self.start_lengths.range(..=answer.len()) {
            if let Some(ends) = self.ends.get(&answer[answer.len() - length..]) {
                tokens.extend(ends);
            }
        }
        tokens
    }
}
