//! The recurrent states of a model that has them.
//!
//! A state can be resumed only at the token after which it was saved. So the prefix cache keeps
//! snapshots, each under the key of the page at whose end it was taken, and a hit needs both the
//! pages and a snapshot.
//!
//! Slots are shared and evicted as pages are. No state is ever copied: a step reads one slot and
//! writes another, and writes in place only where nobody else needs the old state. That gives
//! snapshots, forks and the rolling back of speculative tokens.

use std::ops::Range;

use tapetum_kernels::{PAGE_TOKENS, StateSegment};

use super::pages::{PageKey, PagePool};
use super::sequences::Schedulable;

/// A long text has a snapshot after every this many tokens.
const SNAPSHOT_INTERVAL: usize = 32 * PAGE_TOKENS;

/// A state that the current step writes.
#[derive(Clone, Copy)]
struct Save {
    /// The number of tokens that the state has seen.
    tokens: usize,
    slot: u32,
}

/// A sequence's share of the slots.
#[derive(Default)]
pub struct SequenceStates {
    /// The state after its computed tokens. It is `None` before the first.
    current: Option<u32>,
    /// The slot for its next state, if `current` may not be overwritten.
    reserved: Option<u32>,
    /// They are in order, and last from a step's plan to its commit.
    saves: Vec<Save>,
    /// The state that the next step writes, if that has been started before this one's commit.
    ahead: Option<Save>,
    /// Up to here the prefix cache had its pages, but no snapshot. Others have parted ways at that
    /// point, so more are likely to.
    branch_point: usize,
    /// Its snapshot at the end of its answer so far, which the next one replaces.
    answer_snapshot: Option<PageKey>,
}

impl SequenceStates {
    /// The planned way of a chunk through the slots. Its first token is in `first_row` of a batch.
    pub fn segments(&self, tokens: &Range<usize>, first_row: usize) -> Vec<StateSegment> {
        let mut segments = Vec::new();
        let mut from = self.current;
        let mut start = first_row;
        for save in self.saves.iter().chain(&self.ahead) {
            // A step that runs ahead goes on from the last state that the current one writes.
            if save.tokens <= tokens.start {
                from = Some(save.slot);
                continue;
            }
            let end = first_row + save.tokens - tokens.start;
            segments.push(StateSegment {
                rows: start..end,
                from,
                to: save.slot,
            });
            from = Some(save.slot);
            start = end;
        }
        segments
    }

    pub fn set_branch_point(&mut self, tokens: usize) {
        self.branch_point = self.branch_point.max(tokens);
    }

    /// Whether the state after this many tokens stays cached, however the sequence goes on.
    fn is_lasting_snapshot(&self, tokens: usize, sequence: &impl Schedulable) -> bool {
        tokens == self.branch_point
            || tokens.is_multiple_of(SNAPSHOT_INTERVAL)
            || sequence.is_resume_point(tokens)
    }

    /// The key of the state after this many tokens, if it is worth a snapshot.
    fn snapshot_key(&self, tokens: usize, sequence: &impl Schedulable) -> Option<PageKey> {
        if !tokens.is_multiple_of(PAGE_TOKENS) {
            return None;
        }
        // Nobody knows where an answer will end, so its latest full page always has one.
        let is_latest = tokens + PAGE_TOKENS >= sequence.length();
        if !is_latest && !self.is_lasting_snapshot(tokens, sequence) {
            return None;
        }
        sequence.page_key(tokens / PAGE_TOKENS - 1)
    }
}

pub struct StatePool {
    pool: PagePool,
    /// Sequences leave this many slots to snapshots, or a full server would never have a hit.
    kept_for_snapshots: usize,
}

impl StatePool {
    /// A sequence may read one slot and write another.
    const SLOTS_PER_SEQUENCE: usize = 2;

    pub fn new(slots: usize) -> Self {
        Self {
            pool: PagePool::new(slots),
            kept_for_snapshots: slots - Self::working_slots(slots),
        }
    }

    fn working_slots(slots: usize) -> usize {
        slots - slots / 4
    }

    /// The most sequences that are sure to run together in a pool of this size.
    pub fn most_sequences(slots: usize) -> usize {
        Self::working_slots(slots) / Self::SLOTS_PER_SEQUENCE
    }

    pub fn has_room_for_sequence(&self) -> bool {
        self.available() >= self.kept_for_snapshots + Self::SLOTS_PER_SEQUENCE
    }

    /// Takes a slot for a state that is no snapshot.
    fn take_working_slot(&mut self) -> Option<u32> {
        if self.available() <= self.kept_for_snapshots {
            return None;
        }
        self.pool.take()
    }

    pub fn available(&self) -> usize {
        self.pool.available()
    }

    /// The slot of the snapshot at the end of the page with this key.
    pub fn find(&self, key: PageKey) -> Option<u32> {
        self.pool.find(key)
    }

    /// Moves a sequence to a state that someone else has computed.
    pub fn resume(&mut self, states: &mut SequenceStates, slot: u32) {
        self.pool.share(slot);
        let earlier = states.current.replace(slot);
        self.pool.release(earlier.as_slice());
    }

