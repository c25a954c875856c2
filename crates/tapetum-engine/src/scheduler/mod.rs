//! Decides what each step computes. It is a state machine over integers, and knows no tensors and
//! no HTTP.
//!
//! The sequences that hold pages are a prefix of one order, that of their admission. The first is
//! never preempted for another, so it can always finish. Keys and their calls take turns at being
//! admitted and at a step's rows, and the one that runs most gives way when the cache is full.

mod budget;
mod deadlines;
mod pages;
mod sequences;
mod shares;
mod sliding;
mod states;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

use tapetum_kernels::PAGE_TOKENS;
use tapetum_models::PoolKind;

use self::budget::Allowance;
pub use self::budget::Budget;
use self::deadlines::{Deadlines, Pending};
pub use self::pages::PageKey;
use self::pages::PagePool;
pub use self::sequences::{RequestId, Schedulable, SequenceId, Sequences};
use self::shares::{Shares, by_turns};
pub use self::sliding::Window;
use self::sliding::{SlidingPages, SlidingPool};
use self::states::SequenceStates;
pub use self::states::StatePool;
use crate::owner::Owner;

/// With no sequence decoding, a step may cost this many times more.
const PREFILL_ONLY_FACTOR: usize = 4;

/// A sequence's share of the KV cache and of the recurrent states.
#[derive(Default)]
pub struct Allocation {
    pub pages: Vec<u32>,
    pub sliding: SlidingPages,
    pub states: SequenceStates,
    /// The number of tokens whose keys and values are in `pages`.
    pub computed: usize,
    /// The number of tokens that were found in the prefix cache when the sequence first came to
    /// them.
    pub cached: usize,
    /// The most tokens that it had computed when it was preempted. Finding those again is no cache
    /// hit.
    preempted_at: usize,
    /// How many times it has lost its pages.
    pub releases: usize,
    /// The sequence's version when the pages were computed.
    version: usize,
    owner: Owner,
    /// Its place in the order of prefill, from when it is first ready for that.
    deadline: Option<usize>,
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
    pub sliding_pages: usize,
    pub state_slots: usize,
}

/// A page whose contents a new sequence needs in a page of its own.
pub struct PageCopy {
    pub pool: PoolKind,
    pub from: u32,
    pub to: u32,
}

/// What the prefix cache has of a sequence's next tokens.
#[derive(Default)]
struct CacheHit {
    /// The pages that it may skip.
    pages: Vec<u32>,
    /// The pages of the sliding window at their end.
    sliding_pages: Vec<u32>,
    /// The recurrent state at their end.
    snapshot: Option<u32>,
    /// The number of cached pages after those, which are of no use without a later snapshot.
    pages_without_snapshot: usize,
}

pub struct Scheduler {
    budget: Budget,
    pool: PagePool,
    /// It is `None` for a model without a sliding window.
    sliding: Option<SlidingPool>,
    /// It is `None` for a model without recurrent layers.
    states: Option<StatePool>,
    order: Vec<SequenceId>,
    /// The first this many sequences of `order` hold pages.
    running: usize,
    allocations: HashMap<SequenceId, Allocation>,
    shares: Shares,
    deadlines: Deadlines,
}

