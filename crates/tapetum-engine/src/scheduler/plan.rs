//! Chooses the tokens that a step computes, among those of the sequences that hold pages.

use super::budget::Allowance;
use super::deadlines::Pending;
use super::sequences::{Schedulable, Sequences};
use super::shares::by_turns;
use super::{Chunk, Scheduler};

/// With no sequence decoding, a step may cost this many times more.
const PREFILL_ONLY_FACTOR: usize = 4;

impl Scheduler {
    /// Plans a step of one token for each of these chunks, before the current step is committed.
    /// Returns false, and plans nothing, if one of them finds no room.
    pub fn plan_ahead(&mut self, chunks: &[Chunk]) -> bool {
        for Chunk { sequence, tokens } in chunks {
            let has_room = self.grow(*sequence, tokens.end)
                && self
                    .states_mut(*sequence)
                    .is_none_or(|(states, pool)| pool.reserve_ahead(states));
            if !has_room {
                return false;
            }
        }
        for chunk in chunks {
            if let Some((states, pool)) = self.states_mut(chunk.sequence) {
                pool.plan_ahead(states);
            }
        }
        true
    }

    /// Plans a step: one row for each sequence that decodes, then prefill within the budget, then
    /// speculative tokens.
    pub fn plan(&mut self, sequences: &impl Sequences) -> Vec<Chunk> {
        let mut decodes = Vec::new();
        let mut prefills = Vec::new();
        for chunk in self.chosen_chunks(sequences) {
            let is_decode = chunk.tokens.start + 1 == sequences.get(chunk.sequence).length();
            if is_decode {
                decodes.push(chunk);
            } else {
                prefills.push(chunk);
            }
        }
        decodes.truncate(self.budget.step_tokens);

        self.sort_by_deadline(&mut prefills, sequences);
        let prefills = self.plan_prefill(prefills, decodes.len(), sequences);
        for chunk in decodes.iter().chain(&prefills) {
            if let Some((states, pool)) = self.states_mut(chunk.sequence) {
                pool.plan(states, &chunk.tokens, &sequences.get(chunk.sequence));
            }
        }
        let prefill_rows: usize = prefills.iter().map(|chunk| chunk.tokens.len()).sum();
        self.deadlines.advance(prefill_rows);
        let rows = decodes.len() + prefill_rows;
        self.add_speculative_tokens(&mut decodes, rows, sequences);
        [decodes, prefills].concat()
    }

    /// For each running sequence, this gives all the tokens that could be computed now, if any.
    fn ready_chunks(&self, sequences: &impl Sequences) -> impl Iterator<Item = Chunk> {
        let chunks = self.running().iter().map(move |&id| {
            let computed = self.allocations[&id].computed;
            Chunk {
                sequence: id,
                tokens: computed..sequences.get(id).ready_until(computed),
            }
        });
        chunks.filter(|chunk| !chunk.tokens.is_empty())
    }

    /// Returns the ready chunks whose turn it is.
    fn chosen_chunks(&self, sequences: &impl Sequences) -> Vec<Chunk> {
        let with_owner = |chunk: Chunk| (self.owner(chunk.sequence), chunk);
        let ready = self.ready_chunks(sequences).map(with_owner).collect();
        let mut chosen = by_turns(ready, self.budget.rows_for_one_call());
        chosen.truncate(self.budget.sequences);
        chosen
    }

    fn sort_by_deadline(&mut self, prefills: &mut [Chunk], sequences: &impl Sequences) {
        let mut prompts = Vec::new();
        for Chunk { sequence, tokens } in &*prefills {
            let allocation = &self.allocations[sequence];
            prompts.push(Pending {
                owner: allocation.owner,
                tokens_left: sequences.get(*sequence).length() - tokens.start,
                deadline: allocation.deadline,
            });
        }
        self.deadlines.assign(&mut prompts);
        for (chunk, prompt) in prefills.iter().zip(prompts) {
            let (allocation, _) = self.allocation_mut(chunk.sequence);
            allocation.deadline = prompt.deadline;
        }
        prefills.sort_by_cached_key(|chunk| self.allocations[&chunk.sequence].deadline);
    }

    /// Chooses among the chunks that are `ready`, and cuts them to the step's budget.
    fn plan_prefill(
        &self,
        ready: Vec<Chunk>,
        decode_rows: usize,
        sequences: &impl Sequences,
    ) -> Vec<Chunk> {
        let budget = &self.budget;
        let factor = if decode_rows > 0 {
            1
        } else {
            PREFILL_ONLY_FACTOR
        };
        let mut left = Allowance {
            rows: budget.step_tokens - decode_rows,
            cost: budget.step_cost * factor,
        };

        // Short prompts go first, so that they do not wait for a long one, but get at most half of
        // the step.
        let reserved = Allowance {
            rows: left.rows.div_ceil(2).max(1),
            cost: (left.cost / 2).max(1),
        };
        let mut chunks = Vec::new();
        let mut long = Vec::new();
        for chunk in ready {
            let rest = left.after(budget, &chunk.tokens);
            if rest.rows >= reserved.rows && rest.cost >= reserved.cost {
                left = rest;
                chunks.push(chunk);
            } else {
                long.push(chunk);
            }
        }
        for Chunk { sequence, tokens } in long {
            if left.rows == 0 || left.cost == 0 {
                break;
            }
            let tokens = left.affordable(budget, &sequences.get(sequence), tokens);
            left = left.after(budget, &tokens);
            chunks.push(Chunk { sequence, tokens });
        }
        chunks
    }

    /// Adds speculative tokens for as long as the step, which has `rows` so far, stays bound by
    /// reading the weights.
    fn add_speculative_tokens(
        &mut self,
        decodes: &mut [Chunk],
        rows: usize,
        sequences: &impl Sequences,
    ) {
        let mut free_rows = self
            .budget
            .memory_bound_rows
            .min(self.budget.step_tokens)
            .saturating_sub(rows);
        for Chunk { sequence, tokens } in decodes {
            let proposed = sequences.get(*sequence).speculative_tokens();
            let wanted_end = tokens.end + proposed.min(free_rows);
            // No sequence is preempted for speculative tokens: those that find no page are dropped.
            self.grow(*sequence, wanted_end);
            let mut count = wanted_end.min(self.capacity(*sequence)) - tokens.end;
            if let Some((states, pool)) = self.states_mut(*sequence) {
                count = pool.plan_speculation(states, count);
            }
            tokens.end += count;
            free_rows -= count;
        }
    }
}
