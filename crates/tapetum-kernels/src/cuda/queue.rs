//! One thread for each card, which alone talks to it. So launches overlap with the engine's own
//! work, and no rank can hold up another's part of an all-reduce.

use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::executor::{Executor, Setup};
use super::libraries::Address;
use super::membership::Failure;
use super::stream::DownloadId;
use crate::Error;

/// How often a thread that waits looks for a failure.
const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// After a failure, a card's thread that takes longer than this to end is left behind.
const LAST_WAIT: Duration = Duration::from_secs(2);

type Task = Box<dyn FnOnce(&mut Executor) + Send>;

/// The loop of a card's thread. A card that has other ranks polls for faults while it is idle.
fn serve(mut executor: Executor, inbox: &mpsc::Receiver<Task>, is_alone: bool) {
    let period = if is_alone {
        Duration::MAX
    } else {
        WATCH_PERIOD
    };
    loop {
        match inbox.recv_timeout(period) {
            Ok(task) => task(&mut executor),
            Err(RecvTimeoutError::Timeout) => executor.look_for_faults(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// The handle through which other threads give a card work.
pub struct Queue {
    tasks: Option<mpsc::Sender<Task>>,
    thread: Option<JoinHandle<()>>,
    failure: Failure,
}

impl Queue {
    pub fn start(setup: Setup) -> Result<Arc<Self>, Error> {
        let (tasks, inbox) = mpsc::channel::<Task>();
        // The thread sends an error if it cannot start, and otherwise drops its sender.
        let (report, started) = mpsc::channel();
        let failure = setup.membership.failure.clone();
        let is_alone = setup.membership.group.is_none();
        let builder = std::thread::Builder::new().name(format!("cuda-{}", setup.device));
        let thread = builder.spawn(move || match Executor::new(setup) {
            Ok(executor) => {
                drop(report);
                serve(executor, &inbox, is_alone);
            }
            Err(error) => drop(report.send(error)),
        });
        let thread =
            thread.map_err(|error| Error::Device(format!("could not start a thread: {error}")))?;
        let queue = Self {
            tasks: Some(tasks),
            thread: Some(thread),
            failure,
        };
        if let Ok(error) = started.recv() {
            return Err(error);
        }
        Ok(Arc::new(queue))
    }

    /// If the thread has stopped, the task is dropped.
    fn push(&self, task: Task) {
        if let Some(tasks) = &self.tasks {
            let _ = tasks.send(task);
        }
    }

    /// Queues work without waiting for it. A failure shows in the next [`Queue::call`].
    pub fn send(&self, work: impl FnOnce(&mut Executor) -> Result<(), Error> + Send + 'static) {
        let task = |executor: &mut Executor| {
            if let Err(error) = executor.attempt(work) {
                executor.fail(&error);
            }
        };
        self.push(Box::new(task));
    }

    /// Queues work and waits for its result. It stops waiting once any card has failed, since this
    /// one's thread may then be stuck inside the driver.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Executor) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, result) = mpsc::channel();
        let task = move |executor: &mut Executor| drop(reply.send(executor.attempt(work)));
        self.push(Box::new(task));
        loop {
            match result.recv_timeout(WATCH_PERIOD) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => self.failure.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::Device("the card's thread has stopped".to_owned()));
                }
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.tasks = None;
        let Some(thread) = self.thread.take() else {
            return;
        };
        let since = Instant::now();
        while !thread.is_finished() {
            if self.failure.check().is_err() && since.elapsed() > LAST_WAIT {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = thread.join();
    }
}

/// A copy to the host that has its place in the card's order of work.
pub struct Download {
    queue: Arc<Queue>,
    /// The card's thread sets this, unless the card has failed.
    id: Arc<OnceLock<DownloadId>>,
}

impl Download {
    pub fn start(queue: &Arc<Queue>, from: Address, bytes: usize) -> Self {
        let download = Self {
            queue: Arc::clone(queue),
            id: Arc::default(),
        };
        let id = Arc::clone(&download.id);
        queue.send(move |executor| {
            let started = executor.start_download(from, bytes)?;
            id.get_or_init(|| started);
            Ok(())
        });
        download
    }

    /// Waits for the words. Panics if a card has failed, which ends the engine.
    pub fn wait(self) -> Vec<u32> {
        let id = Arc::clone(&self.id);
        let finish = move |executor: &mut Executor| {
            executor.finish_download(*id.get().expect("it was started first"))
        };
        self.queue
            .call(finish)
            .unwrap_or_else(|error| panic!("{error}"))
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let id = Arc::clone(&self.id);
        self.queue.send(move |executor| {
            executor.release_download(*id.get().expect("it was started first"));
            Ok(())
        });
    }
}
