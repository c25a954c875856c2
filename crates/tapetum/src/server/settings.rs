//! How the server was launched.

use std::time::Duration;

use super::access::Access;
use super::tls::Tls;
use crate::service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    Vllm,
    Tgi,
    // These two have routes of their own, and no launch.
    #[value(skip)]
    Anthropic,
    #[value(skip)]
    Ollama,
}

/// The limits on a request's body. The service has those on what it asks for.
pub struct Limits {
    pub body_bytes: usize,
    pub body_timeout: Duration,
}

pub struct Settings {
    pub host: String,
    pub port: u16,
    pub tls: Option<Tls>,
    /// What a proxy puts before each route, such as `/vision`. It may be empty.
    pub root_path: String,
    pub dialect: Dialect,
    pub access: Access,
    pub serves_playground: bool,
    pub serves_metrics: bool,
    pub service: service::Settings,
    pub limits: Limits,
}
