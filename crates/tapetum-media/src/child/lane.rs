//! Bounds the number of children, and holds the idle ones that have a file open.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::job::Limits;
use super::process::Process;
use crate::error::Error;

/// Each lane has its own places, so quick work never waits behind slow work.
#[derive(Clone, Copy)]
pub enum Lane {
    /// Reads headers and text.
    Inspecting,
    /// Makes pixels.
    Decoding,
}

const LANES: [Lane; 2] = [Lane::Inspecting, Lane::Decoding];

static PLACES: [Mutex<Places>; 2] = [const { Mutex::new(Places::new(0)) }; 2];
static PLACES_CHANGED: [Condvar; 2] = [const { Condvar::new() }; 2];

/// The most memory that all of this process's children take together. Each may also hold a copy of
/// its file, and the pixels that [`Picture::most_bytes`](crate::Picture::most_bytes) counts.
pub fn most_child_bytes() -> u64 {
    let bytes = LANES.map(|lane| lane.place_count() as u64 * lane.bytes());
    bytes.iter().sum()
}

/// How many pages, clips or pictures can be decoded by children at once. Further ones wait.
pub fn decoding_places() -> usize {
    Lane::Decoding.place_count()
}

fn unique_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

struct Idle {
    file: u64,
    process: Process,
}

struct Places {
    process_id: u32,
    busy_count: usize,
    /// The child that has been idle longest comes first.
    idle: Vec<Idle>,
    /// The tickets of those who wait for a place, in their order of arrival.
    queue: VecDeque<u64>,
}

impl Places {
    const fn new(process_id: u32) -> Self {
        Self {
            process_id,
            busy_count: 0,
            idle: Vec::new(),
            queue: VecDeque::new(),
        }
    }
}

impl Lane {
    /// The memory that a child may take beyond its file and the pixels that it gives.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::Inspecting => 256 << 20,
            Self::Decoding => 768 << 20,
        }
    }

    fn place_count(self) -> usize {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        match self {
            Self::Inspecting => 3,
            Self::Decoding => (*CORES / 8).clamp(2, 8),
        }
    }

    fn places(self) -> MutexGuard<'static, Places> {
        let places = PLACES[self as usize].lock();
        let mut places = places.unwrap_or_else(PoisonError::into_inner);
        // A forked process, as under Python's `multiprocessing`, must not talk to the first one's
        // children.
        if places.process_id != std::process::id() {
            *places = Places::new(std::process::id());
        }
        places
    }

    /// Waits for a place. It comes with a child if one with these limits was kept for the file.
    pub(super) fn enter(
        self,
        file: &FileKey,
        limits: Limits,
        patience: Duration,
    ) -> Result<(Place, Option<Process>), Error> {
        let changed = &PLACES_CHANGED[self as usize];
        let ticket = unique_number();
        let mut places = self.places();
        places.queue.push_back(ticket);
        let must_wait = |places: &mut Places| {
            places.queue.front() != Some(&ticket) || places.busy_count >= self.place_count()
        };
        let (mut places, wait) = changed
            .wait_timeout_while(places, patience, must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        places.queue.retain(|&other| other != ticket);
        changed.notify_all();
        if wait.timed_out() {
            return Err(Error::NoChild("all are busy".into()));
        }

        places.idle.retain_mut(|idle| idle.process.is_running());
        let fits = |idle: &Idle| idle.file == file.0 && idle.process.limits() == limits;
        let kept = places.idle.iter().position(fits);
        let kept = kept.map(|index| places.idle.remove(index).process);
        places.busy_count += 1;
        if places.busy_count + places.idle.len() > self.place_count() {
            places.idle.remove(0);
        }
        Ok((Place(self), kept))
    }
}

/// The right to run one child.
pub struct Place(Lane);

impl Place {
    pub fn keep(self, file: &FileKey, process: Process) {
        self.0.places().idle.push(Idle {
            file: file.0,
            process,
        });
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.places().busy_count -= 1;
        PLACES_CHANGED[self.0 as usize].notify_all();
    }
}

/// Stands for one open file. Dropping it ends the children that were kept for the file.
pub struct FileKey(u64);

impl FileKey {
    pub fn new() -> Self {
        Self(unique_number())
    }
}

impl Drop for FileKey {
    fn drop(&mut self) {
        for lane in LANES {
            lane.places().idle.retain(|idle| idle.file != self.0);
        }
    }
}
