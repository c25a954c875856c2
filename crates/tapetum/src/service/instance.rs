//! What all of a service's requests share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tapetum_media::{Budget, Fetcher};
use tokio::sync::Semaphore;

use super::backlog::Backlog;
use super::error::{Error, Kind, Result};
use super::lease::Lease;
use super::models::Models;
use super::settings::Settings;

pub struct Service {
    pub settings: Settings,
    pub models: Models,
    pub waiting_bytes: Budget,
    pub(super) reply_bytes: Budget,
    pub(super) fetcher: Fetcher,
    pub(super) backlog: Option<Backlog>,
    places: Arc<Semaphore>,
    seeds: Mutex<fastrand::Rng>,
    is_ready: AtomicBool,
}

impl Service {
    /// It admits no request until [`Service::start`] has returned.
    pub fn new(settings: Settings, models: Models) -> Arc<Self> {
        let seeds = match settings.seed {
            Some(seed) => fastrand::Rng::with_seed(seed),
            None => fastrand::Rng::new(),
        };
        Arc::new(Self {
            models,
            waiting_bytes: Budget::new(settings.waiting_bytes),
            reply_bytes: Budget::new(settings.reply_bytes()),
            fetcher: Fetcher::new(settings.fetch.clone()),
            backlog: settings.paces_fetches.then(Backlog::new),
            places: Arc::new(Semaphore::new(settings.concurrent_requests)),
            seeds: Mutex::new(seeds),
            is_ready: AtomicBool::new(false),
            settings,
        })
    }

    /// Blocks while the first model loads, unless models are loaded on first use.
    pub fn start(&self) -> anyhow::Result<()> {
        if self.settings.loads_at_start {
            self.models.load(0)?;
        }
        self.is_ready.store(true, Relaxed);
        Ok(())
    }

    pub fn check_health(&self) -> Result<()> {
        if !self.is_ready.load(Relaxed) {
            return Err(Error::new(Kind::Unavailable, "the model is still loading"));
        }
        let models = self.models.loaded();
        if !models.iter().all(|model| model.engine.is_alive()) {
            return Err(Error::new(Kind::Unavailable, "the engine has stopped"));
        }
        Ok(())
    }

    /// Whether any request is being read, prepared or run.
    pub fn is_busy(&self) -> bool {
        self.places.available_permits() < self.settings.concurrent_requests
    }

    pub(super) fn lease(&self) -> Result<Lease> {
        self.check_health()?;
        let Ok(place) = Arc::clone(&self.places).try_acquire_owned() else {
            let count = self.settings.concurrent_requests;
            let message =
                format!("the server is overloaded: it has {count} requests already; try again");
            return Err(Error::new(Kind::Overloaded, message));
        };
        Ok(Lease {
            _place: place,
            fetched: self.waiting_bytes.claim(),
        })
    }

    /// For a request that brings none.
    pub fn next_seed(&self) -> u64 {
        self.seeds
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .u64(..)
    }
}
