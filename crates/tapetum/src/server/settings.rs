//! How the server was launched.

use std::time::Duration;

use super::access::Access;
use crate::service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    Vllm,
    Tgi,
}

/// The limits on a request's body. The service has those on what it asks for.
pub struct Limits {
    pub body_bytes: usize,
    pub body_timeout: Duration,
}

pub struct Settings {
    pub host: String,
    pub port: u16,
    pub dialect: Dialect,
    pub access: Access,
    pub serves_playground: bool,
    pub serves_metrics: bool,
    pub service: service::Settings,
    pub limits: Limits,
}
