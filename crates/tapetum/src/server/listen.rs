//! Listens on a socket until a signal comes or the engine dies.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::serve::Listener;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;

use super::app::App;
use super::metrics::UPKEEP_INTERVAL;
use super::routes;
use super::settings::Settings;
use super::stall::StallGuard;
use super::tls::Tls;
use crate::service::{Models, new_runtime};

/// How long `/health` says 503 after an engine has died, before the process exits.
const UNHEALTHY_BEFORE_EXIT: Duration = Duration::from_secs(1);
/// How long a server that is stopping waits for clients to read answers that are complete.
const UNREAD_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn serve(settings: Settings, models: Models) -> Result<()> {
    let runtime = new_runtime()?;
    let result = runtime.block_on(run(settings, models));
    runtime.shutdown_background();
    result
}

async fn run(settings: Settings, models: Models) -> Result<()> {
    let Settings { host, port, .. } = &settings;
    let listener = TcpListener::bind((host.as_str(), *port)).await;
    let listener = listener.with_context(|| {
        format!("could not listen on {host}:{port}; choose another --host or --port")
    })?;
    let address = listener.local_addr()?;
    let app = Arc::new(App::new(settings, models, address.ip().is_loopback())?);
    let second_signal = async {
        signal().await;
        signal().await;
    };
    tokio::select! {
        () = accept(listener, &app) => Ok(()),
        failure = supervise(&app, address) => failure,
        () = second_signal => bail!("stopped before the running requests had finished"),
    }
}

/// Loads the model, and returns only once its engine has died.
async fn supervise(app: &App, address: SocketAddr) -> Result<()> {
    let service = Arc::clone(&app.service);
    tokio::task::spawn_blocking(move || service.start()).await??;
    let hint = if address.ip().is_loopback() {
        ", for this machine only (--host 0.0.0.0 opens it to others)"
    } else {
        ""
    };
    let scheme = if app.settings.tls.is_some() {
        "https"
    } else {
        "http"
    };
    tracing::info!("listening on {scheme}://{address}{hint}");
    while app.service.check_health().is_ok() {
        app.metrics.upkeep();
        tokio::time::sleep(UPKEEP_INTERVAL).await;
    }
    tokio::time::sleep(UNHEALTHY_BEFORE_EXIT).await;
    bail!("the engine has stopped")
}

/// Serves connections until a signal comes, and then until their requests have finished.
async fn accept(mut listener: TcpListener, app: &Arc<App>) {
    let router = routes::router(app);
    let connections = GracefulShutdown::new();
    let mut stop = std::pin::pin!(signal());
    loop {
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        // A token is a small write, which must not wait for the next.
        let _ = stream.set_nodelay(true);
        let connection = Connection {
            router: router.clone(),
            watcher: connections.watcher(),
            timeout: app.settings.limits.body_timeout,
        };
        let stream = StallGuard::new(stream, connection.timeout);
        match &app.settings.tls {
            Some(tls) => tokio::spawn(connection.serve_https(stream, tls.clone())),
            None => tokio::spawn(connection.serve(stream)),
        };
    }
    drop(listener);
    tracing::info!("finishing the running requests; signal again to stop at once");
    tokio::select! {
        () = connections.shutdown() => {}
        () = stay_idle(app) => {
            tracing::warn!("closing the connections of clients that have not read their answers");
        }
    }
}

struct Connection {
    router: Router,
    watcher: Watcher,
    /// The time for the handshake, for each request's headers, and for the client to read more of a reply.
    timeout: Duration,
}

impl Connection {
    /// A connection that fails concerns only its client, so its error is dropped.
    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let service = TowerToHyperService::new(self.router);
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.timeout)
            .serve_connection(TokioIo::new(stream), service);
        let _ = self.watcher.watch(connection).await;
    }

    async fn serve_https(self, stream: StallGuard, tls: Tls) {
        match tokio::time::timeout(self.timeout, tls.accept(stream)).await {
            Ok(Ok(stream)) => self.serve(stream).await,
            Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
            Err(_) => tracing::debug!("a TLS handshake took too long"),
        }
    }
}

/// Returns once the service has had no work for as long as clients may take to read.
async fn stay_idle(app: &App) {
    let mut last_busy = Instant::now();
    while last_busy.elapsed() < UNREAD_ANSWER_TIMEOUT {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        if app.service.is_busy() || !app.lobby.is_empty() {
            last_busy = Instant::now();
        }
    }
}

/// Waits for SIGTERM or Ctrl-C.
async fn signal() {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        if let Ok(mut terminate) = signal(SignalKind::terminate()) {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = tokio::signal::ctrl_c() => {}
            }
            return;
        }
    }
    let _ = tokio::signal::ctrl_c().await;
}
