//! Counts the running sequences of each API key and each call, and says whose turn it is.

use std::collections::HashMap;

use crate::owner::Owner;

#[derive(Default)]
struct Call {
    sequences: usize,
    running: usize,
    /// Of calls that run equally many sequences, the one with the lowest ticket is admitted next.
    ticket: u64,
}

#[derive(Default)]
pub struct Shares {
    calls: HashMap<Owner, Call>,
    running_by_key: HashMap<usize, usize>,
    tickets: u64,
}

impl Shares {
    /// Counts a new sequence, which waits.
    pub fn add(&mut self, owner: Owner) {
        self.tickets += 1;
        self.running_by_key.entry(owner.key).or_default();
        let call = self.calls.entry(owner).or_insert(Call {
            ticket: self.tickets,
            ..Call::default()
        });
        call.sequences += 1;
    }

    /// Forgets a sequence that does not run.
    pub fn remove(&mut self, owner: Owner) {
        let call = self.call_mut(owner);
        call.sequences -= 1;
        if call.sequences == 0 {
            self.calls.remove(&owner);
        }
    }

    /// Counts a waiting sequence as running. A call that has more of them goes to the back of the
    /// line.
    pub fn start(&mut self, owner: Owner) {
        self.tickets += 1;
        let ticket = self.tickets;
        *self.running_by_key.entry(owner.key).or_default() += 1;
        let call = self.call_mut(owner);
        call.running += 1;
        if call.running < call.sequences {
            call.ticket = ticket;
        }
    }

    pub fn stop(&mut self, owner: Owner) {
        *self.running_by_key.entry(owner.key).or_default() -= 1;
        self.call_mut(owner).running -= 1;
    }

    fn call_mut(&mut self, owner: Owner) -> &mut Call {
        let call = self.calls.get_mut(&owner);
        call.expect("the owner has a sequence")
    }

    /// The running sequences of the owner's key, and of its call.
    pub fn held(&self, owner: Owner) -> (usize, usize) {
        (self.running_by_key[&owner.key], self.calls[&owner].running)
    }

    /// The owner for which this is least is admitted next.
    pub fn precedence(&self, owner: Owner) -> impl Ord + use<> {
        (self.held(owner), self.calls[&owner].ticket)
    }

    /// Whether `richer` would still run as many sequences as `poorer` if it gave one up to that.
    pub fn exceeds(&self, richer: Owner, poorer: Owner) -> bool {
        let (richer_key, richer_call) = self.held(richer);
        let (poorer_key, poorer_call) = self.held(poorer);
        if richer.key == poorer.key {
            richer_call > poorer_call + 1
        } else {
            richer_key > poorer_key + 1
        }
    }

    /// How many running sequences would get a row in a step before one more of this owner's.
    pub fn ahead_of(&self, owner: Owner) -> usize {
        let (_, of_call) = self.held(owner);
        let mut within_key = 0;
        for (other, call) in &self.calls {
            if other.key == owner.key {
                within_key += call.running.min(of_call + 1);
            }
        }
        let mut ahead = within_key;
        for (&key, &running) in &self.running_by_key {
            if key != owner.key {
                ahead += running.min(within_key + 1);
            }
        }
        ahead
    }
}

/// Deals items out by turns: keys alternate, and so do the calls of a key. A call's own items keep
/// their order. If there are several calls, each keeps only its first `most_for_one`.
pub fn by_turns<T>(items: Vec<(Owner, T)>, most_for_one: usize) -> Vec<T> {
    let mut of_call: HashMap<Owner, usize> = HashMap::new();
    let mut turns = Vec::new();
    for (owner, item) in items {
        let count = of_call.entry(owner).or_default();
        *count += 1;
        turns.push((*count, owner.key, item));
    }
    if of_call.len() > 1 {
        turns.retain(|&(turn, ..)| turn <= most_for_one);
    }
    turns.sort_by_key(|&(turn, ..)| turn);

    let mut of_key: HashMap<usize, usize> = HashMap::new();
    for (turn, key, _) in &mut turns {
        let count = of_key.entry(*key).or_default();
        *count += 1;
        *turn = *count;
    }
    turns.sort_by_key(|&(turn, ..)| turn);
    turns.into_iter().map(|(.., item)| item).collect()
}
