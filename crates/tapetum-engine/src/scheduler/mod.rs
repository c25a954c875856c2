//! Decides what each step computes. It is a state machine over integers, and knows no tensors and
//! no HTTP.
//!
//! Sequences are kept oldest first. Those that hold pages are always a prefix of that order, so the
//! oldest can always finish, and it is the youngest that is preempted when the cache is full.

mod budget;
mod pages;
mod sequences;
mod states;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

use tapetum_kernels::PAGE_TOKENS;

use self::budget::Allowance;
pub use self::budget::Budget;
pub use self::pages::PageKey;
use self::pages::PagePool;
pub use self::sequences::{RequestId, Schedulable, SequenceId, Sequences};
use self::states::SequenceStates;
pub use self::states::StatePool;

/// With no sequence decoding, a step may cost this many times more.
const PREFILL_ONLY_FACTOR: usize = 4;

/// A sequence's share of the KV cache and of the recurrent states.
#[derive(Default)]
pub struct Allocation {
    pub pages: Vec<u32>,
    pub states: SequenceStates,
    /// The number of tokens whose keys and values are in `pages`.
    pub computed: usize,
    /// The number of tokens that were found in the prefix cache when the sequence first came to
    /// them.
    pub cached: usize,
    /// The most tokens that it had computed when it was preempted. Finding those again is no cache
    /// hit.
    preempted_at: usize,
    /// The sequence's version when the pages were computed.
    version: usize,
}

/// A sequence's tokens in one step. They run past its length where they include speculative ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub sequence: SequenceId,
    pub tokens: Range<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub running: usize,
    pub waiting: usize,
    pub pages: usize,
    pub state_slots: usize,
}

/// What the prefix cache has of a sequence's next tokens.
#[derive(Default)]
struct CacheHit {
    /// The pages that it may skip.
    pages: Vec<u32>,
    /// The recurrent state at their end.
    snapshot: Option<u32>,
    /// The number of cached pages after those, which are of no use without a later snapshot.
    pages_without_snapshot: usize,
}

pub struct Scheduler {
    budget: Budget,
    pool: PagePool,
    /// It is `None` for a model without recurrent layers.
    states: Option<StatePool>,
    order: Vec<SequenceId>,
    /// The first this many sequences of `order` hold pages.
    running: usize,
    allocations: HashMap<SequenceId, Allocation>,
}

