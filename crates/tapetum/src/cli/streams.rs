//! Writers for standard output and standard error.
//!
//! A write to stdout that fails is always reported, and a stderr that fails or is not read never stops an answer.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A write to stderr that takes longer than this shows that nobody is reading. Later writes do not wait,
/// until the log has caught up.
const STALL_TIME: Duration = Duration::from_millis(100);
/// How long a process that is ending waits for a stalled log.
const WAIT_AT_EXIT: Duration = Duration::from_secs(1);
/// Lines are dropped while this much is waiting.
const MAX_QUEUED_BYTES: usize = 1 << 20;

/// Gives each standard stream that is closed a descriptor on which writes fail. Otherwise the next file to be opened
/// would take its number, and the log might be written into a batch's records.
pub extern "C" fn reserve_closed_streams() {
    #[cfg(unix)]
    while let Ok(file) = File::open("/dev/null")
        && std::os::fd::AsRawFd::as_raw_fd(&file) <= 2
    {
        std::mem::forget(file);
    }
}

/// Unlike `io::Stdout`, it has no buffer whose failure could go unseen, and does not hide that the stream is closed.
pub struct Stdout(File);

impl Stdout {
    pub fn open() -> io::Result<Self> {
        #[cfg(unix)]
        let handle = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned();
        #[cfg(windows)]
        let handle = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned();
        Ok(Self(handle.map_err(name_stdout)?.into()))
    }

    pub fn is_terminal(&self) -> bool {
        self.0.is_terminal()
    }

    pub fn into_file(self) -> File {
        self.0
    }
}

fn name_stdout(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("could not write to stdout: {error}"))
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(name_stdout)
    }

    /// One write for each line keeps it whole among those of other processes.
    fn write_fmt(&mut self, text: std::fmt::Arguments<'_>) -> io::Result<()> {
        self.write_all(text.to_string().as_bytes())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines that have yet to be written to stderr.
struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// How many lines were dropped because the queue was full.
    dropped: u64,
    /// Whether a thread is writing the lines out.
    is_draining: bool,
    /// Whether the last wait for the queue to empty timed out.
    is_stalled: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
    is_draining: false,
    is_stalled: false,
});
static DRAINED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Unlike `io::Stderr`, it never fails and never blocks for long. Another thread does the writing. While stderr is
/// healthy the caller waits for it, so lines keep their order with stdout's, and are out before a crash.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if queue.bytes >= MAX_QUEUED_BYTES {
            queue.dropped += 1;
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.to_vec());
        }
        // The thread ends when the queue is empty, so that a Python process which forks does not leave it behind.
        if !queue.is_draining {
            let thread = std::thread::Builder::new().name("log".to_owned());
            queue.is_draining = thread.spawn(drain).is_ok();
        }
        if !queue.is_stalled {
            wait_until_drained(queue, STALL_TIME);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        wait_until_drained(queue(), WAIT_AT_EXIT);
        Ok(())
    }
}

fn wait_until_drained(queue: MutexGuard<'_, Queue>, timeout: Duration) {
    let waited = DRAINED.wait_timeout_while(queue, timeout, |queue| queue.is_draining);
    let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
    queue.is_stalled = queue.is_draining;
}

/// Writes the queue out. The lock is released during each write, which may block.
fn drain() {
    let mut state = queue();
    while let Some(line) = state.lines.pop_front() {
        state.bytes -= line.len();
        drop(state);
        // There is nowhere to report that the log cannot be written.
        let _ = io::stderr().write_all(&line);
        state = queue();
    }
    state.is_draining = false;
    state.is_stalled = false;
    let dropped = std::mem::take(&mut state.dropped);
    drop(state);
    DRAINED.notify_all();
    if dropped > 0 {
        tracing::warn!("{dropped} line(s) of the log were dropped while stderr was not being read");
    }
}
