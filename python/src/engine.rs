//! A loaded model, and the tasks that await its answers for Python.

use std::slice;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tapetum::internal::{
    self, Admission, Error, Generation, Kind, LocalService, Result, Service, prepare_on,
};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::pooling::{self, Pooled};
use crate::queue::Queue;
use crate::request::{Request, Submitted};
use crate::update::{AnswerPart, Prefill, Prompt, Update};
use crate::wait::in_background;

/// A request takes a thread while its prompt is built, so only this many of each kind are prepared
/// at once.
const MAX_PREPARING: usize = 16;

#[pyclass(frozen, module = "tapetum._native")]
pub struct Engine {
    /// It is `None` after a shutdown.
    local: Mutex<Option<LocalService>>,
    preparing: Arc<Semaphore>,
    /// Requests that may download have permits of their own, so that a slow host holds up no others.
    preparing_with_urls: Arc<Semaphore>,
}

impl Engine {
    fn lock(&self) -> MutexGuard<'_, Option<LocalService>> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn service_and_runtime(&self) -> PyResult<(Arc<Service>, Handle)> {
        match &*self.lock() {
            Some(local) => Ok((Arc::clone(local.service()), local.runtime().clone())),
            None => Err(PyRuntimeError::new_err("the engine has been shut down")),
        }
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, flags: Vec<String>) -> PyResult<Self> {
        let local = in_background(py, move || internal::start_service(flags, true))?;
        Ok(Self {
            local: Mutex::new(Some(local)),
            preparing: Arc::new(Semaphore::new(MAX_PREPARING)),
            preparing_with_urls: Arc::new(Semaphore::new(MAX_PREPARING)),
        })
    }

    fn submit(
        &self,
        request: &Bound<'_, PyAny>,
        queue: &Queue,
        key: u64,
        streams: bool,
    ) -> PyResult<Submission> {
        let (service, runtime) = self.service_and_runtime()?;
        let request = Request::extract(request, &service.settings.limits)?;
        let permits = if request.may_download() {
            Arc::clone(&self.preparing_with_urls)
        } else {
            Arc::clone(&self.preparing)
        };
        let mut reporter = Reporter {
            queue: queue.clone(),
            key,
            submitted: Instant::now(),
            pending: Update::default(),
        };
        let task = runtime.spawn(async move {
            let outcome = run(&service, request, permits, streams, &mut reporter).await;
            if let Err(error) = outcome {
                reporter.fail(error);
            }
        });
        Ok(Submission(task.abort_handle()))
    }

    fn shutdown(&self, py: Python<'_>) {
        let local = self.lock().take();
        py.detach(|| drop(local));
    }
}

/// Dropping it cancels the request.
#[pyclass(frozen, module = "tapetum._native")]
pub struct Submission(AbortHandle);

#[pymethods]
impl Submission {
    fn cancel(&self) {
        self.0.abort();
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Sends one request's updates. It sends the last when it is dropped, so Python gets one however
/// the task ends: with answers, an error, a cancellation, a shutdown or a panic.
struct Reporter {
    queue: Queue,
    key: u64,
    submitted: Instant,
    /// What has happened since the last update.
    pending: Update,
}

impl Reporter {
    fn fail(&mut self, error: Error) {
        self.pending.error = Some(error);
    }

    fn send(&mut self) {
        let mut update = std::mem::take(&mut self.pending);
        update.key = self.key;
        update.seconds = self.submitted.elapsed().as_secs_f64();
        self.queue.send(update);
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(Error::new(Kind::Internal, "tapetum has panicked"));
        }
        self.pending.is_last = true;
        self.send();
    }
}

async fn run(
    service: &Arc<Service>,
    request: Request,
    permits: Arc<Semaphore>,
    streams: bool,
    reporter: &mut Reporter,
) -> Result<()> {
    if request.pools {
        let pooling = prepare(service, permits, request, pooling::submit).await?;
        reporter.pending.pooled = Some(Pooled::of(&pooling.collect().await?));
        return Ok(());
    }
    let submitted = prepare(service, permits, request, Request::submit).await?;
    answer(submitted, streams, reporter).await
}

async fn prepare<T: Send + 'static>(
    service: &Arc<Service>,
    permits: Arc<Semaphore>,
    request: Request,
    submit: fn(Request, &Admission) -> Result<T>,
) -> Result<T> {
    let (admission, _waiting) = Admission::new(service)?;
    let permit = permits.acquire_owned().await;
    let work = move || {
        let _permit = permit;
        submit(request, &admission)
    };
    prepare_on(&Handle::current(), work).await?
}

async fn answer(submitted: Submitted, streams: bool, reporter: &mut Reporter) -> Result<()> {
    let mut generation = submitted.generation;
    reporter.pending.prompt = Some(Prompt::of(&generation));
    generation.begin().await?;
    reporter.pending.prefill = Some(Prefill::of(&generation));

    if streams && !submitted.picks_best {
        return stream_tokens(&mut generation, reporter).await;
    }
    for (index, choice) in generation.collect().await?.iter().enumerate() {
        let whole = AnswerPart::of(&mut generation, index, &choice.tokens);
        reporter.pending.answers.push(whole);
    }
    Ok(())
}

async fn stream_tokens(generation: &mut Generation, reporter: &mut Reporter) -> Result<()> {
    while let Some(token) = generation.next().await? {
        let part = AnswerPart::of(generation, token.choice, slice::from_ref(&token));
        reporter.pending.answers.push(part);
        // The final token goes with the last update.
        if !generation.is_finished() {
            reporter.send();
        }
    }
    Ok(())
}
