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

/// The state of a barrier among the ranks' threads. Unlike the standard library's, it can be broken
/// off.
#[derive(Default)]
struct Barrier {
    /// The number of times that any rank has reached the barrier.
    arrivals: usize,
    is_over: bool,
}

pub struct Group {
    nccl: Arc<Nccl>,
    ranks: usize,
    id: UniqueId,
    /// There is one for each rank, and the list is empty once the group has ended. A call holds the
    /// lock, so that no abort frees its communicator.
    communicators: RwLock<Vec<Option<Handle>>>,
    barrier: Mutex<Barrier>,
    changed: Condvar,
}

fn ended() -> Error {
    Error::Device("another card has left the group".to_owned())
}

/// Whether a call's work is done. One that is in progress goes on without the caller.
fn is_done(outcome: Result<(), Error>) -> Result<bool, Error> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if error.has_status(NCCL_IN_PROGRESS) => Ok(false),
        Err(error) => Err(error),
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
            barrier: Mutex::default(),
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
        if let Err(error) = is_done(outcome) {
            communicators[rank] = None;
            return Err(error);
        }
        Ok(())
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
        match communicators.get(rank) {
            Some(&Some(communicator)) => call(communicator),
            _ => Err(ended()),
        }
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

    /// Waits until NCCL has finished with the rank's last call.
    fn wait_for_nccl(&self, rank: usize) -> Result<(), Error> {
        while !self.poll(rank)? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Waits until every rank has arrived here, and fails if the group ends first.
    fn wait_for_ranks(&self) -> Result<(), Error> {
        let mut barrier = self.barrier.lock().unwrap_or_else(PoisonError::into_inner);
        barrier.arrivals += 1;
        let needed = barrier.arrivals.next_multiple_of(self.ranks);
        self.changed.notify_all();
        let must_wait = |barrier: &mut Barrier| barrier.arrivals < needed && !barrier.is_over;
        let barrier = self
            .changed
            .wait_while(barrier, must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        if barrier.is_over {
            Err(ended())
        } else {
            Ok(())
        }
    }

    /// Queues this rank's part of an all-reduce, between two barriers. If one rank went on alone,
    /// it might make a call that waits for its card, such as loading a kernel. That call could hold
    /// a lock in the driver which another rank needs to launch its part.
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
        let data_type = if values.is_bf16 {
            NCCL_BFLOAT16
        } else {
            NCCL_FLOAT32
        };
        let address = values.address;
        self.wait_for_ranks()?;
        self.wait_for_nccl(rank)?;
        let outcome = self.with_communicator(rank, |communicator| unsafe {
            self.nccl.ncclAllReduce(
                address,
                address,
                count,
                data_type,
                NCCL_SUM,
                communicator,
                stream,
            )
        });
        is_done(outcome)?;
        // Until NCCL has finished with the call, its kernel may not be in the stream.
        self.wait_for_nccl(rank)?;
        self.wait_for_ranks()
    }

    /// Breaks off the barrier and aborts the communicators. When a rank fails or leaves, the others
    /// must wait for it neither here nor on their cards.
    pub fn end(&self) {
        self.barrier
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_over = true;
        self.changed.notify_all();
        let mut guard = self
            .communicators
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let communicators = std::mem::take(&mut *guard);
        drop(guard);
        // Each abort may wait for the others, so they run in parallel.
        std::thread::scope(|scope| {
            for communicator in communicators.into_iter().flatten() {
                // SAFETY: nobody else has it any more.
                scope.spawn(move || drop(unsafe { self.nccl.ncclCommAbort(communicator) }));
            }
        });
    }
}