impl Scheduler {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            pool: PagePool::new(budget.pages),
            sliding: budget.window.map(|window| SlidingPool {
                window,
                pool: PagePool::new(budget.sliding_pages),
            }),
            states: (budget.state_slots > 0).then(|| StatePool::new(budget.state_slots)),
            order: Vec::new(),
            running: 0,
            allocations: HashMap::new(),
            shares: Shares::default(),
            deadlines: Deadlines::default(),
        }
    }

    pub fn add(&mut self, id: SequenceId, sequences: &impl Sequences) {
        let allocation = Allocation {
            version: sequences.get(id).version(),
            owner: sequences.get(id).owner(),
            ..Allocation::default()
        };
        self.shares.add(allocation.owner);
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

    fn owner(&self, id: SequenceId) -> Owner {
        self.allocations[&id].owner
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

    /// Borrows a sequence's pages of sliding layers beside their pool, if the model has any.
    fn sliding_mut(&mut self, id: SequenceId) -> Option<(&mut SlidingPages, &mut SlidingPool)> {
        let allocation = self.allocations.get_mut(&id);
        let pages = &mut allocation.expect("the sequence has been added").sliding;
        Some((pages, self.sliding.as_mut()?))
    }

    pub fn usage(&self) -> Usage {
        let sliding = self.sliding.as_ref();
        let available_sliding = sliding.map_or(0, |sliding| sliding.pool.available());
        let available_slots = self.states.as_ref().map_or(0, StatePool::available);
        Usage {
            running: self.running,
            waiting: self.waiting().len(),
            pages: self.budget.pages - self.pool.available(),
            sliding_pages: self.budget.sliding_pages - available_sliding,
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
            let owner = self.owner(id);
            self.allocations.remove(&id);
            if place < were_running {
                self.running -= 1;
                self.shares.stop(owner);
            }
            self.shares.remove(owner);
        }
    }

    fn release(&mut self, id: SequenceId) {
        let (allocation, pool) = self.allocation_mut(id);
        pool.release(&std::mem::take(&mut allocation.pages));
        allocation.computed = 0;
        allocation.releases += 1;
        if let Some((pages, pool)) = self.sliding_mut(id) {
            pool.release(pages);
        }
        if let Some((states, pool)) = self.states_mut(id) {
            pool.release(states);
        }
    }

    /// Adds a sequence, just after `parent`, that begins with the parent's computed tokens and
    /// shares their pages. The caller must make the copies that are returned, of the pages that
    /// both will write to, before the next step.
    pub fn fork(&mut self, parent: SequenceId, child: SequenceId) -> Vec<PageCopy> {
        let original = &self.allocations[&parent];
        let full_pages = original.computed / PAGE_TOKENS;
        let mut allocation = Allocation {
            pages: original.pages[..full_pages].to_vec(),
            computed: full_pages * PAGE_TOKENS,
            version: original.version,
            owner: original.owner,
            ..Allocation::default()
        };
        for &page in &allocation.pages {
            self.pool.share(page);
        }
        let mut tables = vec![(
            PoolKind::Full,
            &mut self.pool,
            &original.pages,
            &mut allocation.pages,
        )];
        if let Some(sliding) = &mut self.sliding {
            allocation.sliding = sliding.fork(&original.sliding, full_pages);
            let own = &mut allocation.sliding.table;
            tables.push((
                PoolKind::Sliding,
                &mut sliding.pool,
                &original.sliding.table,
                own,
            ));
        }
        // Without a free page in each pool, the child computes the tokens of the last one again.
        let mut copies = Vec::new();
        let has_room = tables.iter().all(|(_, pool, ..)| pool.available() > 0);
        if original.computed > allocation.computed && has_room {
            for (kind, pool, parents, own) in tables {
                assert!(pool.grow(own, original.computed));
                copies.push(PageCopy {
                    pool: kind,
                    from: parents[full_pages],
                    to: own[full_pages],
                });
            }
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
        let owner = self.owner(child);
        self.shares.add(owner);
        if place < self.running {
            self.running += 1;
            self.shares.start(owner);
        }
        copies
    }

    /// Gives every running sequence pages for all its tokens, and admits waiting ones by turns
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

    /// When pages run out, a sequence is preempted, which may be the one that needs them.
    fn grow_running(&mut self, sequences: &impl Sequences) {
        let mut place = 0;
        while place < self.running {
            let id = self.order[place];
            let sequence = sequences.get(id);
            self.take_cached_pages(id, &sequence);
            if self.make_room(id, sequence.length()) {
                place += 1;
                continue;
            }
            let victim = self.victim(sequences);
            self.preempt(victim);
            if victim < place {
                place -= 1;
            }
        }
    }

    /// A sequence needs a place among those that a step would choose. So it may be admitted beside
    /// a call that has every place, whose last sequences then keep their pages and sit out.
    fn admit_waiting(&mut self, sequences: &impl Sequences) {
        loop {
            let missing_beam = self.missing_beam(sequences);
            let Some(place) = missing_beam.or_else(|| self.next_in_line()) else {
                return;
            };
            let id = self.order[place];
            let owner = self.owner(id);
            let places = self.budget.sequences;
            if self.running >= places && self.shares.ahead_of(owner) >= places {
                return;
            }
            if self.has_room_for(id, sequences) {
                let sequence = sequences.get(id);
                self.take_cached_pages(id, &sequence);
                assert!(self.make_room(id, sequence.length()));
                self.order[self.running..=place].rotate_right(1);
                self.running += 1;
                self.shares.start(owner);
            } else if missing_beam.is_none()
                && let Some(victim) = self.place_owed_to(owner, sequences)
            {
                self.preempt(victim);
            } else {
                return;
            }
        }
    }

    /// Returns the place of the waiting sequence whose turn it is.
    fn next_in_line(&self) -> Option<usize> {
        let waiting = self.running..self.order.len();
        waiting.min_by_key(|&place| self.shares.precedence(self.owner(self.order[place])))
    }

    /// Only the last search that runs may lack beams, and nobody is admitted before those.
    /// Otherwise two searches could each wait for the pages of the other.
    fn missing_beam(&self, sequences: &impl Sequences) -> Option<usize> {
        let &last = self.running().last()?;
        if !sequences.get(last).waits_for_siblings() {
            return None;
        }
        (self.running..self.order.len()).find(|&place| self.order[place].request == last.request)
    }

    /// Returns the place of the youngest sequence of whoever runs most, if that is more than their
    /// share beside `owner`.
    fn place_owed_to(&self, owner: Owner, sequences: &impl Sequences) -> Option<usize> {
        let may_give_way = |&place: &usize| {
            let id = self.order[place];
            self.shares.exceeds(self.owner(id), owner) && !sequences.get(id).waits_for_siblings()
        };
        let places = (1..self.running).filter(may_give_way);
        places.max_by_key(|&place| self.shares.held(self.owner(self.order[place])))
    }

    /// The youngest running sequence is preempted, unless another has more than its share.
    fn victim(&self, sequences: &impl Sequences) -> usize {
        let youngest = self.running - 1;
        let owed = self.place_owed_to(self.owner(self.order[youngest]), sequences);
        owed.unwrap_or(youngest)
    }

    /// The sequence at `place` loses its pages, and is computed again when there is room.
    fn preempt(&mut self, place: usize) {
        let id = self.order[place];
        self.order[place..self.running].rotate_left(1);
        self.running -= 1;
        self.shares.stop(self.owner(id));
        let (allocation, _) = self.allocation_mut(id);
        allocation.preempted_at = allocation.preempted_at.max(allocation.computed);
        self.release(id);
    }

    fn has_room_for(&self, id: SequenceId, sequences: &impl Sequences) -> bool {
        let sequence = sequences.get(id);
        let hit = self.find_cached(&sequence, 0);
        let shared = hit
            .pages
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
        let window_fits = |sliding: &SlidingPool| {
            let needed = sliding.needed(sequence.length(), hit.pages.len(), &hit.sliding_pages);
            needed + spare <= sliding.pool.available()
        };
        let states = self.states.as_ref();
        needed + spare <= self.pool.available()
            && self.sliding.as_ref().is_none_or(window_fits)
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
        while !hit.pages.is_empty() {
            let end = first_page + hit.pages.len();
            let window = match &self.sliding {
                Some(sliding) => sliding.find(sequence, end),
                None => Some(Vec::new()),
            };
            let key = sequence.page_key(end - 1);
            let snapshot = self
                .states
                .as_ref()
                .zip(key)
                .and_then(|(states, key)| states.find(key));
            if let Some(sliding_pages) = window
                && (snapshot.is_some() || self.states.is_none())
            {
                hit.sliding_pages = sliding_pages;
                hit.snapshot = snapshot;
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
        if !hit.pages.is_empty()
            && let Some((pages, pool)) = self.sliding_mut(id)
        {
            pool.resume(pages, first_page + hit.pages.len(), &hit.sliding_pages);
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

    /// Gives a sequence pages for its `length` tokens, sliding layers' pages for its next chunk, and
    /// a slot for its next state. Returns false if any of them runs out.
    fn make_room(&mut self, id: SequenceId, length: usize) -> bool {
        let computed = self.allocations[&id].computed;
        let longest_chunk = self
            .budget
            .window
            .map_or(length, |window| window.longest_chunk);
        if !self.grow_pools(id, length, length.min(computed + longest_chunk)) {
            return false;
        }
        let has_work = computed < length;
        match self.states_mut(id) {
            Some((states, pool)) if has_work => pool.reserve(states),
            _ => true,
        }
    }

    /// Takes pages until the sequence has room for `tokens`. Returns false if they run out first.
    fn grow(&mut self, id: SequenceId, tokens: usize) -> bool {
        self.grow_pools(id, tokens, tokens)
    }

    fn grow_pools(&mut self, id: SequenceId, tokens: usize, sliding_tokens: usize) -> bool {
        let (allocation, pool) = self.allocation_mut(id);
        pool.grow(&mut allocation.pages, tokens)
            && self
                .sliding_mut(id)
                .is_none_or(|(pages, sliding)| sliding.pool.grow(&mut pages.table, sliding_tokens))
    }

    /// The tokens that a sequence has room for in every layer.
    fn capacity(&self, id: SequenceId) -> usize {
        let allocation = &self.allocations[&id];
        let pages = match self.sliding {
            Some(_) => allocation.pages.len().min(allocation.sliding.table.len()),
            None => allocation.pages.len(),
        };
        pages * PAGE_TOKENS
    }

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

    /// Records that a sequence's first `computed` tokens are in its pages, and offers the full ones
    /// to the prefix cache.
    pub fn commit(&mut self, id: SequenceId, computed: usize, sequences: &impl Sequences) {
        let sequence = sequences.get(id);
        let (allocation, pool) = self.allocation_mut(id);
        let is_current = allocation.version == sequence.version();
        let filled = allocation.computed / PAGE_TOKENS..computed / PAGE_TOKENS;
        if is_current {
            pool.publish_filled(&mut allocation.pages, filled.clone(), |page| {
                sequence.page_key(page)
            });
        }
        allocation.computed = computed;
        if let Some((pages, pool)) = self.sliding_mut(id) {
            if is_current {
                pool.publish(pages, filled, &sequence);
            }
            pool.slide(pages, computed);
        }
        if let Some((states, pool)) = self.states_mut(id) {
            pool.commit(states, computed, &sequence, is_current);
        }
    }
}
