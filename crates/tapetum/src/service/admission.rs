//! A request that the service has taken on.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::error::{Error, Result};
use super::instance::Service;
use super::lease::Lease;

/// Which of the server's keys a request has sent. Requests share caches only if this is equal.
#[derive(Clone, Copy, Default)]
pub struct KeyNumber(pub usize);

/// Pictures that a caller in this process hands over beside a body. The URL `attachment:N` means the Nth.
#[derive(Clone, Default)]
pub struct Attachments(pub Arc<[Vec<u8>]>);

pub struct Admission {
    pub service: Arc<Service>,
    pub key: KeyNumber,
    pub attachments: Attachments,
    pub(super) lease: Arc<Lease>,
    pub(super) arrived: Instant,
    caller: watch::Sender<()>,
}

/// A caller holds this for as long as it waits.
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
            attachments: Attachments::default(),
            lease: Arc::new(service.lease()?),
            arrived: Instant::now(),
            caller,
        };
        Ok((
            admission,
            Waiting {
                _receiver: receiver,
            },
        ))
    }

    /// Blocks on `work`, which is dropped, or never begun, if the caller leaves. Work that fetches needs a Tokio runtime.
    pub fn while_awaited<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        futures_executor::block_on(async {
            tokio::select! {
                biased;
                () = self.caller.closed() => Err(Error::invalid("the client has left")),
                result = work => result,
            }
        })
    }
}
