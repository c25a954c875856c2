//! A card's stream, and the copies between it and the host.
//!
//! NVIDIA promises nothing about when an asynchronous copy reads or writes pageable memory. So
//! every copy goes through pinned memory, which is touched again only once an event that follows
//! the copy has come.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;

use super::libraries::{Address, Driver, Handle, returned};
use crate::Error;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const ERROR_NOT_READY: c_int = 600;
/// An upload goes in parts of this size, so that the card takes one while the host fills the next.
const UPLOAD_BYTES: usize = 1 << 20;
/// The most parts that may be on their way. The host then waits for the card, which has that much
/// work queued.
const UPLOADS: usize = 48;
const MIN_DOWNLOAD_BYTES: usize = 64 << 10;

/// Whether the work that a query asks about is done.
fn is_done(query: Result<(), Error>) -> Result<bool, Error> {
    match query {
        Ok(()) => Ok(true),
        Err(error) if error.has_status(ERROR_NOT_READY) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Pinned memory, and the event that follows its latest copy.
struct Pinned {
    start: *mut u8,
    capacity: usize,
    event: Handle,
}

/// A buffer for copies to the host, which is reused once it has been released.
struct DownloadBuffer {
    pinned: Pinned,
    /// The length of the download that it holds, or `None` if it is free.
    held_bytes: Option<usize>,
}

/// Names a copy to the host that has been queued, by its buffer's index among the stream's
/// downloads.
#[derive(Clone, Copy)]
pub struct DownloadId(usize);

/// A check that is repeated while the host waits. If it fails, the wait ends with its error.
pub type Watch<'a> = &'a dyn Fn() -> Result<(), Error>;

pub struct Stream {
    driver: Arc<Driver>,
    pub handle: Handle,
    /// The least recently used buffer comes first.
    uploads: VecDeque<Pinned>,
    downloads: Vec<DownloadBuffer>,
}

// SAFETY, for every block below: the card's context is current on this thread, the handles are this
// stream's own, and the caller has checked the extents on the card. The host touches a `Pinned`
// only while no copy of it is under way.
impl Stream {
    pub fn new(driver: Arc<Driver>) -> Result<Self, Error> {
        let handle = returned(Handle::NULL, |it| unsafe {
            driver.cuStreamCreate(it, STREAM_NON_BLOCKING)
        })?;
        let mut stream = Self {
            driver,
            handle,
            uploads: VecDeque::new(),
            downloads: Vec::new(),
        };
        // Pinning memory is slow and may wait for the card, so what every model needs is pinned
        // now.
        for _ in 0..UPLOADS {
            stream.uploads.push_back(stream.pin(UPLOAD_BYTES)?);
        }
        Ok(stream)
    }

    fn pin(&self, capacity: usize) -> Result<Pinned, Error> {
        let start = returned(std::ptr::null_mut(), |it| unsafe {
            self.driver.cuMemHostAlloc(it, capacity, 0)
        })?;
        let event = returned(Handle::NULL, |it| unsafe {
            self.driver.cuEventCreate(it, EVENT_DISABLE_TIMING)
        })?;
        Ok(Pinned {
            start: start.cast(),
            capacity,
            event,
        })
    }

    /// Polls until `query` succeeds. A blocking call could not be ended when another card fails.
    fn wait(query: impl Fn() -> Result<(), Error>, watch: Watch<'_>) -> Result<(), Error> {
        while !is_done(query())? {
            watch()?;
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Reports a kernel's fault, which shows only in a later call.
    pub fn check(&self) -> Result<(), Error> {
        is_done(unsafe { self.driver.cuStreamQuery(self.handle) }).map(drop)
    }

    pub fn synchronize(&self, watch: Watch<'_>) -> Result<(), Error> {
        Self::wait(|| unsafe { self.driver.cuStreamQuery(self.handle) }, watch)
    }

    /// Queues a copy to the card. `bytes` may be dropped as soon as this returns.
    pub fn upload(&mut self, to: Address, bytes: &[u8], watch: Watch<'_>) -> Result<(), Error> {
        for (part, to) in bytes.chunks(UPLOAD_BYTES).zip((to..).step_by(UPLOAD_BYTES)) {
            let Pinned { start, event, .. } = self.uploads[0];
            self.uploads.rotate_left(1);
            Self::wait(|| unsafe { self.driver.cuEventQuery(event) }, watch)?;
            unsafe {
                start.copy_from_nonoverlapping(part.as_ptr(), part.len());
                self.driver
                    .cuMemcpyHtoDAsync_v2(to, start.cast(), part.len(), self.handle)?;
                self.driver.cuEventRecord(event, self.handle)?;
            }
        }
        Ok(())
    }

    /// Finds a free buffer of at least `bytes`, or pins a new one, and returns its index.
    fn free_download_buffer(&mut self, bytes: usize) -> Result<usize, Error> {
        let fits = |buffer: &DownloadBuffer| {
            buffer.held_bytes.is_none() && buffer.pinned.capacity >= bytes
        };
        if let Some(index) = self.downloads.iter().position(fits) {
            return Ok(index);
        }
        let pinned = self.pin(bytes.next_power_of_two().max(MIN_DOWNLOAD_BYTES))?;
        self.downloads.push(DownloadBuffer {
            pinned,
            held_bytes: None,
        });
        Ok(self.downloads.len() - 1)
    }

    /// Queues a copy to the host. With no bytes, it only records an event in the stream.
    pub fn start_download(&mut self, from: Address, bytes: usize) -> Result<DownloadId, Error> {
        let index = self.free_download_buffer(bytes)?;
        let buffer = &mut self.downloads[index];
        buffer.held_bytes = Some(bytes);
        let Pinned { start, event, .. } = buffer.pinned;
        let driver = &self.driver;
        if bytes > 0 {
            unsafe { driver.cuMemcpyDtoHAsync_v2(start.cast(), from, bytes, self.handle)? };
        }
        unsafe { driver.cuEventRecord(event, self.handle)? };
        Ok(DownloadId(index))
    }

    /// Waits for a download, and returns its bytes.
    pub fn finish_download(&self, id: DownloadId, watch: Watch<'_>) -> Result<&[u8], Error> {
        let DownloadBuffer { pinned, held_bytes } = &self.downloads[id.0];
        Self::wait(|| unsafe { self.driver.cuEventQuery(pinned.event) }, watch)?;
        let bytes = held_bytes.expect("the download has not been released");
        Ok(unsafe { std::slice::from_raw_parts(pinned.start, bytes) })
    }

    /// Frees a download's buffer. Its copy need not have ended, since the next one into that memory
    /// comes later in the stream.
    pub fn release(&mut self, id: DownloadId) {
        self.downloads[id.0].held_bytes = None;
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        let _ = unsafe { self.driver.cuStreamSynchronize(self.handle) };
        let downloads = self.downloads.iter().map(|buffer| &buffer.pinned);
        for pinned in self.uploads.iter().chain(downloads) {
            let _ = unsafe { self.driver.cuEventDestroy_v2(pinned.event) };
            let _ = unsafe { self.driver.cuMemFreeHost(pinned.start.cast()) };
        }
        let _ = unsafe { self.driver.cuStreamDestroy_v2(self.handle) };
    }
}
