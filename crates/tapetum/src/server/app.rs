//! What all of a server's requests share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tapetum_media::{Budget, Fetcher};
use tokio::sync::Semaphore;

use super::backlog::Backlog;
use super::error::{ApiError, ApiResult, Kind};
use super::metrics::Metrics;
use super::{Models, Settings};

pub struct App {
    pub settings: Settings,
    pub models: Models,
    pub is_on_loopback: bool,
    pub fetcher: Fetcher,
    pub backlog: Option<Backlog>,
    pub metrics: Metrics,
    pub started: u64,
    pub places: Arc<Semaphore>,
    pub waiting_bytes: Budget,
    seeds: Mutex<fastrand::Rng>,
    ready: AtomicBool,
}

/// In seconds since 1970.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl App {
    pub fn new(settings: Settings, models: Models, is_on_loopback: bool) -> anyhow::Result<Self> {
        Ok(Self {
            fetcher: Fetcher::new(settings.fetch.clone()),
            backlog: settings.paces_fetches.then(Backlog::new),
            metrics: Metrics::install()?,
            started: now(),
            places: Arc::new(Semaphore::new(settings.limits.concurrent_requests)),
            waiting_bytes: Budget::new(settings.limits.waiting_bytes),
            seeds: Mutex::new(settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
            ready: AtomicBool::new(false),
            settings,
            models,
            is_on_loopback,
        })
    }

    pub fn mark_ready(&self) {
        self.ready.store(true, Relaxed);
    }

    pub fn is_healthy(&self) -> bool {
        self.ready.load(Relaxed) && self.models.loaded().iter().all(|model| model.engine.is_alive())
    }

    /// Whether any request is being read, prepared or run.
    pub fn is_busy(&self) -> bool {
        self.places.available_permits() < self.settings.limits.concurrent_requests
    }

    pub fn check_health(&self) -> ApiResult<()> {
        let problem = if self.ready.load(Relaxed) { "the engine has stopped" } else { "the model is still loading" };
        if self.is_healthy() { Ok(()) } else { Err(ApiError::new(Kind::Unavailable, problem)) }
    }

    /// For a request that brings none.
    pub fn next_seed(&self) -> u64 {
        self.seeds.lock().unwrap_or_else(PoisonError::into_inner).u64(..)
    }
}