    pub fn fork(&mut self, parent: &SequenceStates) -> SequenceStates {
        // Beams are forked at every token, and would otherwise leave a snapshot at every page.
        let mut child = SequenceStates {
            answer_snapshot: parent.answer_snapshot,
            ..SequenceStates::default()
        };
        if let Some(slot) = parent.current {
            self.resume(&mut child, slot);
        }
        child
    }

    pub fn release(&mut self, states: &mut SequenceStates) {
        self.pool.release(states.current.take().as_slice());
        self.pool.release(states.reserved.take().as_slice());
        for save in states.saves.drain(..).chain(states.ahead.take()) {
            self.pool.release(&[save.slot]);
        }
    }

    /// Makes sure that the sequence has a slot to write. Returns false if there is none.
    pub fn reserve(&mut self, states: &mut SequenceStates) -> bool {
        let is_own = |slot: u32| self.pool.has_one_user(slot);
        let may_overwrite = |slot: u32| is_own(slot) && !self.pool.is_published(slot);
        let is_planned = !states.saves.is_empty();
        if is_planned || states.reserved.is_some() || states.current.is_some_and(may_overwrite) {
            return true;
        }
        states.reserved = self.take_working_slot();
        if states.reserved.is_some() {
            return true;
        }
        // A snapshot is given up before a sequence is preempted for it.
        match states.current {
            Some(slot) if self.pool.has_one_user(slot) => {
                self.pool.unpublish(slot);
                true
            }
            _ => false,
        }
    }

    /// Plans where a chunk of known tokens leaves its state, and its snapshots on the way. A
    /// snapshot for which there is no slot is left out.
    pub fn plan(
        &mut self,
        states: &mut SequenceStates,
        tokens: &Range<usize>,
        sequence: &impl Schedulable,
    ) {
        let first_page_end = (tokens.start + 1).next_multiple_of(PAGE_TOKENS);
        for end in (first_page_end..tokens.end).step_by(PAGE_TOKENS) {
            let key = states.snapshot_key(end, sequence);
            let is_new = key.is_some_and(|key| self.find(key).is_none());
            if is_new && let Some(slot) = self.pool.take() {
                states.saves.push(Save { tokens: end, slot });
            }
        }
        let slot = states.reserved.take().unwrap_or_else(|| {
            let current = states.current.expect("a slot has been reserved");
            self.pool.share(current);
            current
        });
        states.saves.push(Save {
            tokens: tokens.end,
            slot,
        });
    }

    /// Plans a state after each of up to `count` speculative tokens, so that the sequence can go on
    /// from the last that is accepted. Returns how many have got a slot.
    pub fn plan_speculation(&mut self, states: &mut SequenceStates, count: usize) -> usize {
        let known = states.saves.last().expect("the chunk is planned").tokens;
        for planned in 0..count {
            let Some(slot) = self.take_working_slot() else {
                return planned;
            };
            let tokens = known + planned + 1;
            states.saves.push(Save { tokens, slot });
        }
        count
    }

    /// Makes sure that a step which runs ahead has a slot to write. It overwrites the state that
    /// the current step leaves, unless that may become a snapshot. Returns false if there is none.
    pub fn reserve_ahead(&mut self, states: &mut SequenceStates) -> bool {
        let latest = states.saves.last().expect("the current step is planned");
        if states.reserved.is_some() || !latest.tokens.is_multiple_of(PAGE_TOKENS) {
            return true;
        }
        states.reserved = self.take_working_slot();
        states.reserved.is_some()
    }

    /// Plans the state after one more token than the current step has.
    pub fn plan_ahead(&mut self, states: &mut SequenceStates) {
        let latest = *states.saves.last().expect("the current step is planned");
        let slot = states.reserved.take().unwrap_or_else(|| {
            self.pool.share(latest.slot);
            latest.slot
        });
        let tokens = latest.tokens + 1;
        states.ahead = Some(Save { tokens, slot });
    }

    /// Moves the sequence to the state after `computed` tokens. `is_shared` says whether its states
    /// may enter the prefix cache.
    pub fn commit(
        &mut self,
        states: &mut SequenceStates,
        computed: usize,
        sequence: &impl Schedulable,
        is_shared: bool,
    ) {
        self.pool.release(states.current.take().as_slice());
        for Save { tokens, mut slot } in std::mem::take(&mut states.saves) {
            if is_shared && tokens <= computed {
                slot = self.offer_snapshot(states, Save { tokens, slot }, sequence);
            }
            if tokens == computed {
                states.current = Some(slot);
            } else {
                self.pool.release(&[slot]);
            }
        }
        assert!(states.current.is_some(), "no state was saved there");
        states.saves.extend(states.ahead.take());
    }

    /// Returns the slot to use in place of the saved one, which may be an equal snapshot.
    fn offer_snapshot(
        &mut self,
        states: &mut SequenceStates,
        save: Save,
        sequence: &impl Schedulable,
    ) -> u32 {
        let Some(key) = states.snapshot_key(save.tokens, sequence) else {
            return save.slot;
        };
        if let Some(earlier) = states.answer_snapshot.take()
            && let Some(slot) = self.find(earlier)
        {
            self.pool.unpublish(slot);
        }
        // One that was there before is someone else's, and stays.
        let is_new = self.find(key).is_none();
        if is_new && !states.is_lasting_snapshot(save.tokens, sequence) {
            states.answer_snapshot = Some(key);
        }
        self.pool.publish(save.slot, key)
    }
}
