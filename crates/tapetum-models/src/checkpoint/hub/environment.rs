//! The options and variables that configure downloads. Those that start with `HF_` mean what they do to
//! `huggingface_hub`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;

/// `huggingface_hub` allows 10 seconds, but a mirror may fetch a whole file before it answers.
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
const DEFAULT_RETRIES: u32 = 8;

#[derive(Clone, Default)]
pub struct HubOptions {
    pub revision: Option<String>,
    pub cache: Option<PathBuf>,
    pub token: Option<String>,
}

impl HubOptions {
    pub fn cache_root(&self) -> PathBuf {
        self.cache.clone().unwrap_or_else(cache)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str, default: u32) -> Result<u32> {
    let Some(value) = variable(name) else {
        return Ok(default);
    };
    value
        .parse()
        .with_context(|| format!("{name} is {value:?}, but must be a whole number"))
}

fn timeout(name: &str) -> Result<Duration> {
    let seconds = match number(name, 0)? {
        0 => DEFAULT_TIMEOUT_SECONDS,
        seconds => seconds,
    };
    Ok(Duration::from_secs(seconds.into()))
}

fn home() -> PathBuf {
    if let Some(home) = variable("HF_HOME") {
        return home.into();
    }
    let user_cache = match variable("XDG_CACHE_HOME") {
        Some(folder) => PathBuf::from(folder),
        None => std::env::home_dir().unwrap_or_default().join(".cache"),
    };
    user_cache.join("huggingface")
}

fn cache() -> PathBuf {
    let folder = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    folder.map_or_else(|| home().join("hub"), PathBuf::from)
}

pub fn token(from_flag: Option<String>) -> Option<String> {
    let token = from_flag
        .or_else(|| variable("HF_TOKEN"))
        .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(|| std::fs::read_to_string(home().join("token")).ok());
    token
        .map(|token| token.trim().to_owned())
        .filter(|token| !token.is_empty())
}

/// It may hold a password, so no message repeats it.
pub fn endpoint() -> Result<Url> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    Url::parse(&endpoint).context("HF_ENDPOINT is no URL")
}

pub fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// How long the hub may take to describe a file.
pub fn metadata_timeout() -> Result<Duration> {
    timeout("HF_HUB_ETAG_TIMEOUT")
}

/// How long a download may go without a byte.
pub fn download_timeout() -> Result<Duration> {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT")
}

pub fn retries() -> Result<u32> {
    number("TAPETUM_HUB_RETRIES", DEFAULT_RETRIES)
}
