//! Runs a decoder in a child process, with limits of time and memory.
//!
//! A thread cannot be cancelled, cannot be given a memory limit, and takes the process with it if
//! it overflows its stack or panics behind a C interface. A child serves one job for one file, so
//! no file can see or spoil another.

mod channel;
mod job;
mod lane;
#[cfg_attr(feature = "fuzzing", path = "thread.rs")]
mod process;
mod program;

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::job::{Job, Limits, Parent, serve_if_child};
use self::lane::Place;
pub use self::lane::{FileKey, Lane, decoding_places, most_child_bytes};
use self::process::Process;
pub use self::program::hold_library;
use crate::error::Error;

/// A running child. Dropping it kills the process, and then frees its place.
pub struct Child {
    process: Process,
    place: Place,
    is_new: bool,
}

impl Child {
    /// Waits for a place in the lane, and starts a child there.
    pub fn start(job: &Job, lane: Lane, limits: Limits) -> Result<Self, Error> {
        Self::for_file(&FileKey::new(), job, lane, limits, Duration::MAX)
    }

    /// Takes a child with these limits that was kept for the file, or else starts one. It waits no
    /// longer than `patience` for a place.
    pub fn for_file(
        file: &FileKey,
        job: &Job,
        lane: Lane,
        limits: Limits,
        patience: Duration,
    ) -> Result<Self, Error> {
        let (place, kept) = lane.enter(file, limits, patience)?;
        let is_new = kept.is_none();
        let process = match kept {
            Some(process) => process,
            None => Process::start(job, limits)?,
        };
        Ok(Self {
            process,
            place,
            is_new,
        })
    }

    /// Whether the child has just been started, and so has yet to be sent its file.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub fn send(&mut self, value: &impl Serialize, bytes: &[u8]) -> Result<(), Error> {
        self.process.send(value, bytes)
    }

    /// Gives the child's next message, or the reason why there is none.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>), Error> {
        self.process.receive()
    }

    /// Leaves the child idle, until it is taken again, its place is needed or the key is dropped.
    pub fn keep_for(self, file: &FileKey) {
        self.place.keep(file, self.process);
    }
}
