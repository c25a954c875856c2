//! Persistent worker threads. They spin between the operations of a step, and park when the engine
//! is idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::Region;
use crate::Error;

/// The number of f32 values in each thread's scratch buffer.
pub const SCRATCH_VALUES: usize = 1 << 19;
/// How long an idle worker spins. It is longer than the pause between two decode steps, so that a
/// stream never waits for a wake-up.
const PARK_AFTER: Duration = Duration::from_millis(2);

/// One call of [`Pool::run`].
struct ParallelLoop<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize, &mut [f32]) + Sync),
}

#[derive(Default)]
struct Shared {
    /// Points to the current [`ParallelLoop`]. It is valid for a thread that has claimed a task and
    /// not yet finished it.
    current: AtomicPtr<()>,
    /// The number of tasks that no thread has started.
    unclaimed: AtomicUsize,
    /// The number of tasks that have not ended, whether started or not.
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Shared {
    /// Runs tasks until none is left to claim, and says whether there were any.
    fn drain(&self, scratch: &mut [f32]) -> bool {
        let mut worked = false;
        let claim = |count: usize| count.checked_sub(1);
        while let Ok(unclaimed) = self.unclaimed.fetch_update(AcqRel, Acquire, claim) {
            // SAFETY: `run` published the loop before the count, and keeps it alive until this task
            // is finished.
            let current = unsafe { &*self.current.load(Relaxed).cast::<ParallelLoop<'_>>() };
            let task = current.tasks - unclaimed;
            if catch_unwind(AssertUnwindSafe(|| (current.work)(task, scratch))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
            worked = true;
        }
        worked
    }

    /// A worker thread's loop, which ends when the pool is dropped.
    fn serve(&self, scratch: &mut [f32]) {
        let mut last_work = Instant::now();
        while !self.closed.load(Acquire) {
            if self.drain(scratch) {
                last_work = Instant::now();
            } else if last_work.elapsed() > PARK_AFTER {
                thread::park();
                last_work = Instant::now();
            } else {
                pause_until(|| self.unclaimed.load(Relaxed) > 0);
            }
        }
    }
}

/// Spins for some microseconds, then lets another thread (the HTTP server's, or a preempted worker)
/// have the core.
fn pause_until(ready: impl Fn() -> bool) {
    for _ in 0..512 {
        if ready() {
            return;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The calling thread's scratch buffer. Its lock also lets only one parallel loop run at a
    /// time.
    caller_scratch: Mutex<Region>,
}

impl Pool {
    /// The caller of [`Pool::run`] counts as one of the threads.
    pub fn new(threads: usize) -> Result<Self, Error> {
        let scratch = || Region::reserve(SCRATCH_VALUES * 4).map(Region::with_huge_pages);
        let mut pool = Self {
            shared: Arc::default(),
            workers: Vec::new(),
            caller_scratch: Mutex::new(scratch()?),
        };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let mut scratch = scratch()?;
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            let worker = builder
                .spawn(move || shared.serve(scratch.values_mut()))
                .map_err(|error| Error::Device(format!("could not start a thread: {error}")))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work(task, scratch)` for each task, on whichever thread is free. A sleeping worker
    /// delays nothing.
    pub fn run(&self, tasks: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let mut scratch = self
            .caller_scratch
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if tasks == 1 {
            return work(0, scratch.values_mut());
        }
        let shared = &*self.shared;
        let current = ParallelLoop { tasks, work: &work };
        shared
            .current
            .store((&raw const current).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, Release);
        for worker in self.workers.iter().take(tasks) {
            worker.thread().unpark();
        }
        shared.drain(scratch.values_mut());
        while shared.unfinished.load(Acquire) > 0 {
            pause_until(|| shared.unfinished.load(Relaxed) == 0);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }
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
