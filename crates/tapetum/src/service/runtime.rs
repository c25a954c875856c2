//! The threads on which requests are prepared and their replies are sent.

use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::error::{Error, Kind, Result};

/// Schemas and templates are compiled by recursion, so a thread that prepares requests needs this much. A stack takes
/// memory only as far as it is used.
const STACK_BYTES: usize = 64 << 20;
/// A model's own files are read with as much stack as a program's main thread has.
const LOADING_STACK_BYTES: usize = 8 << 20;
/// How long a runtime that is dropped waits for its threads to let go of the models.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(1);

/// The model has the cores. These threads only move bytes, and slower work goes to blocking threads beside them.
pub fn new_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = Builder::new_multi_thread();
    if let Some(addresses) = tapetum_engine::addresses_for_stacks() {
        builder.max_blocking_threads((addresses / STACK_BYTES).clamp(4, 512));
    }
    builder
        .worker_threads(2)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
}

/// Runs the part of a request that may block: to tokenize, fetch pictures or compile a format.
pub async fn prepare_on<T: Send + 'static>(
    handle: &Handle,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let prepared = handle.spawn_blocking(work).await;
    prepared.map_err(|_| Error::new(Kind::Internal, "preparing the request failed"))
}

/// Loads a model on a thread of its own. Under `ulimit -v` there are few threads that prepare requests, and loads that
/// wait for room would hold those that a busy model needs to become idle.
pub async fn load_apart<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new()
        .name("loader".to_owned())
        .stack_size(LOADING_STACK_BYTES);
    thread
        .spawn(move || drop(sender.send(work())))
        .map_err(|error| {
            let message = format!("no thread could be started to load the model: {error}");
            Error::new(Kind::Unavailable, message)
        })?;
    let failed = |_| Error::new(Kind::Internal, "loading the model failed");
    outcome.await.map_err(failed)
}

/// A runtime for a library's caller, who may be inside a runtime of its own.
pub struct OwnRuntime {
    handle: Handle,
    /// It is `None` only while it is dropped.
    runtime: Option<tokio::runtime::Runtime>,
}

impl OwnRuntime {
    pub fn new() -> std::io::Result<Self> {
        let runtime = new_runtime()?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for OwnRuntime {
    /// Tokio forbids dropping one runtime on a thread of another.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            let _ = std::thread::spawn(|| runtime.shutdown_timeout(SHUTDOWN_WAIT)).join();
        }
    }
}
