//! The server's routes in this process, with no socket. Batches and Python go through here, so their
//! prompts, tokens and errors are the server's.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use futures_util::StreamExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::app::App;
use super::routes;
use super::settings::Settings;
use crate::field::Field;
use crate::service::{Attachments, Models, Served};

pub struct Embedded {
    app: Arc<App>,
    router: Router,
    runtime: Option<Runtime>,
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
    parts: Mutex<mpsc::Receiver<Part>>,
    task: tokio::task::AbortHandle,
}

impl Embedded {
    pub fn new(settings: Settings, models: Models) -> Result<Self> {
        // A caller that listens on other interfaces leaves `Host` out.
        let app = Arc::new(App::new(settings, models, true)?);
        app.service.start()?;
        let (router, runtime) = (routes::router(&app), super::runtime()?);
        let upkept = Arc::clone(&app);
        runtime.spawn(async move {
            loop {
                tokio::time::sleep(super::UPKEEP_INTERVAL).await;
                upkept.metrics.upkeep();
            }
        });
        Ok(Self {
            app,
            router,
            runtime: Some(runtime),
        })
    }

    pub fn models(&self) -> &Models {
        &self.app.service.models
    }

    /// The model that answers a request with this `model` field. May block while it loads.
    pub fn model(&self, name: Option<&str>) -> Option<Arc<Served>> {
        self.app
            .model(&Field::root(&name.into()), self.app.settings.dialect)
            .ok()
    }

    /// Returns at once. In the body, the picture URL `attachment:N` means `pictures[N]`.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(String, String)],
        body: Vec<u8>,
        pictures: Vec<Vec<u8>>,
    ) -> Result<Reply> {
        let request = headers
            .iter()
            .fold(Request::builder(), |request, (name, value)| {
                request.header(name, value)
            });
        let request = request
            .method(method)
            .uri(path)
            .extension(Attachments(pictures.into()))
            .body(Body::from(body))?;
        let (response, (sender, parts)) = (
            TowerToHyperService::new(self.router.clone()).call(request),
            mpsc::channel(),
        );
        let task = self
            .runtime
            .as_ref()
            .context("the engine is closed")?
            .spawn(async move {
                let Ok(response) = response.await;
                let headers = response.headers().iter().map(|(name, value)| {
                    (
                        name.to_string(),
                        String::from_utf8_lossy(value.as_bytes()).into(),
                    )
                });
                let _ = sender.send(Part::Head(response.status().as_u16(), headers.collect()));
                let mut body = response.into_body().into_data_stream();
                while let Some(Ok(bytes)) = body.next().await {
                    let _ = sender.send(Part::Body(bytes));
                }
            });
        Ok(Reply {
            parts: Mutex::new(parts),
            task: task.abort_handle(),
        })
    }

    pub fn post(&self, path: &str, body: &Value, pictures: Vec<Vec<u8>>) -> Result<Reply> {
        self.request("POST", path, &[], body.to_string().into(), pictures)
    }
}

impl Drop for Embedded {
    /// Waits until the model is freed. A runtime may not be dropped within another, which the caller may be in.
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        let _ = std::thread::spawn(|| {
            runtime.map(|runtime| runtime.shutdown_timeout(Duration::from_secs(1)))
        })
        .join();
    }
}

impl Reply {
    /// `None` if nothing has come in that time.
    pub fn next_within(&self, patience: Duration) -> Option<Part> {
        match self
            .parts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .recv_timeout(patience)
        {
            Err(RecvTimeoutError::Timeout) => None,
            received => Some(received.unwrap_or(Part::End)),
        }
    }

    pub fn next(&self) -> Part {
        self.parts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .recv()
            .unwrap_or(Part::End)
    }

    pub fn status(&self) -> Result<u16> {
        if let Part::Head(status, _) = self.next() {
            Ok(status)
        } else {
            anyhow::bail!("the engine has stopped")
        }
    }

    /// Waits for the rest of the body.
    pub fn json(&self) -> Result<Value> {
        let parts = std::iter::from_fn(|| {
            if let Part::Body(bytes) = self.next() {
                Some(bytes)
            } else {
                None
            }
        });
        serde_json::from_slice(&parts.collect::<Vec<_>>().concat())
            .context("the engine has stopped")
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
