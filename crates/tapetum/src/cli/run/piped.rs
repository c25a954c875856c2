//! Reads a medium or a text from `run`'s stdin.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tapetum_media::{Medium, Picture};

use super::concatenated::has_second_file;
use crate::cli::logging;
use crate::config::own_pictures;

/// How long a pipe may stay silent, once the model is loaded, before it may be taken for one that is merely left open.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const STDIN_NAMES: [&str; 4] = ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"];

pub enum Piped {
    Nothing,
    Medium(Medium),
    Text(String),
}

pub fn is_stdin(path: &Path) -> bool {
    STDIN_NAMES.iter().any(|name| path == Path::new(name))
}

/// Leaves out a byte-order mark. Returns `None` unless the bytes are UTF-8 without zeros, which UTF-16 would have.
pub fn as_text(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok()?;
    if text.contains('\0') {
        return None;
    }
    Some(text.trim_start_matches('\u{feff}'))
}

/// Repeats a read that found no bytes yet. A parent such as Node.js may have made stdin non-blocking.
fn blocking<T>(mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match read() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(POLL_INTERVAL)
            }
            outcome => return outcome,
        }
    }
}

/// Waits for the end of stdin.
fn read_all() -> Result<Vec<u8>> {
    let limit = own_pictures().max_bytes;
    let mut bytes = Vec::new();
    let mut stdin = io::stdin().take(limit as u64 + 1);
    blocking(|| stdin.read_to_end(&mut bytes)).context("could not read stdin")?;
    ensure!(bytes.len() <= limit, "stdin holds more than {limit} bytes");
    Ok(bytes)
}

fn check_single_file(bytes: &[u8]) -> Result<()> {
    ensure!(
        !has_second_file(bytes),
        "stdin holds several pictures, documents or clips, one after the other; name their files instead, as in -i a.png b.png"
    );
    Ok(())
}

/// Waits for the end of stdin, which must hold one file.
pub fn read_medium(max_pixels: u64) -> Result<Medium> {
    let bytes = read_all()?;
    check_single_file(&bytes)?;
    open(bytes, max_pixels)
}

fn open(bytes: Vec<u8>, max_pixels: u64) -> Result<Medium> {
    Medium::open(bytes, max_pixels).map_err(|error| anyhow!("the file on stdin {error}"))
}

/// A PDF may be text throughout, and so is a plain PNM file. Other text may only begin like a picture, as with "P1".
fn is_medium_in_text(text: &str, max_pixels: u64) -> bool {
    let decode = || Picture::new(text.into(), max_pixels)?.decode();
    text.trim_start().starts_with("%PDF-") || text.starts_with('P') && decode().is_ok()
}

/// Reads stdin while the model loads.
pub struct Reader {
    /// It tells whether stdin has any bytes, as soon as that is known.
    has_bytes: Receiver<bool>,
    thread: JoinHandle<Result<Vec<u8>>>,
}

impl Reader {
    pub fn start() -> Self {
        let (sender, has_bytes) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let buffered = blocking(|| io::stdin().lock().fill_buf().map(<[u8]>::len));
            let _ = sender.send(buffered.is_ok_and(|bytes| bytes > 0));
            read_all()
        });
        Self { has_bytes, thread }
    }

    /// A service, a script or `ssh` often leaves stdin open and never writes to it, so waiting would hang. A command in
    /// a shell's pipeline is waited for, however slow it is.
    pub fn is_idle(&self) -> bool {
        if self.has_bytes.recv_timeout(PATIENCE).is_ok() {
            return false;
        }
        if is_in_pipeline() {
            logging::note("Waiting for the command that is piped in.");
            return false;
        }
        logging::note(format_args!(
            "Nothing came on stdin in {PATIENCE:?}, so it is left out; < /dev/null saves this wait."
        ));
        true
    }

    /// An answer that missed its input must not pass for a success.
    pub fn check_still_idle(&self) -> Result<()> {
        let has_bytes = self.has_bytes.try_recv() == Ok(true);
        ensure!(
            !has_bytes,
            "input came on stdin too late, so the answer was given without it; save it to a file first"
        );
        Ok(())
    }

    /// Waits for the end of stdin.
    pub fn finish(self, max_pixels: u64) -> Result<Piped> {
        let Ok(read) = self.thread.join() else {
            bail!("could not read stdin");
        };
        let bytes = read?;
        if let Some(text) = as_text(&bytes)
            && !is_medium_in_text(text, max_pixels)
        {
            return Ok(match text.trim_end() {
                "" => Piped::Nothing,
                text => Piped::Text(text.replace("\r\n", "\n")),
            });
        }
        check_single_file(&bytes)?;
        if Medium::is_document(&bytes) {
            return open(bytes, max_pixels).map(Piped::Medium);
        }
        match Medium::open(bytes, max_pixels) {
            Ok(medium) => Ok(Piped::Medium(medium)),
            Err(error) => bail!("stdin is not text in UTF-8, and {error}"),
        }
    }
}

/// A shell closes its own ends of the pipes in a pipeline, while a parent that passes on or makes our stdin holds one.
#[cfg(target_os = "linux")]
fn is_in_pipeline() -> bool {
    let Ok(stdin) = std::fs::read_link("/proc/self/fd/0") else {
        return false;
    };
    if !stdin.to_string_lossy().starts_with("pipe:") {
        return false;
    }
    let parent = std::os::unix::process::parent_id();
    let Ok(descriptors) = std::fs::read_dir(format!("/proc/{parent}/fd")) else {
        return false;
    };
    let held_by_parent: Vec<_> = descriptors
        .flatten()
        .filter_map(|entry| entry.path().read_link().ok())
        .collect();
    !held_by_parent.is_empty() && !held_by_parent.contains(&stdin)
}

/// Only Linux tells.
#[cfg(not(target_os = "linux"))]
fn is_in_pipeline() -> bool {
    false
}
