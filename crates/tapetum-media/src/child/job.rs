//! The child's side: it takes on its limits, runs its job, and watches the clock and its parent.

use std::os::fd::AsFd;
use std::os::unix::process::parent_id;
use std::process::exit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, panic, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use crate::decode::failure::decoder_failed;
use crate::error::Error;

/// A process that starts with this variable is a child. It holds an [`Assignment`] in JSON.
pub const ASSIGNMENT_VARIABLE: &str = "TAPETUM_CHILD_JOB";
/// The exit status of a child that has run out of time.
pub const TOO_SLOW: i32 = 124;
const FAILED: i32 = 1;
/// The AV1 decoder keeps large tables on its stack.
pub const STACK_BYTES: usize = 16 << 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// Linux counts CPU time in these units in /proc, whatever its own timer's rate is.
const TICKS_A_SECOND: u64 = 100;

/// The CPU time that the job may take from one message to the next.
static ALLOWED_SECONDS: AtomicU64 = AtomicU64::new(0);
static MESSAGE_COUNT: AtomicU64 = AtomicU64::new(0);

/// Work that a child can do. Each job is listed in `jobs.rs`.
#[derive(Clone, Copy)]
pub struct Job {
    pub name: &'static str,
    pub run: fn(&mut Parent) -> Result<(), Error>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The CPU time from one message to the next, so that a busy machine fails no file.
    pub seconds: u64,
    /// The address space that the job may add to that of the idle program.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub job: String,
    pub limits: Limits,
    pub parent_id: u32,
}

/// A job's way to its parent. Both directions fail once the parent no longer listens.
pub struct Parent {
    channel: Channel,
}

impl Parent {
    pub fn send(&mut self, value: &impl Serialize, bytes: &[u8]) -> Result<(), Error> {
        MESSAGE_COUNT.fetch_add(1, Relaxed);
        let sent = self.channel.send(Ok(value), bytes);
        sent.map_err(|_| decoder_failed())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>), Error> {
        let message = self.channel.receive().map_err(|_| decoder_failed())?;
        MESSAGE_COUNT.fetch_add(1, Relaxed);
        message
    }

    /// Replaces [`Limits::seconds`] for the rest of the job.
    pub fn allow_seconds(&mut self, seconds: u64) {
        ALLOWED_SECONDS.store(seconds, Relaxed);
    }
}

/// Runs the assigned job and ends the process, if this process is a child.
pub fn serve_if_child(jobs: &[&'static Job]) {
    let Ok(assignment) = std::env::var(ASSIGNMENT_VARIABLE) else {
        return;
    };
    exit(serve(jobs, &assignment).unwrap_or(FAILED));
}

fn serve(jobs: &[&'static Job], assignment: &str) -> Option<i32> {
    let assignment: Assignment = serde_json::from_str(assignment).ok()?;
    let job = *jobs.iter().find(|job| job.name == assignment.job)?;
    let limits = assignment.limits;
    // A panic behind a C interface would abort, which the parent takes for a lack of memory.
    panic::set_hook(Box::new(|_| exit(FAILED)));
    // These are courtesies: a name for `top`, and the first place when the machine is out of memory.
    let _ = fs::write("/proc/self/comm", format!("tapetum-{}", job.name));
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    lower(Resource::Core, 0)?;
    let idle_bytes = Usage::read()?.address_space + STACK_BYTES as u64;
    lower(Resource::As, idle_bytes.saturating_add(limits.bytes))?;
    ALLOWED_SECONDS.store(limits.seconds, Relaxed);

    let socket = io::stdin().as_fd().try_clone_to_owned().ok()?;
    let channel = Channel::new(socket.into(), limits.bytes);
    let worker = thread::Builder::new().stack_size(STACK_BYTES);
    let work_and_exit = move || {
        work(job, channel);
        exit(0)
    };
    worker.spawn(work_and_exit).ok()?;
    watch(assignment.parent_id)
}

/// Lowers a limit for good. One that is lower already, as under `ulimit -v`, stays.
fn lower(resource: Resource, limit: u64) -> Option<()> {
    let limit = limit.min(getrlimit(resource).current.unwrap_or(u64::MAX));
    let both = Rlimit {
        current: Some(limit),
        maximum: Some(limit),
    };
    setrlimit(resource, both).ok()
}

pub fn work(job: &Job, channel: Channel) {
    let mut parent = Parent { channel };
    // The first message tells the parent that the program has become a child.
    let outcome = parent.send(&(), &[]).and_then(|()| (job.run)(&mut parent));
    if outcome.is_err() {
        let _ = parent.channel.send(outcome, &[]);
    }
}

/// Returns the exit status once the job is too slow or the parent has died. The kernel's own signal
/// for a parent's death would also come when the thread that started the child ends.
fn watch(parent: u32) -> Option<i32> {
    let mut seen_messages = 0;
    let mut ticks_at_message = 0;
    while parent_id() == parent {
        thread::sleep(WATCH_INTERVAL);
        let ticks = Usage::read()?.cpu_ticks;
        let messages = MESSAGE_COUNT.load(Relaxed);
        if messages != seen_messages {
            seen_messages = messages;
            ticks_at_message = ticks;
        }
        if (ticks - ticks_at_message) / TICKS_A_SECOND >= ALLOWED_SECONDS.load(Relaxed) {
            return Some(TOO_SLOW);
        }
    }
    Some(FAILED)
}

struct Usage {
    cpu_ticks: u64,
    address_space: u64,
}

impl Usage {
    fn read() -> Option<Self> {
        let status = fs::read_to_string("/proc/self/stat").ok()?;
        // The fields are numbered as in proc(5). The second is a name in brackets.
        let (_, from_third) = status.rsplit_once(") ")?;
        let field = |number: usize| from_third.split(' ').nth(number - 3)?.parse::<u64>().ok();
        Some(Self {
            cpu_ticks: field(14)? + field(15)?,
            address_space: field(23)?,
        })
    }
}
