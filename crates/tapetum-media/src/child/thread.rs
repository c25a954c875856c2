//! Runs a job on a thread in place of a child process, since a fuzzer traces only its own process.
//!
//! The job has no limit of time or memory here, so only `fuzz/` turns this on.

use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::Channel;
use super::job::{Job, Limits, STACK_BYTES, work};
use crate::decode::failure::decoder_failed;
use crate::error::Error;

pub struct Process {
    /// This is dropped first, which ends the job.
    channel: Channel,
    _worker: Joined,
    limits: Limits,
}

/// What a job does after its input has ended would count for the next input.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}

impl Process {
    pub fn start(job: &Job, limits: Limits) -> Result<Self, Error> {
        let (ours, theirs) = UnixStream::pair().expect("a fuzzer has few files open");
        let job = *job;
        let worker = thread::Builder::new().stack_size(STACK_BYTES);
        let worker = worker.spawn(move || work(&job, Channel::new(theirs, limits.bytes)));
        let mut process = Self {
            channel: Channel::new(ours, limits.bytes),
            _worker: Joined(worker.ok()),
            limits,
        };
        process.receive::<()>()?;
        Ok(process)
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn is_running(&mut self) -> bool {
        true
    }

    pub fn send(&mut self, value: &impl Serialize, bytes: &[u8]) -> Result<(), Error> {
        let sent = self.channel.send(Ok(value), bytes);
        sent.map_err(|_| decoder_failed())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>), Error> {
        self.channel.receive().map_err(|_| decoder_failed())?
    }
}
