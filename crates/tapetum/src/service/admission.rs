//! A request that the service has taken on.

use std::sync::Arc;
use std::time::Instant;

use tapetum_engine::ReplyMemory;
use tokio::sync::watch;

use super::downloads::Downloads;
use super::error::{Error, Result};
use super::instance::Service;
use super::lease::Lease;

/// Which of the server's keys a request has sent. Requests share caches only if this is equal.
#[derive(Clone, Copy, Default)]
pub struct KeyNumber(pub usize);

pub struct Admission {
    pub service: Arc<Service>,
    pub key: KeyNumber,
    pub(super) lease: Arc<Lease>,
    pub(super) reply_memory: Arc<ReplyMemory>,
    pub(super) downloads: Downloads,
    pub(super) arrived: Instant,
    caller: watch::Sender<()>,
}

/// A caller holds this for as long as it waits. Dropping it stops the fetching of the request's pictures.
pub struct Waiting {
    _receiver: watch::Receiver<()>,
}

impl Admission {
    /// Fails at once if the service is not ready, or has too many requests.
    pub fn new(service: &Arc<Service>) -> Result<(Self, Waiting)> {
        let (caller, receiver) = watch::channel(());
        let admission = Self {
            service: Arc::clone(service),
            key: KeyNumber::default(),
            lease: Arc::new(service.lease()?),
            reply_memory: Arc::new(ReplyMemory::new(service.reply_bytes.claim())),
            downloads: Downloads::default(),
            arrived: Instant::now(),
            caller,
        };
        let waiting = Waiting {
            _receiver: receiver,
        };
        Ok((admission, waiting))
    }

    /// Blocks on `work`, which is dropped, or never begun, if the caller leaves. Work that fetches needs a Tokio
    /// runtime.
    pub fn block_on<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        futures_executor::block_on(async {
            tokio::select! {
                biased;
                () = self.caller.closed() => Err(Error::invalid("the client has left")),
                result = work => result,
            }
        })
    }

    /// From now on, making a prompt fails where it would wait for a download. The caller then awaits
    /// [`Admission::download`] and begins again. A service that paces its fetches has few enough of them to block.
    pub fn defer_downloads(&self) {
        if self.service.backlog.is_none() {
            self.downloads.start_listing();
        }
    }

    pub fn awaits_downloads(&self) -> bool {
        self.downloads.are_awaited()
    }

    pub async fn download(&mut self) {
        // The next attempt counts the inline pictures again.
        if let Some(lease) = Arc::get_mut(&mut self.lease) {
            lease.fetched = self.service.waiting_bytes.claim();
        }
        let fetcher = &self.service.fetcher;
        self.downloads.run(fetcher, &self.lease.fetched).await;
    }

    /// Counts something that is kept for the reply against the memory for replies.
    pub fn hold_for_reply(&self, bytes: usize) -> Result<()> {
        Ok(self.reply_memory.hold(bytes)?)
    }

    /// Fails if the caller has left. Work that blocks asks this between its steps.
    pub fn check_caller(&self) -> Result<()> {
        self.block_on(async { Ok(()) })
    }
}
