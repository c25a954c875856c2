//! The ranks of one model, and their all-reduce.
//!
//! The communicators are non-blocking. Only then does NCCL allow them to be aborted at any time,
//! and a rank that waits for the others can notice that one has failed.

use std::ffi::c_int;
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};

use super::libraries::{Handle, Nccl, NcclConfig, UniqueId, returned};
use super::program::Values;
use crate::Error;

const NCCL_FLOAT32: c_int = 7;
const NCCL_BFLOAT16: c_int = 9;
const NCCL_SUM: c_int = 0;
const NCCL_IN_PROGRESS: c_int = 7;

#[derive(Default)]
struct Meetings {
    /// Of all ranks, at all meetings so far.
    arrivals: usize,
    is_over: bool,
}

pub struct Group {
    nccl: Arc<Nccl>,
    ranks: usize,
    id: UniqueId,
    /// By rank, and empty once the group has ended. A call holds the lock, so that no abort frees
    /// its communicator.
    communicators: RwLock<Vec<Option<Handle>>>,
    meetings: Mutex<Meetings>,
    changed: Condvar,
}

fn ended() -> Error {
    Error::Device("another card has left the group".to_owned())
}

/// Whether a call's work is done. One that is in progress goes on without the caller.
fn is_done(outcome: Result<(), Error>) -> Result<bool, Error> {
    match outcome {
        Err(Error::Cuda {
            status: NCCL_IN_PROGRESS,
            ..
        }) => Ok(false),
        other => other.map(|()| true),
    }
}

impl Group {
    pub fn new(nccl: Arc<Nccl>, ranks: usize) -> Result<Self, Error> {
        // SAFETY: the call writes one id.
        let id = returned(UniqueId([0; 128]), |id| unsafe { nccl.ncclGetUniqueId(id) })?;
        let communicators = RwLock::new(vec![None; ranks]);
        Ok(Self {
            nccl,
            ranks,
            id,
            communicators,
            meetings: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    /// Starts to connect the card whose context is current. That ends only once all ranks have
    /// joined.
    pub fn join(&self, rank: usize) -> Result<(), Error> {
        let mut communicators = self
            .communicators
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let own = communicators
            .get_mut(rank)
            .ok_or_else(ended)?
            .insert(Handle::NULL);
        let mut config = NcclConfig::NON_BLOCKING;
        // SAFETY: the handle's place and the configuration outlive the call, which sets the one and
        // copies the other.
        let outcome = unsafe {
            self.nccl.ncclCommInitRankConfig(
                own,
                self.ranks as c_int,
                self.id,
                rank as c_int,
                &mut config,
            )
        };
        is_done(outcome)
            .map(drop)
            .inspect_err(|_| communicators[rank] = None)
    }

    fn with_communicator<T>(
        &self,
        rank: usize,
        call: impl FnOnce(Handle) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let communicators = self
            .communicators
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        call(
            communicators
                .get(rank)
                .copied()
                .flatten()
                .ok_or_else(ended)?,
        )
    }

    /// Whether NCCL has finished with the rank's last call. Its errors, which may come at any time,
    /// show only here.
    pub fn poll(&self, rank: usize) -> Result<bool, Error> {
        self.with_communicator(rank, |communicator| {
            // SAFETY: the communicator is alive, and the call writes one status.
            let status = returned(0, |status| unsafe {
                self.nccl.ncclCommGetAsyncError(communicator, status)
            })?;
            is_done(self.nccl.outcome("NCCL", status))
        })
    }

    fn settle(&self, rank: usize) -> Result<(), Error> {
        while !self.poll(rank)? {
            std::thread::yield_now();
        }
        Ok(())
    }

    fn meet(&self) -> Result<(), Error> {
        let mut meetings = self.meetings.lock().unwrap_or_else(PoisonError::into_inner);
        meetings.arrivals += 1;
        let all = meetings.arrivals.next_multiple_of(self.ranks);
        self.changed.notify_all();
        let meetings = self.changed.wait_while(meetings, |meetings| {
            meetings.arrivals < all && !meetings.is_over
        });
        if meetings.unwrap_or_else(PoisonError::into_inner).is_over {
            Err(ended())
        } else {
            Ok(())
        }
    }

    /// The ranks' threads launch their parts together. If one went on alone, a call of its that
    /// waits for the card, such as loading a kernel, could hold a lock of the driver's that another
    /// needs for its part.
    ///
    /// # Safety
    /// `values` must hold `count` values on the rank's card, whose stream this is.
    pub unsafe fn all_reduce(
        &self,
        rank: usize,
        values: Values,
        count: usize,
        stream: Handle,
    ) -> Result<(), Error> {
        let data_type = if values.is_narrow {
            NCCL_BFLOAT16
        } else {
            NCCL_FLOAT32
        };
        let address = values.address;
        self.meet()?;
        self.settle(rank)?;
        is_done(self.with_communicator(rank, |communicator| unsafe {
            self.nccl.ncclAllReduce(
                address,
                address,
                count,
                data_type,
                NCCL_SUM,
                communicator,
                stream,
            )
        }))?;
        // Until then, its kernel may not be in the stream yet.
        self.settle(rank)?;
        self.meet()
    }

    /// When a rank fails or leaves, the others must wait for it neither here nor on their cards.
    pub fn end(&self) {
        self.meetings
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_over = true;
        self.changed.notify_all();
        let communicators = std::mem::take(
            &mut *self
                .communicators
                .write()
                .unwrap_or_else(PoisonError::into_inner),
        );
        // Each abort may wait for the others, so they run side by side.
        std::thread::scope(|scope| {
            for communicator in communicators.into_iter().flatten() {
                // SAFETY: nobody else has it any more.
                scope.spawn(move || drop(unsafe { self.nccl.ncclCommAbort(communicator) }));
            }
        });
    }
}
