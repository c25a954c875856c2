//! Decides what each step computes. It is a state machine over integers, and knows no tensors and
//! no HTTP.
//!
//! The sequences that hold pages are a prefix of one order, that of their admission. The first is
//! never preempted for another, so it can always finish. Keys and their calls take turns at being
//! admitted and at a step's rows, and the one that runs most gives way when the cache is full.

mod admission;
mod budget;
mod deadlines;
mod pages;
mod plan;
mod prefix;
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

pub use self::budget::Budget;
use self::deadlines::Deadlines;
pub use self::pages::PageKey;
use self::pages::PagePool;
pub use self::sequences::{RequestId, Schedulable, SequenceId, Sequences};
use self::shares::Shares;
pub use self::sliding::Window;
use self::sliding::{SlidingPages, SlidingPool};
use self::states::SequenceStates;
pub use self::states::StatePool;
use crate::owner::Owner;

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
