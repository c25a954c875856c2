//! Bounds the memory of fetched pictures by making requests wait, where they may not be refused. Whoever sends them
//! cannot do that, since a URL does not tell its size.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::lease::Lease;

/// No request begins to fetch while the others hold this many bytes of pictures.
const MAX_HELD_BYTES: usize = 256 << 20;
/// How many requests may fetch at once. A fetch that has started may exceed the byte budget, so this also bounds the
/// overshoot.
const MAX_FETCHING_REQUESTS: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Backlog {
    permits: Semaphore,
    leases: Mutex<Vec<Weak<Lease>>>,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            permits: Semaphore::new(MAX_FETCHING_REQUESTS),
            leases: Mutex::default(),
        }
    }

    /// The permit is to be held while fetching.
    pub async fn wait_for_room(&self, lease: &Arc<Lease>) -> Option<SemaphorePermit<'_>> {
        // A request of several prompts must not wait for the bytes that it holds itself.
        if lease.fetched.bytes() > 0 {
            return None;
        }
        let permit = self.permits.acquire().await.ok();
        while self.held_bytes() >= MAX_HELD_BYTES {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.leases().push(Arc::downgrade(lease));
        permit
    }

    fn held_bytes(&self) -> usize {
        let mut leases = self.leases();
        leases.retain(|lease| lease.strong_count() > 0);
        let alive = leases.iter().filter_map(Weak::upgrade);
        alive.map(|lease| lease.fetched.bytes()).sum()
    }

    fn leases(&self) -> MutexGuard<'_, Vec<Weak<Lease>>> {
        self.leases.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
