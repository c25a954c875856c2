//! Decides on which CPUs each of a pool's threads may run.
//!
//! Threads are numbered in the order of the memory nodes. Each writes its own share of the weights
//! when they are packed, and the system puts a page on the node that first touches it. So a thread
//! later reads its share from its own node.
//!
//! The first thread is the pool's caller. It is never held anywhere, because the threads and the
//! processes that it starts would inherit that. Its seat is only left free for it.

use std::fs::File;
use std::path::Path;

use super::topology::{self, Place};

/// If this is `0` or `false`, the system places every thread.
const PINNING_VARIABLE: &str = "TAPETUM_PIN_THREADS";
const SYSTEM_DEVICES: &str = "/sys/devices/system";

#[derive(Default)]
pub struct Placement {
    /// For each thread, the CPUs that it may run on. It is empty if the system places the threads.
    seats: Vec<Vec<usize>>,
    /// The number of memory nodes that the seats are on.
    pub nodes: usize,
    /// These locks tell other pools, in any process, that the CPUs have pinned threads.
    _locks: Vec<File>,
}

impl Placement {
    /// Plans for this machine and this process.
    pub fn choose(threads: usize) -> Self {
        let setting = std::env::var(PINNING_VARIABLE).unwrap_or_default();
        if matches!(setting.trim().to_lowercase().as_str(), "0" | "false") {
            return Self::default();
        }
        let root = Path::new(SYSTEM_DEVICES);
        let read = |path: &str| std::fs::read_to_string(root.join(path)).ok();
        let places = topology::places(&affinity::allowed(), read);
        // This count is lowered to a control group's quota.
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        Self::plan(threads, &places, usable, |cpu| {
            lock(&root.join(format!("cpu/cpu{cpu}")))
        })
    }

    /// `usable` is how many CPUs' worth of time the process gets, and `lock` claims a CPU.
    ///
    /// A thread is pinned to one CPU only if the pool has all the places to itself. A pool that has
    /// at least half of them is spread over the nodes, within which the system still moves threads
    /// out of each other's way. A smaller one is left alone, since it may be best on a single node.
    pub fn plan(
        threads: usize,
        places: &[Place],
        usable: usize,
        lock: impl Fn(usize) -> Option<File>,
    ) -> Self {
        let is_large = (places.len().div_ceil(2)..=places.len()).contains(&threads);
        if threads < 2 || !is_large || usable < places.len() {
            return Self::default();
        }
        let nodes = places.chunk_by(|a, b| a.node == b.node).count();
        if threads == places.len()
            && let Some(locks) = places.iter().map(|place| lock(place.cpu)).collect()
        {
            return Self {
                seats: places.iter().map(|place| vec![place.cpu]).collect(),
                nodes,
                _locks: locks,
            };
        }
        if nodes == 1 {
            return Self::default();
        }
        let cpus_of_node = |thread: usize| {
            let node = places[thread * places.len() / threads].node;
            let on_node = places.iter().filter(|place| place.node == node);
            on_node.map(|place| place.cpu).collect()
        };
        Self {
            seats: (0..threads).map(cpus_of_node).collect(),
            nodes,
            _locks: Vec::new(),
        }
    }

    /// The CPUs that a thread is held to, if it is held to any.
    pub fn seat(&self, thread: usize) -> Option<&[usize]> {
        self.seats.get(thread).map(Vec::as_slice)
    }
}

/// Takes an advisory lock, which ends with the file or the process. It needs only the right to read.
pub fn lock(path: &Path) -> Option<File> {
    let file = File::open(path).ok()?;
    file.try_lock().ok()?;
    Some(file)
}

#[cfg(target_os = "linux")]
pub mod affinity {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// The CPUs that the calling thread may run on. It is empty if they are not known.
    pub fn allowed() -> Vec<usize> {
        let Ok(set) = sched_getaffinity(None) else {
            return Vec::new();
        };
        (0..CpuSet::MAX_CPU)
            .filter(|&cpu| set.is_set(cpu))
            .collect()
    }

    /// Holds the calling thread to these CPUs. Where that is not permitted, it runs as before.
    pub fn hold_to(cpus: &[usize]) {
        let mut set = CpuSet::new();
        for &cpu in cpus {
            set.set(cpu);
        }
        if let Err(error) = sched_setaffinity(None, &set) {
            tracing::debug!("a thread could not be pinned: {error}");
        }
    }
}

/// Other systems place every thread themselves.
#[cfg(not(target_os = "linux"))]
pub mod affinity {
    pub fn allowed() -> Vec<usize> {
        Vec::new()
    }

    pub fn hold_to(_cpus: &[usize]) {}
}
