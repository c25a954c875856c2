//! Persistent worker threads. They spin between the operations of a step, and park when the engine
//! is idle.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::census::LoopCount;
use super::memory::{Disjoint, Region};
use super::placement::{Placement, affinity};
use super::shares::{Shares, share_of};
use crate::Error;

/// The number of f32 values in each thread's scratch buffer.
pub const SCRATCH_VALUES: usize = 1 << 19;
/// How long an idle worker spins. It is longer than the pause between two decode steps, so that a
/// stream never waits for a wake-up.
const PARK_AFTER: Duration = Duration::from_millis(2);

/// Workers also follow grammars, by recursion. A stack takes memory only as far as it is used.
const DEEP_STACK_BYTES: usize = 64 << 20;

/// Workers get deep stacks unless the process's addresses are limited, which many would use up.
pub fn has_deep_stacks() -> bool {
    getrlimit(Resource::As).current.is_none()
}

/// One call of [`Pool::run_costed`].
struct ParallelLoop<'a> {
    tasks: usize,
    /// Whether a thread that has finished its share takes tasks from the others'.
    steals: bool,
    work: &'a (dyn Fn(usize, &mut [f32]) + Sync),
}

struct Shared {
    /// Points to the current [`ParallelLoop`]. It is valid for a thread that has claimed a task and
    /// not yet finished it.
    current: AtomicPtr<()>,
    shares: Shares,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Shared {
    /// Runs the thread's own tasks, and then what it can take of the others'.
    fn drain(&self, thread: usize, scratch: &mut [f32]) {
        let shares = &self.shares;
        let mut next = shares.claim_own(thread);
        while let Some(claim) = next {
            // SAFETY: `run` published the loop before its tasks, and keeps it alive until this task
            // is finished.
            let current = unsafe { &*self.current.load(Relaxed).cast::<ParallelLoop<'_>>() };
            let ParallelLoop { tasks, steals, .. } = *current;
            if catch_unwind(AssertUnwindSafe(|| (current.work)(claim.task, scratch))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            shares.finish(claim);
            next = shares.claim_own(thread);
            if next.is_none() && steals {
                next = shares.steal(thread, tasks);
            }
        }
    }

    /// A worker thread's loop, which ends when the pool is dropped.
    fn serve(&self, thread: usize, scratch: &mut [f32]) {
        let mut last_work = Instant::now();
        while !self.closed.load(Acquire) {
            if pause_until(|| self.shares.has_own_tasks(thread)) {
                self.drain(thread, scratch);
                last_work = Instant::now();
            } else if last_work.elapsed() > PARK_AFTER {
                thread::park();
                last_work = Instant::now();
            }
        }
    }
}

/// Spins for some microseconds, and says whether `ready` came true. If not, it first lets another
/// thread (the HTTP server's, or a preempted worker) have the core.
fn pause_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..512 {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The calling thread's scratch buffer. Its lock also lets only one parallel loop run at a
    /// time.
    caller_scratch: Mutex<Region>,
    placement: Placement,
    /// A pool that only counts has no workers, and notes each loop here instead of running it.
    counts: Option<Mutex<Vec<LoopCount>>>,
}

fn reserve_scratch() -> Result<Region, Error> {
    Region::reserve(SCRATCH_VALUES * size_of::<f32>()).map(Region::with_huge_pages)
}

impl Pool {
    /// Makes a pool whose threads the system places. The caller of [`Pool::run`] counts as one.
    pub fn new(threads: usize) -> Result<Self, Error> {
        Self::placed(threads, Placement::default())
    }

    pub fn placed(threads: usize, placement: Placement) -> Result<Self, Error> {
        let mut pool = Self::without_workers(threads)?;
        pool.placement = placement;
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let mut scratch = reserve_scratch()?;
            let seat = pool.placement.seat(index).map(<[usize]>::to_vec);
            let serve = move || {
                if let Some(cpus) = seat {
                    affinity::hold_to(&cpus);
                }
                shared.serve(index, scratch.values_mut());
            };
            let mut builder = thread::Builder::new().name(format!("kernels-{index}"));
            if has_deep_stacks() {
                builder = builder.stack_size(DEEP_STACK_BYTES);
            }
            let worker = builder
                .spawn(serve)
                .map_err(|error| Error::Device(format!("could not start a thread: {error}")))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    /// Makes a pool that has its loops cut for `threads` threads, counts them, and runs no task.
    pub fn counting(threads: usize) -> Result<Self, Error> {
        let mut pool = Self::without_workers(threads)?;
        pool.counts = Some(Mutex::default());
        Ok(pool)
    }

    fn without_workers(threads: usize) -> Result<Self, Error> {
        let shared = Shared {
            current: AtomicPtr::default(),
            shares: Shares::new(threads.max(1)),
            panicked: AtomicBool::default(),
            closed: AtomicBool::default(),
        };
        Ok(Self {
            shared: Arc::new(shared),
            workers: Vec::new(),
            caller_scratch: Mutex::new(reserve_scratch()?),
            placement: Placement::default(),
            counts: None,
        })
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.threads()
    }

    /// The loops that a counting pool has seen since the last call.
    pub fn take_counts(&self) -> Vec<LoopCount> {
        let take = |counts| std::mem::take(&mut *lock(counts));
        self.counts.as_ref().map(take).unwrap_or_default()
    }

    /// Like [`Pool::run_costed`], for a loop that is no part of a model's step.
    pub fn run(&self, tasks: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        self.run_costed(LoopCount::UNCOSTED, tasks, |_| 1, work);
    }

    /// Calls `work(task, scratch)` for each task. Each thread starts on its own share of them, and
    /// a sleeping worker delays nothing.
    ///
    /// Only a counting pool reads the loop's `name`, and each task's `cost` in multiply-adds.
    pub fn run_costed(
        &self,
        name: &'static str,
        tasks: usize,
        cost: impl Fn(usize) -> usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        match &self.counts {
            _ if tasks == 0 => {}
            Some(counts) => lock(counts).push(LoopCount::new(name, self.threads(), tasks, &cost)),
            None => self.run_loop(&ParallelLoop {
                tasks,
                steals: true,
                work: &work,
            }),
        }
    }

    /// Calls `work(index, item)` for each item, which is one task.
    pub fn for_each<T: Send>(
        &self,
        name: &'static str,
        items: &mut [T],
        cost: impl Fn(usize) -> usize,
        work: impl Fn(usize, &mut T) + Sync,
    ) {
        let tasks = items.len();
        let items = Disjoint::new(items);
        self.run_costed(name, tasks, cost, |index, _| {
            // SAFETY: each item belongs to one task.
            work(index, &mut unsafe { items.part(index, 1) }[0]);
        });
    }

    /// Calls `work(share, scratch)` with each thread's share of `0..count`. Where the threads are on
    /// several memory nodes, the owner itself is waited for, so that what it first writes is on its
    /// node.
    pub fn run_shares(&self, count: usize, work: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        if self.counts.is_some() {
            return;
        }
        let threads = self.threads();
        self.run_loop(&ParallelLoop {
            tasks: threads,
            steals: self.placement.nodes <= 1,
            work: &|thread, scratch| work(share_of(thread, threads, count), scratch),
        });
    }

    fn run_loop(&self, current: &ParallelLoop<'_>) {
        let mut scratch = lock(&self.caller_scratch);
        if current.tasks == 1 {
            return (current.work)(0, scratch.values_mut());
        }
        let shared = &*self.shared;
        let pointer = std::ptr::from_ref(current).cast_mut().cast();
        shared.current.store(pointer, Relaxed);
        shared.shares.deal(current.tasks);
        for (thread, worker) in (1..).zip(&self.workers) {
            if !share_of(thread, self.threads(), current.tasks).is_empty() {
                worker.thread().unpark();
            }
        }
        shared.drain(0, scratch.values_mut());
        for thread in 0..self.threads() {
            while !pause_until(|| shared.shares.is_finished(thread)) {}
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}
