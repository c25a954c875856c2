//! Orders prompts for prefill by weighted fair queueing.
//!
//! A prompt's deadline is when it would be done if every step were split evenly among keys and their
//! calls. Prompts are computed one after another in that order, so equal ones keep the order of
//! their arrival, a short one overtakes a long one, and none is overtaken for ever.

use std::collections::HashMap;

use crate::owner::Owner;

/// A prompt that is ready for prefill.
pub struct Pending {
    pub owner: Owner,
    pub tokens_left: usize,
    pub deadline: Option<usize>,
}

#[derive(Default)]
pub struct Deadlines {
    /// The tokens of prefill that a key would have had if it had always wanted some.
    clock: usize,
    /// The number of keys that have prompts in this step.
    keys: usize,
}

impl Deadlines {
    /// Gives a deadline to each prompt that has none.
    pub fn assign(&mut self, prompts: &mut [Pending]) {
        let mut latest: HashMap<Owner, usize> = HashMap::new();
        let mut calls_by_key: HashMap<usize, usize> = HashMap::new();
        let mut order: Vec<&mut Pending> = prompts.iter_mut().collect();
        order.sort_by_key(|prompt| prompt.deadline.is_none());
        for prompt in order {
            let calls = calls_by_key.entry(prompt.owner.key).or_default();
            let latest = latest.entry(prompt.owner).or_insert_with(|| {
                *calls += 1;
                self.clock
            });
            let due = *latest + prompt.tokens_left * *calls;
            *latest = (*latest).max(*prompt.deadline.get_or_insert(due));
        }
        self.keys = calls_by_key.len();
    }

    /// Notes that the step computes this many tokens of those prompts.
    pub fn advance(&mut self, tokens: usize) {
        self.clock += tokens.div_ceil(self.keys.max(1));
    }
}
