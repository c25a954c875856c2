//! Sends the log and messages to stderr, so that stdout holds only answers.
//!
//! Nothing here fails or blocks when stderr does, as `eprintln!` would.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::panic::PanicHookInfo;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use super::streams::Stderr;
use crate::config::Config;

/// Whether the log is JSON, one object a line.
static JSON: AtomicBool = AtomicBool::new(false);

/// Writes to stderr as it is, with no line end.
pub fn show(text: &str) {
    let _ = Stderr.write_all(text.as_bytes());
}

/// Shows the user a line, at any log level. A log that is JSON stays JSON.
pub fn note(message: impl Display) {
    if JSON.load(Relaxed) {
        tracing::warn!("{message}")
    } else {
        show(&without_control_characters(&format!("{message}\n")))
    }
}

pub fn report_error(error: &anyhow::Error) {
    if JSON.load(Relaxed) {
        tracing::error!("{error:#}")
    } else {
        note(format_args!("error: {error:#}"))
    }
}

/// A picture can make a model say anything, a checkpoint's files reach errors, and a terminal obeys control characters.
pub fn without_control_characters(text: &str) -> String {
    let is_harmless =
        |character: &char| !character.is_control() || matches!(character, '\n' | '\t');
    text.chars().filter(is_harmless).collect()
}

/// Gives a slow reader a last moment to take what is left of the log.
pub fn finish() {
    let _ = Stderr.flush();
}

/// `RUST_LOG` overrides `level`. `notices` were gathered before there was a log.
pub fn start(level: LevelFilter, json: bool, notices: &[String]) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("error,tapetum={level}")));
    let logs = tracing_subscriber::fmt()
        // The subscriber would report its own errors with `eprintln!`.
        .log_internal_errors(false)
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
    for notice in notices {
        tracing::warn!("{notice}");
    }
}

impl Config {
    /// Starts the log as `--log-level` and `--json-output` say.
    pub fn start_log(&self, default_level: LevelFilter, notices: &[String]) {
        let level = self.server.log_level.unwrap_or(default_level);
        start(level, self.server.json_output, notices);
    }
}

/// A panic fails one request, but the standard hook would block that request for as long as stderr is not read.
fn report_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| std::panic::set_hook(Box::new(show_panic)));
}

fn show_panic(panic: &PanicHookInfo<'_>) {
    let thread = std::thread::current();
    let thread_name = thread.name().unwrap_or("<unnamed>");
    let mut message = format!("thread '{thread_name}' {panic}\n");
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        message += &backtrace.to_string();
    }
    show(&message);
}
