//! How the server was launched.

use std::time::Duration;

use super::access::Access;
use crate::service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    Vllm,
    Tgi,
}

pub struct Limits {
    pub body_bytes: usize,
    pub body_timeout: Duration,
    pub json_depth: usize,
    pub choices: usize,
    pub prompts: usize,
    pub stop_texts: usize,
    pub top_logprobs: usize,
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
