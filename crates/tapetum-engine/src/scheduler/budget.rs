//! How much a step may compute.

use std::ops::Range;

use super::sequences::Schedulable;
use super::sliding::Window;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The size of the KV cache.
    pub pages: usize,
    /// It is `None` for a model whose layers all keep every token.
    pub window: Option<Window>,
    /// The size of the pool for the layers that have that window.
    pub sliding_pages: usize,
    /// The number of slots for recurrent states. It is 0 for a model that has none.
    pub state_slots: usize,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// A ceiling on a step's rows. One indivisible span may go over it.
    pub step_tokens: usize,
    /// What a step may spend on prefill while other sequences decode, in multiply-adds.
    pub step_cost: usize,
    /// The multiply-adds of one token, apart from attention.
    pub token_cost: usize,
    /// Attention adds this to a token's cost for each token before it.
    pub context_cost: usize,
    /// Up to this many rows, a step is bound by reading the weights, so speculative tokens cost
    /// next to nothing.
    pub memory_bound_rows: usize,
}

impl Budget {
    /// The most sequences of one call in a step that other calls want too. Their rows cost a third
    /// of a step's prefill, so a call with many choices slows the others less than a long prompt.
    pub fn rows_for_one_call(&self) -> usize {
        let affordable = self.step_cost / self.token_cost.max(1) / 3;
        affordable.min(self.step_tokens / 2).max(1)
    }

    fn cost(&self, tokens: &Range<usize>) -> usize {
        let mean_context = tokens.start.midpoint(tokens.end);
        tokens.len() * (self.token_cost + self.context_cost * mean_context)
    }
}

/// What is left of a step's budget.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub rows: usize,
    pub cost: usize,
}

impl Allowance {
    /// Returns what is left once `tokens` are paid for.
    pub fn after(self, budget: &Budget, tokens: &Range<usize>) -> Self {
        Self {
            rows: self.rows.saturating_sub(tokens.len()),
            cost: self.cost.saturating_sub(budget.cost(tokens)),
        }
    }

    /// Returns the first of `tokens` that fit. That is at least one token, and never only a part of
    /// an indivisible span.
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
