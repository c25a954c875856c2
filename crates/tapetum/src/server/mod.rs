//! The HTTP server. Each dialect only translates to and from the service's types.

mod access;
mod app;
mod call;
mod embedded;
mod error;
mod events;
mod guards;
mod metrics;
mod openai;
mod openapi;
mod pictures;
mod playground;
mod routes;
mod settings;
mod shrinking;
mod tgi;
mod unsupported;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use axum::serve::Listener;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

pub use self::access::Access;
use self::app::App;
pub use self::embedded::{Embedded, Part, Reply};
pub use self::pictures::read_layout_options;
pub use self::settings::{Dialect, Limits, Settings};
use crate::service::{Models, STACK_BYTES};

/// How long `/health` says 503 after an engine has died, before the process exits.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long a server that is stopping waits for clients to read answers that are complete.
const LAST_READ: Duration = Duration::from_secs(5);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);

/// The model has the cores. This runtime only moves bytes, and slower work goes to its blocking threads.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
}

pub fn serve(settings: Settings, models: Models) -> Result<()> {
    let runtime = runtime()?;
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
    let server = accept(listener, routes::router(&app), &app);

    let supervise = async {
        let service = Arc::clone(&app.service);
        tokio::task::spawn_blocking(move || service.start()).await??;
        let hint = if address.ip().is_loopback() {
            ", for this machine only (--host 0.0.0.0 opens it to others)"
        } else {
            ""
        };
        tracing::info!("listening on http://{address}{hint}");
        while app.service.check_health().is_ok() {
            app.metrics.upkeep();
            tokio::time::sleep(UPKEEP_INTERVAL).await;
        }
        tokio::time::sleep(LAST_WORDS).await;
        bail!("the engine has stopped")
    };
    let twice = async {
        signal().await;
        signal().await;
    };
    tokio::select! {
        () = server => Ok(()),
        failed = supervise => failed,
        () = twice => bail!("stopped before the running requests had finished"),
    }
}

/// Serves connections until a signal comes, and then until their requests have finished.
async fn accept(mut listener: TcpListener, router: axum::Router, app: &App) {
    let (connections, mut http) = (
        GracefulShutdown::new(),
        hyper::server::conn::http1::Builder::new(),
    );
    http.timer(TokioTimer::new())
        .header_read_timeout(app.settings.limits.body_timeout);
    let mut stop = std::pin::pin!(signal());
    loop {
        let (stream, _) = tokio::select! { accepted = Listener::accept(&mut listener) => accepted, () = &mut stop => break };
        // A token is a small write, which must not wait for the next.
        let _ = stream.set_nodelay(true);
        tokio::spawn(connections.watch(http.serve_connection(
            TokioIo::new(stream),
            TowerToHyperService::new(router.clone()),
        )));
    }
    drop(listener);
    tracing::info!("finishing the running requests; signal again to stop at once");
    let unread = async {
        let mut last_busy = Instant::now();
        while last_busy.elapsed() < LAST_READ {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            if app.service.is_busy() {
                last_busy = Instant::now();
            }
        }
        tracing::warn!("closing the connections of clients that have not read their answers");
    };
    tokio::select! { () = connections.shutdown() => {}, () = unread => {} }
}

/// SIGTERM or Ctrl-C.
async fn signal() {
    #[cfg(unix)]
    if let Ok(mut terminate) =
        tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())
    {
        return tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} };
    }
    let _ = tokio::signal::ctrl_c().await;
}
