//! How much a step may compute.

use std::ops::Range;

use super::sequences::Schedulable;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub pages: usize,
    pub sequences: usize,
    /// A ceiling on a step's rows. One indivisible span may go over it.
    pub step_tokens: usize,
    /// What a step may spend on prefill while other sequences decode, in the units of the next two.
    pub step_cost: usize,
    pub token_cost: usize,
    /// Added to a token's cost for each token before it.
    pub context_cost: usize,
    /// Up to this many rows, a step is bound by reading the weights, so speculative tokens cost next to nothing.
    pub memory_bound_rows: usize,
}

impl Budget {
    fn cost(&self, tokens: &Range<usize>) -> usize {
        tokens.len() * (self.token_cost + self.context_cost * tokens.start.midpoint(tokens.end))
    }
}

/// What is left of a step's budget.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub rows: usize,
    pub cost: usize,
}

impl Allowance {
    pub fn after(self, budget: &Budget, tokens: &Range<usize>) -> Self {
        Self {
            rows: self.rows.saturating_sub(tokens.len()),
            cost: self.cost.saturating_sub(budget.cost(tokens)),
        }
    }

    /// The start of `tokens` that fits: at least one token, and never a part of an indivisible span.
    pub fn affordable(
        self,
        budget: &Budget,
        sequence: &impl Schedulable,
        tokens: Range<usize>,
    ) -> Range<usize> {
        let first = tokens.start;
        let ends = first + 1..=tokens.end.min(first + self.rows);
        let end = ends
            .take_while(|&end| budget.cost(&(first..end)) <= self.cost)
            .last()
            .unwrap_or(first + 1);
        match sequence.indivisible(end) {
            Some(span) if span.start > first => first..span.start,
            Some(span) => first..span.end,
            None => first..end,
        }
    }
}
