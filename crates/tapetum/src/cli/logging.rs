//! Logs go to stderr, so that stdout holds only answers. Nothing here fails or blocks when stderr does, as `eprintln!` would.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use super::streams::Stderr;

static JSON: AtomicBool = AtomicBool::new(false);

/// Writes to stderr as it is, with no line end.
pub fn show(text: &str) {
    let _ = Stderr.write_all(text.as_bytes());
}

/// A line for the user, at any log level. A log that is JSON stays JSON.
pub fn note(message: impl Display) {
    if JSON.load(Relaxed) {
        tracing::warn!("{message}")
    } else {
        show(&format!("{message}\n"))
    }
}

pub fn report_error(error: &anyhow::Error) {
    if JSON.load(Relaxed) {
        tracing::error!("{error:#}")
    } else {
        show(&format!("error: {error:#}\n"))
    }
}

/// Gives a slow reader a last moment to take what is left of the log.
pub fn finish() {
    let _ = Stderr.flush();
}

/// `RUST_LOG` overrides `level`. `notices` were gathered before there was a log.
pub fn start(level: LevelFilter, json: bool, notices: &[String]) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("error,tapetum={level}")));
    // The subscriber would report its own errors with `eprintln!`.
    let logs = tracing_subscriber::fmt().log_internal_errors(false);
    let logs = logs
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(|| Stderr);
    // A process may load several engines, and keeps the log of its first.
    let _ = if json {
        logs.json().flatten_event(true).try_init()
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).try_init()
    };
    JSON.store(json, Relaxed);
    report_panics();
    notices.iter().for_each(|notice| tracing::warn!("{notice}"));
}

/// A panic fails one request, but the standard hook would block that request for as long as stderr is not read.
fn report_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        std::panic::set_hook(Box::new(|panic| {
            let thread = std::thread::current();
            let backtrace = Backtrace::capture();
            let frames = if backtrace.status() == BacktraceStatus::Captured {
                backtrace.to_string()
            } else {
                String::new()
            };
            show(&format!(
                "thread '{}' {panic}\n{frames}",
                thread.name().unwrap_or("<unnamed>")
            ));
        }));
    });
}
