//! Lets Ctrl-C end a wait in place of the process.

use std::io;

use tokio::runtime::Handle;
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC as Signal, ctrl_c};

use crate::service::block_on;

/// The error of a wait that Ctrl-C has ended.
#[derive(Debug)]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("stopped by Ctrl-C")
    }
}

impl std::error::Error for Interrupted {}

/// By default it catches nothing, and Ctrl-C ends the process.
#[derive(Default)]
pub struct Interrupt(Option<Signal>);

impl Interrupt {
    /// It knows of no earlier Ctrl-C. From now on, none ends the process.
    pub fn catching(runtime: &Handle) -> io::Result<Self> {
        let _context = runtime.enter();
        #[cfg(unix)]
        let signal = signal(SignalKind::interrupt())?;
        #[cfg(windows)]
        let signal = ctrl_c()?;
        Ok(Self(Some(signal)))
    }

    /// Blocks until the work is done, or drops it at Ctrl-C.
    pub fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        let Some(signal) = &mut self.0 else {
            return Ok(block_on(work));
        };
        block_on(async {
            tokio::select! {
                biased;
                _ = signal.recv() => Err(Interrupted),
                done = work => Ok(done),
            }
        })
    }
}
