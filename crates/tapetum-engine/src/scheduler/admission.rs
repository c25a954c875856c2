//! Decides which sequences hold pages: who is admitted next, and who is preempted when they run out.

use tapetum_kernels::PAGE_TOKENS;

use super::Scheduler;
use super::sequences::{Schedulable, SequenceId, Sequences};
use super::sliding::SlidingPool;
use super::states::StatePool;
use crate::owner::Owner;

impl Scheduler {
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
}
