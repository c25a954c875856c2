//! Counts the work of following a grammar, and moves what is over the budget off the engine's thread.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};

use llguidance::earley::ParserStats;

use crate::error::Error;

/// This much work may be done on the engine's thread for each token. A unit is one of llguidance's
/// parser items or lexer steps, which its authors put at 50 to 70 ns.
const WORK_PER_TOKEN: u64 = 5_000;
/// Comparing two items is about this many times quicker than making one.
const COMPARISONS_PER_UNIT: u64 = 16;
/// Grammars are followed by recursion. A stack takes memory only as far as it is used.
const STACK_BYTES: usize = 64 << 20;

/// This tells the engine that a mask is ready.
pub type Wake = Arc<dyn Fn() + Send + Sync>;
type Job = Box<dyn FnOnce() + Send>;

/// The work of one mask. It is counted, so it does not depend on the machine or its load.
pub fn work(stats: &ParserStats) -> u64 {
    let items = stats.all_items as u64;
    // Each new item is compared with the others of its row, and ambiguity makes rows long.
    let row_length = items / stats.rows.max(1) as u64;
    stats.lexer_cost + items + items * row_length / COMPARISONS_PER_UNIT
}

/// All the sequences of one request share a budget, as they share a lexer and its lock.
pub struct Budget {
    wake: Wake,
    /// The work that has been done beyond what the tokens so far allow.
    debt: AtomicU64,
    unfinished_jobs: AtomicU64,
    /// The request's own thread starts with the first job, and ends when this is dropped.
    jobs: OnceLock<Option<mpsc::Sender<Job>>>,
}

impl Budget {
    pub fn new(wake: Wake) -> Arc<Self> {
        Arc::new(Self {
            wake,
            debt: AtomicU64::new(0),
            unfinished_jobs: AtomicU64::new(0),
            jobs: OnceLock::new(),
        })
    }

    /// Records the work of one token. What the token leaves unused pays off debt, but is not saved.
    pub fn charge(&self, work: u64) {
        let after = |debt: u64| debt.saturating_add(work).saturating_sub(WORK_PER_TOKEN);
        self.debt.update(Relaxed, Relaxed, after);
    }

    /// Whether the next token's work belongs on the request's own thread.
    pub fn is_exceeded(&self) -> bool {
        self.debt.load(Relaxed) > 0 || self.unfinished_jobs.load(Relaxed) > 0
    }

    /// Runs a job on the request's own thread, and then wakes the engine.
    pub fn run_aside(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        let budget = Arc::clone(self);
        let job = Box::new(move || {
            job();
            budget.unfinished_jobs.fetch_sub(1, Relaxed);
            (budget.wake)();
        });
        self.unfinished_jobs.fetch_add(1, Relaxed);
        let jobs = self.jobs.get_or_init(start_thread).as_ref();
        let sent = jobs.and_then(|jobs| jobs.send(job).ok());
        sent.ok_or_else(|| Error::Internal("no thread is left to follow the output format".into()))
    }
}

fn start_thread() -> Option<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().name("grammar".to_owned());
    let started = thread.stack_size(STACK_BYTES).spawn(move || {
        // The model's threads go first when cores are short. Only Linux has a priority for each
        // thread, and where it may not be changed, the work is done all the same.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::nice(10);
        jobs.iter().for_each(|job| job());
    });
    started.ok().map(|_| sender)
}
