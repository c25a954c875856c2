//! A picture or a text on `run`'s stdin.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tapetum_media::Picture;

use crate::cli::logging;
use crate::config::own_pictures;

/// How long a pipe may stay silent, once the model is loaded, before it may be taken for one that is merely left open.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub enum Piped {
    Nothing,
    Picture(Picture),
    Text(String),
}

pub fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"]
        .iter()
        .any(|name| path == Path::new(name))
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
pub fn read_all() -> Result<Vec<u8>> {
    let limit = own_pictures().max_bytes;
    let mut bytes = Vec::new();
    let mut stdin = io::stdin().take(limit as u64 + 1);
    blocking(|| stdin.read_to_end(&mut bytes)).context("could not read stdin")?;
    ensure!(bytes.len() <= limit, "stdin holds more than {limit} bytes");
    Ok(bytes)
}

/// Reads stdin while the model loads.
pub struct Reader {
    /// Tells whether stdin has any bytes, as soon as that is known.
    has_bytes: Receiver<bool>,
    thread: JoinHandle<Result<Vec<u8>>>,
}

impl Reader {
    pub fn start() -> Self {
        let (sender, has_bytes) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let has_bytes =
                blocking(|| Ok(!io::stdin().lock().fill_buf()?.is_empty())).unwrap_or(false);
            let _ = sender.send(has_bytes);
            read_all()
        });
        Self { has_bytes, thread }
    }

    /// A service, a script or `ssh` often leaves stdin open and never writes to it, so waiting would hang. A command in a
    /// shell's pipeline is waited for, however slow it is.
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

    pub fn finish(self, max_pixels: u64) -> Result<Piped> {
        let bytes = self
            .thread
            .join()
            .map_err(|_| anyhow!("could not read stdin"))??;
        // Text can begin like a picture, as with "BM", but no picture file is text throughout.
        match str::from_utf8(&bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
        {
            Some(text) => {
                let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
                Ok(if text.trim().is_empty() {
                    Piped::Nothing
                } else {
                    Piped::Text(text.trim_end().to_owned())
                })
            }
            None => match Picture::new(bytes, max_pixels) {
                Ok(picture) => Ok(Piped::Picture(picture)),
                Err(error) => bail!("stdin is not text in UTF-8, and {error}"),
            },
        }
    }
}

/// A shell closes its own ends of the pipes in a pipeline, while a parent that passes on or makes our stdin holds one.
/// Only Linux tells.
fn is_in_pipeline() -> bool {
    #[cfg(target_os = "linux")]
    if let Ok(pipe) = std::fs::read_link("/proc/self/fd/0")
        && pipe.to_string_lossy().starts_with("pipe:")
        && let Ok(held) =
            std::fs::read_dir(format!("/proc/{}/fd", std::os::unix::process::parent_id()))
    {
        let held: Vec<_> = held
            .flatten()
            .filter_map(|entry| entry.path().read_link().ok())
            .collect();
        return !held.is_empty() && !held.contains(&pipe);
    }
    false
}
