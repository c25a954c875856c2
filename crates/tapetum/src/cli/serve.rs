//! `tapetum serve`, and the same service for callers in this process.

use anyhow::Result;
use tracing::level_filters::LevelFilter;

use super::streams::reserve_closed_streams;
use crate::config::Config;
use crate::server::{self, Embedded};
use crate::service::LocalService;

pub fn serve(config: &Config, notices: &[String]) -> Result<()> {
    config.start_log(LevelFilter::INFO, notices);
    let (settings, models) = config.configure(false)?;
    server::serve(settings, models)
}

/// Reads the flags of `serve`. With `logs`, it also starts the log of warnings.
fn read_flags(flags: Vec<String>, logs: bool) -> Result<Config> {
    let (config, notices) = Config::from_flags(flags)?;
    if logs {
        reserve_closed_streams();
        config.start_log(LevelFilter::WARN, &notices);
    }
    Ok(config)
}

/// Loads a model for the user's own requests, given the flags of `serve`.
pub fn start_service(flags: Vec<String>, logs: bool) -> Result<LocalService> {
    let (settings, models) = read_flags(flags, logs)?.configure(true)?;
    LocalService::start(settings.service, models)
}

/// Loads a model and puts the server's routes in front of it. With `trusted`, the requests are the user's own.
pub fn embed(flags: Vec<String>, trusted: bool, logs: bool) -> Result<Embedded> {
    let (settings, models) = read_flags(flags, logs)?.configure(trusted)?;
    Embedded::new(settings, models)
}