impl Scheduler {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            pool: PagePool::new(budget.pages),
            states: (budget.state_slots > 0).then(|| StatePool::new(budget.state_slots)),
            order: Vec::new(),
            running: 0,
            allocations: HashMap::new(),
        }
    }

    pub fn add(&mut self, id: SequenceId, sequences: &impl Sequences) {
        let allocation = Allocation {
            version: sequences.get(id).version(),
            ..Allocation::default()
        };
        self.order.push(id);
        self.allocations.insert(id, allocation);
    }

    pub fn running(&self) -> &[SequenceId] {
        &self.order[..self.running]
    }

    pub fn waiting(&self) -> &[SequenceId] {
        &self.order[self.running..]
    }

    pub fn allocation(&self, id: SequenceId) -> &Allocation {
        &self.allocations[&id]
    }

    /// Borrows an allocation beside the pool that its pages come from.
    fn allocation_mut(&mut self, id: SequenceId) -> (&mut Allocation, &mut PagePool) {
        let allocation = self.allocations.get_mut(&id);
        (
            allocation.expect("the sequence has been added"),
            &mut self.pool,
        )
    }

    /// Borrows a sequence's states beside their pool, if the model has any.
    fn states_mut(&mut self, id: SequenceId) -> Option<(&mut SequenceStates, &mut StatePool)> {
        let allocation = self.allocations.get_mut(&id);
        let states = &mut allocation.expect("the sequence has been added").states;
        Some((states, self.states.as_mut()?))
    }

    pub fn usage(&self) -> Usage {
        let available_slots = self.states.as_ref().map_or(0, StatePool::available);
        Usage {
            running: self.running,
            waiting: self.waiting().len(),
            pages: self.budget.pages - self.pool.available(),
            state_slots: self.budget.state_slots - available_slots,
        }
    }

    /// Forgets the sequences for which `keeps` is false, and frees their pages.
    pub fn retain(&mut self, mut keeps: impl FnMut(SequenceId) -> bool) {
        let were_running = self.running;
        for (place, id) in std::mem::take(&mut self.order).into_iter().enumerate() {
            if keeps(id) {
                self.order.push(id);
                continue;
            }
            self.release(id);
            self.allocations.remove(&id);
            if place < were_running {
                self.running -= 1;
            }
        }
    }

    fn release(&mut self, id: SequenceId) {
        let (allocation, pool) = self.allocation_mut(id);
        pool.release(&std::mem::take(&mut allocation.pages));
        allocation.computed = 0;
        if let Some((states, pool)) = self.states_mut(id) {
            pool.release(states);
        }
    }

    /// Adds a sequence, just after `parent`, that begins with the parent's computed tokens and
    /// shares their pages. The caller must copy the page that both will write to, if one is
    /// returned, before the next step.
    pub fn fork(&mut self, parent: SequenceId, child: SequenceId) -> Option<(u32, u32)> {
        let original = &self.allocations[&parent];
        let full_pages = original.computed / PAGE_TOKENS;
        let mut allocation = Allocation {
            pages: original.pages[..full_pages].to_vec(),
            computed: full_pages * PAGE_TOKENS,
            version: original.version,
            ..Allocation::default()
        };
        for &page in &allocation.pages {
            self.pool.share(page);
        }
        // Without a free page, the child computes the tokens of the last one again.
        let mut copy = None;
        if original.computed > allocation.computed
            && let Some(page) = self.pool.take()
        {
            copy = Some((original.pages[full_pages], page));
            allocation.pages.push(page);
            allocation.computed = original.computed;
        }
        let is_at_parents_end = allocation.computed == original.computed;
        if let Some(pool) = &mut self.states {
            allocation.states = pool.fork(&original.states);
        }
        self.allocations.insert(child, allocation);
        // A state cannot go back by a few tokens, so such a child starts again from a snapshot.
        if self.states.is_some() && !is_at_parents_end {
            self.release(child);
        }

        let place = self
            .order
            .iter()
            .position(|&id| id == parent)
            .expect("the parent has been added");
        self.order.insert(place + 1, child);
        if place < self.running {
            self.running += 1;
        }
        copy
    }

    /// Gives every running sequence pages for all its tokens, and admits waiting ones in order
    /// while there is room.
    pub fn allocate(&mut self, sequences: &impl Sequences) {
        self.release_stale_pages(sequences);
        self.grow_running(sequences);
        self.admit_waiting(sequences);
    }

    fn release_stale_pages(&mut self, sequences: &impl Sequences) {
        for place in 0..self.order.len() {
            let id = self.order[place];
            let version = sequences.get(id).version();
            let (allocation, _) = self.allocation_mut(id);
            if allocation.version != version {
                allocation.version = version;
                self.release(id);
            }
        }
    }

    /// When pages run out, the youngest sequence is preempted, which may be the one that needs
    /// them.
    fn grow_running(&mut self, sequences: &impl Sequences) {
        let mut place = 0;
        while place < self.running {
            let id = self.order[place];
            let sequence = sequences.get(id);
            self.take_cached_pages(id, &sequence);
            while place < self.running && !self.make_room(id, sequence.length()) {
                self.preempt_youngest();
            }
            place += 1;
        }
    }

    fn admit_waiting(&mut self, sequences: &impl Sequences) {
        while self.running < self.budget.sequences
            && let Some(&id) = self.waiting().first()
            && self.has_room_for(id, sequences)
        {
            let sequence = sequences.get(id);
            self.take_cached_pages(id, &sequence);
            assert!(self.make_room(id, sequence.length()));
            self.running += 1;
        }
    }

    /// The youngest running sequence loses its pages, and is computed again when there is room.
    fn preempt_youngest(&mut self) {
        self.running -= 1;
        let id = self.order[self.running];
        let (allocation, _) = self.allocation_mut(id);
        allocation.preempted_at = allocation.preempted_at.max(allocation.computed);
        self.release(id);
    }

    fn has_room_for(&self, id: SequenceId, sequences: &impl Sequences) -> bool {
        let sequence = sequences.get(id);
        let cached = self.find_cached(&sequence, 0).pages;
        let shared = cached
            .iter()
            .filter(|&&page| self.pool.is_used(page))
            .count();
        let needed = sequence.length().div_ceil(PAGE_TOKENS) - shared;
        // A page stays spare for each sequence that has tokens to compute, or the newcomer would be
        // preempted at once.
        let mut spare = 0;
        for &running in self.running() {
            if self.allocations[&running].computed < sequences.get(running).length() {
                spare += 1;
            }
        }
        let states = self.states.as_ref();
        needed + spare <= self.pool.available()
            && states.is_none_or(StatePool::has_room_for_sequence)
    }

    fn cached_page(&self, sequence: &impl Schedulable, page: usize) -> Option<u32> {
        // The last token is always computed, for its logits.
        let has_last_token = (page + 1) * PAGE_TOKENS >= sequence.length();
        if has_last_token || !sequence.may_use_cache() {
            return None;
        }
        self.pool.find(sequence.page_key(page)?)
    }

    fn find_cached(&self, sequence: &impl Schedulable, first_page: usize) -> CacheHit {
        let cached = (first_page..).map_while(|page| self.cached_page(sequence, page));
        let mut hit = CacheHit {
            pages: cached.collect(),
            ..CacheHit::default()
        };
        let Some(states) = &self.states else {
            return hit;
        };
        while !hit.pages.is_empty() {
            let key = sequence.page_key(first_page + hit.pages.len() - 1);
            hit.snapshot = key.and_then(|key| states.find(key));
            if hit.snapshot.is_some() {
                break;
            }
            hit.pages.pop();
            hit.pages_without_snapshot += 1;
        }
        hit
    }

    /// Skips over the sequence's next pages, as far as the prefix cache has them.
    fn take_cached_pages(&mut self, id: SequenceId, sequence: &impl Schedulable) {
        let first_page = self.allocations[&id].computed / PAGE_TOKENS;
        let hit = self.find_cached(sequence, first_page);
        let (allocation, pool) = self.allocation_mut(id);
        for (index, &page) in (first_page..).zip(&hit.pages) {
            pool.share(page);
            match allocation.pages.get_mut(index) {
                Some(own) => {
                    pool.release(&[*own]);
                    *own = page;
                }
                None => allocation.pages.push(page),
            }
            let end = (index + 1) * PAGE_TOKENS;
            let seen_before = allocation.computed.max(allocation.preempted_at);
            allocation.cached += end.saturating_sub(seen_before);
            allocation.computed = end;
        }
        let Some((states, pool)) = self.states_mut(id) else {
            return;
        };
        if let Some(slot) = hit.snapshot {
            pool.resume(states, slot);
        }
        if hit.pages_without_snapshot > 0 {
            let cached_pages = first_page + hit.pages.len() + hit.pages_without_snapshot;
            states.set_branch_point(cached_pages * PAGE_TOKENS);
        }
    }

    /// Gives a sequence pages for its `length` tokens, and a slot for its next state. Returns false
    /// if either runs out.
    fn make_room(&mut self, id: SequenceId, length: usize) -> bool {
        if !self.grow(id, length) {
            return false;
        }
        let has_work = self.allocations[&id].computed < length;
        match self.states_mut(id) {
            Some((states, pool)) if has_work => pool.reserve(states),
            _ => true,
        }
    }

    /// Takes pages until the sequence has room for `tokens`. Returns false if they run out first.
    pub fn grow(&mut self, id: SequenceId, tokens: usize) -> bool {
        let (allocation, pool) = self.allocation_mut(id);
        while allocation.pages.len() * PAGE_TOKENS < tokens {
            let Some(page) = pool.take() else {
                return false;
            };
            allocation.pages.push(page);
        }
        true
    }

    /// Plans a step: one row for each sequence that decodes, then prefill within the budget, then
    /// speculative tokens.
    pub fn plan(&mut self, sequences: &impl Sequences) -> Vec<Chunk> {
        let mut decodes = Vec::new();
        let mut prefills = Vec::new();
        for chunk in self.ready_chunks(sequences).take(self.budget.sequences) {
            let is_decode = chunk.tokens.start + 1 == sequences.get(chunk.sequence).length();
            if is_decode {
                decodes.push(chunk);
            } else {
                prefills.push(chunk);
            }
        }
        decodes.truncate(self.budget.step_tokens);

        let prefills = self.plan_prefill(prefills, decodes.len(), sequences);
        for chunk in decodes.iter().chain(&prefills) {
            if let Some((states, pool)) = self.states_mut(chunk.sequence) {
                pool.plan(states, &chunk.tokens, &sequences.get(chunk.sequence));
            }
        }
        let prefill_rows: usize = prefills.iter().map(|chunk| chunk.tokens.len()).sum();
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
            let capacity = self.allocations[sequence].pages.len() * PAGE_TOKENS;
            let mut count = wanted_end.min(capacity) - tokens.end;
            if let Some((states, pool)) = self.states_mut(*sequence) {
                count = pool.plan_speculation(states, count);
            }
            tokens.end += count;
            free_rows -= count;
        }
    }

    /// Records that a sequence's first `computed` tokens are in its pages, and offers the full ones
    /// to the prefix cache.
    pub fn commit(&mut self, id: SequenceId, computed: usize, sequences: &impl Sequences) {
        let sequence = sequences.get(id);
        let (allocation, pool) = self.allocation_mut(id);
        let is_current = allocation.version == sequence.version();
        if is_current {
            for page in allocation.computed / PAGE_TOKENS..computed / PAGE_TOKENS {
                if let Some(key) = sequence.page_key(page) {
                    allocation.pages[page] = pool.publish(allocation.pages[page], key);
                }
            }
        }
        allocation.computed = computed;
        if let Some((states, pool)) = self.states_mut(id) {
            pool.commit(states, computed, &sequence, is_current);
        }
    }
}
