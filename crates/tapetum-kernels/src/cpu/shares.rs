//! Deals the tasks of a parallel loop to threads.
//!
//! Each thread owns one run of consecutive tasks, which depends only on their number. So it reads
//! the same part of a layer's weights at every step, and claims its tasks on a cache line that no
//! other thread wants until that one has finished its own.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// The tasks that a thread owns. The first thread has some whenever there are any.
pub fn share_of(thread: usize, threads: usize, tasks: usize) -> Range<usize> {
    let edge = |thread: usize| (tasks * thread).div_ceil(threads);
    edge(thread)..edge(thread + 1)
}

/// It has two cache lines to itself, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// The tasks that no thread has started: the first in the high half, and the end in the low.
    unclaimed: AtomicU64,
    /// The number of tasks that have not ended, whether started or not.
    unfinished: AtomicUsize,
}

fn pack(tasks: Range<usize>) -> u64 {
    (tasks.start as u64) << 32 | tasks.end as u64
}

fn unpack(word: u64) -> Range<usize> {
    (word >> 32) as usize..word as u32 as usize
}

impl Share {
    /// Claims the task that `take` removes from the unclaimed ones.
    fn claim(&self, take: impl Fn(&mut Range<usize>) -> Option<usize>) -> Option<usize> {
        let without_it = |word| {
            let mut tasks = unpack(word);
            take(&mut tasks).map(|_| pack(tasks))
        };
        let before = self.unclaimed.fetch_update(Acquire, Relaxed, without_it);
        take(&mut unpack(before.ok()?))
    }
}

/// A task that a thread has started.
pub struct Claim {
    pub task: usize,
    owner: usize,
}

pub struct Shares(Vec<Share>);

impl Shares {
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| Share::default()).collect())
    }

    pub fn threads(&self) -> usize {
        self.0.len()
    }

    /// Starts a loop. The one before must have finished. A thread that claims a task sees all that
    /// the caller has written until now.
    pub fn deal(&self, tasks: usize) {
        assert!(u32::try_from(tasks).is_ok());
        for (thread, share) in self.0.iter().enumerate() {
            let own = share_of(thread, self.threads(), tasks);
            if !own.is_empty() {
                share.unfinished.store(own.len(), Relaxed);
                share.unclaimed.store(pack(own), Release);
            }
        }
    }

    pub fn has_own_tasks(&self, thread: usize) -> bool {
        !unpack(self.0[thread].unclaimed.load(Relaxed)).is_empty()
    }

    pub fn claim_own(&self, thread: usize) -> Option<Claim> {
        let task = self.0[thread].claim(Range::next)?;
        Some(Claim {
            task,
            owner: thread,
        })
    }

    /// Claims the last task of another thread, in a loop of `tasks` tasks. It tries its neighbours
    /// first, which are the likeliest to share its caches and its memory node.
    ///
    /// Where no thread has more than one task, only the first thread looks. That is enough for a
    /// sleeping thread to delay nothing, and saves every thread reading every other's cache line.
    pub fn steal(&self, thread: usize, tasks: usize) -> Option<Claim> {
        let threads = self.threads();
        if thread > 0 && tasks <= threads {
            return None;
        }
        (thread + 1..threads).chain(0..thread).find_map(|owner| {
            let task = self.0[owner].claim(Range::next_back)?;
            Some(Claim { task, owner })
        })
    }

    pub fn finish(&self, claim: Claim) {
        self.0[claim.owner].unfinished.fetch_sub(1, Release);
    }

    /// Whether all of a thread's own tasks have ended. If so, the caller sees what they wrote.
    pub fn is_finished(&self, thread: usize) -> bool {
        self.0[thread].unfinished.load(Acquire) == 0
    }
}
