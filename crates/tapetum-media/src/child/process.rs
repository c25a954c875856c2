//! The parent's side: it starts a child, talks to it, and finds out why it has ended.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::Signal;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::channel::Channel;
use super::job::{ASSIGNMENT_VARIABLE, Assignment, Job, Limits, TOO_SLOW};
use super::program;
use crate::error::Error;

/// A child that takes no CPU time is given up after this many times its limit on the clock.
const PATIENCE_FACTOR: u64 = 30;

pub struct Process {
    handle: std::process::Child,
    channel: Channel,
    limits: Limits,
}

impl Process {
    pub fn start(job: &Job, limits: Limits) -> Result<Self, Error> {
        let mut process =
            Self::spawn(job, limits).map_err(|error| Error::NoChild(error.to_string()))?;
        match process.channel.receive::<()>() {
            Ok(Ok(_)) => Ok(process),
            _ => Err(Error::NoChild("it ended as it started".into())),
        }
    }

    fn spawn(job: &Job, limits: Limits) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let patience = Duration::from_secs(limits.seconds.saturating_mul(PATIENCE_FACTOR));
        ours.set_read_timeout(Some(patience))?;
        ours.set_write_timeout(Some(patience))?;
        let assignment = Assignment {
            job: job.name.into(),
            limits,
            parent_id: std::process::id(),
        };
        let handle = program::command(&format!("tapetum-{}", job.name))?
            .env(ASSIGNMENT_VARIABLE, serde_json::to_string(&assignment)?)
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        Ok(Self {
            handle,
            channel: Channel::new(ours, limits.bytes),
            limits,
        })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.handle.try_wait(), Ok(None))
    }

    pub fn send(&mut self, value: &impl Serialize, bytes: &[u8]) -> Result<(), Error> {
        let Err(broken) = self.channel.send(Ok(value), bytes) else {
            return Ok(());
        };
        let failure = self.end(&broken);
        // The job may have sent its own error before it stopped listening.
        while let Ok(message) = self.channel.receive::<IgnoredAny>() {
            message?;
        }
        Err(failure)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>), Error> {
        match self.channel.receive() {
            Ok(message) => message,
            Err(broken) => Err(self.end(&broken)),
        }
    }

    /// Ends a child whose channel is broken, and names the cause.
    fn end(&mut self, broken: &io::Error) -> Error {
        // A process that is ending already keeps its own status.
        let _ = self.handle.kill();
        let status = self.handle.wait().unwrap_or_default();
        if status.code() == Some(TOO_SLOW) || broken.kind() == ErrorKind::WouldBlock {
            return Error::TooSlow {
                seconds: self.limits.seconds,
            };
        }
        // Rust aborts when an allocation fails.
        let has_aborted = status.signal() == Some(Signal::ABORT.as_raw());
        if has_aborted || broken.kind() == ErrorKind::OutOfMemory {
            return Error::OutOfMemory {
                megabytes: self.limits.bytes >> 20,
            };
        }
        Error::Damaged("its decoder failed".into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // After a fork, the copy of this handle is for another process's child, which it leaves be.
        if self.is_running() {
            let _ = self.handle.kill();
            let _ = self.handle.wait();
        }
    }
}
