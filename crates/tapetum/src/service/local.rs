//! A service for callers in this process: the commands, the Rust API and Python.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::admission::Admission;
use super::error::Result;
use super::generation::Generation;
use super::instance::Service;
use super::models::Models;
use super::pooling::Pooling;
use super::request::Request;
use super::runtime::{OwnRuntime, prepare_on};
use super::settings::Settings;

/// Dropping it cancels what has been spawned on it, and frees the models that nothing else holds.
pub struct LocalService {
    service: Arc<Service>,
    runtime: OwnRuntime,
}

impl LocalService {
    /// Blocks while the first model loads.
    pub fn start(settings: Settings, models: Models) -> anyhow::Result<Self> {
        let service = Service::new(settings, models);
        service.start()?;
        Ok(Self {
            service,
            runtime: OwnRuntime::new()?,
        })
    }

    pub fn service(&self) -> &Arc<Service> {
        &self.service
    }

    /// For tasks that wait for answers, so that none needs a thread of its own.
    pub fn runtime(&self) -> &Handle {
        self.runtime.handle()
    }

    /// The future is ready once the engine has the request. Any executor may poll it, and dropping it cancels the
    /// request.
    pub fn submit(&self, request: Request) -> impl Future<Output = Result<Generation>> + use<> {
        let service = Arc::clone(&self.service);
        let runtime = self.runtime().clone();
        async move {
            let (admission, _waiting) = Admission::new(&service)?;
            prepare_on(&runtime, move || admission.submit(request)).await?
        }
    }

    /// Like [`LocalService::submit`], for a call to a pooling model. `call` runs on a thread where it may block.
    pub fn pool<F>(&self, call: F) -> impl Future<Output = Result<Pooling>> + use<F>
    where
        F: FnOnce(&Admission) -> Result<Pooling> + Send + 'static,
    {
        let service = Arc::clone(&self.service);
        let runtime = self.runtime().clone();
        async move {
            let (admission, _waiting) = Admission::new(&service)?;
            prepare_on(&runtime, move || call(&admission)).await?
        }
    }
}

/// Blocks this thread on a future of the service. Tokio would otherwise make the future yield to a runtime that this
/// thread may be a part of.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    futures_executor::block_on(tokio::task::unconstrained(work))
}
