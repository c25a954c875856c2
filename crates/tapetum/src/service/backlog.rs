//! Bounds the memory of fetched pictures by making requests wait, where they may not be refused. Whoever sends them
//! cannot do that, since a URL does not tell its size.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::lease::Lease;

/// No request begins to fetch while others hold this much.
const MOST_BYTES: usize = 256 << 20;
/// Those that have begun may go over it.
const REQUESTS_AT_ONCE: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Backlog {
    turns: Semaphore,
    leases: Mutex<Vec<Weak<Lease>>>,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            turns: Semaphore::new(REQUESTS_AT_ONCE),
            leases: Mutex::default(),
        }
    }

    /// Waits for room. The permit is to be held while fetching.
    pub async fn turn(&self, lease: &Arc<Lease>) -> Option<SemaphorePermit<'_>> {
        // A request of several prompts must not wait for the bytes that it holds itself.
        if lease.fetched.bytes() > 0 {
            return None;
        }
        let turn = self.turns.acquire().await.ok();
        while self.bytes() >= MOST_BYTES {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.leases().push(Arc::downgrade(lease));
        turn
    }

    fn bytes(&self) -> usize {
        let mut leases = self.leases();
        leases.retain(|lease| lease.strong_count() > 0);
        leases
            .iter()
            .filter_map(Weak::upgrade)
            .map(|lease| lease.fetched.bytes())
            .sum()
    }

    fn leases(&self) -> MutexGuard<'_, Vec<Weak<Lease>>> {
        self.leases.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
