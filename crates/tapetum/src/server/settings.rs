//! How the server was launched.

use std::time::Duration;

use tapetum_engine::PictureOptions;
use tapetum_media::FetchPolicy;

use super::{Access, ToolFormat};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    Vllm,
    Tgi,
}

pub struct Limits {
    pub concurrent_requests: usize,
    pub body_bytes: usize,
    /// Of all waiting requests together: their bodies, and their encoded pictures.
    pub waiting_bytes: usize,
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
    pub fetch: FetchPolicy,
    /// Whether a request waits to fetch its pictures while many others wait for the model.
    pub paces_fetches: bool,
    pub pictures: PictureOptions,
    pub trusts_templates: bool,
    pub grammars: bool,
    pub tool_format: Option<ToolFormat>,
    pub seed: Option<u64>,
    pub logs_answers: bool,
    /// Whether the first model is loaded before the server is ready.
    pub loads_at_start: bool,
    pub limits: Limits,
}
