//! The server's routes in this process, with no socket. Ray Serve and files of batch requests go through here, since
//! what they carry is HTTP's own requests.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::response::Response;
use futures_util::StreamExt;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;

use super::app::App;
use super::metrics::UPKEEP_INTERVAL;
use super::routes;
use super::settings::Settings;
use crate::service::{Models, OwnRuntime};

/// Dropping it waits until the model is freed.
pub struct Embedded {
    app: Arc<App>,
    router: Router,
    runtime: OwnRuntime,
}

pub enum Part {
    /// The status and the headers.
    Head(u16, Vec<(String, String)>),
    Body(Bytes),
    /// Also what a cancelled reply gives.
    End,
}

/// Dropping it cancels the work.
pub struct Reply {
    parts: Mutex<Receiver<Part>>,
    task: tokio::task::AbortHandle,
}

/// Whoever has dropped the receiver has also aborted this task, so a failure to send needs no handling.
async fn forward(response: Response, sender: Sender<Part>) {
    let mut headers = Vec::new();
    for (name, value) in response.headers() {
        let value = String::from_utf8_lossy(value.as_bytes());
        headers.push((name.to_string(), value.into_owned()));
    }
    let _ = sender.send(Part::Head(response.status().as_u16(), headers));
    let mut body = response.into_body().into_data_stream();
    while let Some(Ok(bytes)) = body.next().await {
        let _ = sender.send(Part::Body(bytes));
    }
}

impl Embedded {
    pub fn new(settings: Settings, models: Models) -> Result<Self> {
        // A caller that listens on other interfaces leaves `Host` out.
        let app = Arc::new(App::new(settings, models, true)?);
        app.service.start()?;
        let runtime = OwnRuntime::new()?;
        let metrics = app.metrics.clone();
        runtime.handle().spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                metrics.upkeep();
            }
        });
        Ok(Self {
            router: routes::router(&app),
            app,
            runtime,
        })
    }

    pub fn models(&self) -> &Models {
        &self.app.service.models
    }

    /// Returns at once.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(String, String)],
        body: Vec<u8>,
    ) -> Result<Reply> {
        let mut request = Request::builder().method(method).uri(path);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.body(Body::from(body))?;
        let response = TowerToHyperService::new(self.router.clone()).call(request);
        let (sender, parts) = mpsc::channel();
        let task = self.runtime.handle().spawn(async move {
            let Ok(response) = response.await;
            forward(response, sender).await;
        });
        Ok(Reply {
            parts: Mutex::new(parts),
            task: task.abort_handle(),
        })
    }
}

impl Reply {
    fn parts(&self) -> MutexGuard<'_, Receiver<Part>> {
        self.parts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if nothing has come in that time.
    pub fn next_within(&self, timeout: Duration) -> Option<Part> {
        match self.parts().recv_timeout(timeout) {
            Ok(part) => Some(part),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Part::End),
        }
    }

    /// Waits for the status and the whole body. Returns `None` if the reply is cancelled before its status.
    pub fn wait(self) -> Option<(u16, Vec<u8>)> {
        let parts = self.parts();
        let Ok(Part::Head(status, _)) = parts.recv() else {
            return None;
        };
        let mut body = Vec::new();
        while let Ok(Part::Body(bytes)) = parts.recv() {
            body.extend_from_slice(&bytes);
        }
        Some((status, body))
    }

    pub fn cancel(&self) {
        self.task.abort();
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.cancel();
    }
}
