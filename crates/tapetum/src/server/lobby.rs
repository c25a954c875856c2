//! The requests that have no place in the service yet, because their body is still coming or their model is loading.
//!
//! They cost little, so there is room for many. When there is none, the one that has been silent for longest is
//! turned away. Requests that never send their body can therefore keep nobody out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use crate::service::{Error, Kind, Result};

/// The lobby holds this many requests, or as many as the service does if that is more.
const LEAST_CAPACITY: usize = 1024;

pub struct Lobby {
    capacity: usize,
    /// How each request is told to leave, by the tick at which it was last heard from.
    requests: Mutex<BTreeMap<u64, Arc<Notify>>>,
    ticks: AtomicU64,
}

/// One request's stay, which ends when this is dropped.
pub struct Stay<'a> {
    lobby: &'a Lobby,
    last_tick: AtomicU64,
    dismissal: Arc<Notify>,
}

impl Lobby {
    pub fn new(concurrent_requests: usize) -> Self {
        Self {
            capacity: concurrent_requests.max(LEAST_CAPACITY),
            requests: Mutex::default(),
            ticks: AtomicU64::new(0),
        }
    }

    fn requests(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Notify>>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_empty(&self) -> bool {
        self.requests().is_empty()
    }

    pub fn enter(&self) -> Stay<'_> {
        let mut requests = self.requests();
        if requests.len() >= self.capacity
            && let Some((_, longest_silent)) = requests.pop_first()
        {
            longest_silent.notify_one();
        }
        let tick = self.ticks.fetch_add(1, Relaxed);
        let dismissal = Arc::new(Notify::new());
        requests.insert(tick, Arc::clone(&dismissal));
        Stay {
            lobby: self,
            last_tick: tick.into(),
            dismissal,
        }
    }
}

impl Stay<'_> {
    /// Notes that some of the body has come, which makes this request the last to be turned away.
    pub fn renew(&self) {
        let mut requests = self.lobby.requests();
        let tick = self.lobby.ticks.fetch_add(1, Relaxed);
        if let Some(dismissal) = requests.remove(&self.last_tick.swap(tick, Relaxed)) {
            requests.insert(tick, dismissal);
        }
    }

    /// Waits for `work`, which is dropped if the request is turned away first.
    pub async fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            result = work => result,
            () = self.dismissal.notified() => {
                let count = self.lobby.capacity;
                let message = format!(
                    "the server is overloaded: {count} later requests wait for their bodies or their models; try again"
                );
                Err(Error::new(Kind::Overloaded, message))
            }
        }
    }
}

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        self.lobby.requests().remove(self.last_tick.get_mut());
    }
}
