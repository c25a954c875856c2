//! Single requests to the hub, and what their replies mean.
//!
//! The hub redirects to signed URLs, and `HF_ENDPOINT` may hold a password. So no URL leaves this module, whether in an
//! error or in the log.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use chrono::{DateTime, Utc};
use reqwest::header::{self, HeaderMap};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde::Deserialize;
use tracing::subscriber::NoSubscriber;

use super::environment;
use super::retry::Failure;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub bytes: u64,
}

pub enum Reply {
    Found(Metadata),
    /// The hub's own word that the commit has no such file.
    EntryNotFound {
        commit: Option<String>,
    },
    /// A 404 that gives no reason, as mirrors send for absent files and proxies send by mistake.
    NotFound,
}

/// The files of a commit.
#[derive(Deserialize)]
pub struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub fn has(&self, file: &str) -> bool {
        self.siblings
            .iter()
            .any(|sibling| sibling.rfilename == file)
    }
}

/// Takes the body of a download.
pub trait Sink {
    /// The body starts at `offset` in the file, which is 0 if the server does not serve ranges.
    fn start_at(&mut self, offset: u64) -> Result<()>;

    fn append(&mut self, chunk: &[u8]) -> Result<()>;
}

pub struct Client {
    repository: String,
    token: Option<String>,
}

impl Client {
    pub fn new(repository: &str, token: Option<String>) -> Self {
        Self {
            repository: repository.to_owned(),
            token,
        }
    }

    pub fn head(&self, revision: &str, file: &str, timeout: Duration) -> Result<Reply, Failure> {
        let url = self.file_url(revision, file)?;
        // The hub redirects to itself for a renamed model. Its redirect to another host describes a large file.
        let origin = url.origin();
        let within_hub = redirect::Policy::custom(move |next| {
            if next.url().origin() == origin && next.previous().len() < MAX_REDIRECTS {
                next.follow()
            } else {
                next.stop()
            }
        });
        let request = self.request(Method::HEAD, url, within_hub, timeout)?;
        let reply = block_on(async { Ok(request.send().await?) })?;
        let headers = reply.headers();
        match (reply.status(), text(headers, "x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => Ok(Reply::EntryNotFound {
                commit: identifier(headers, &["x-repo-commit"]).ok(),
            }),
            (StatusCode::NOT_FOUND, Some("RevisionNotFound")) => {
                Err(anyhow!("the hub has no revision {revision:?} of it").into())
            }
            (StatusCode::NOT_FOUND, Some("RepoNotFound")) => Err(refusal()),
            (StatusCode::NOT_FOUND, _) if retry_after(&reply).is_none() => Ok(Reply::NotFound),
            (status, _) if status.is_client_error() || status.is_server_error() => {
                Err(status_failure(&reply))
            }
            _ => Ok(Reply::Found(Metadata {
                commit: identifier(headers, &["x-repo-commit"])?,
                etag: identifier(headers, &["x-linked-etag", "etag"])?,
                bytes: identifier(headers, &["x-linked-size", "content-length"])?
                    .parse()
                    .context("the hub's reply has no valid size")?,
            })),
        }
    }

    /// Streams a file from `offset` on. Each call asks the hub anew, so its signed URL is fresh.
    pub fn get(
        &self,
        commit: &str,
        file: &str,
        offset: u64,
        sink: &mut impl Sink,
    ) -> Result<(), Failure> {
        let url = self.file_url(commit, file)?;
        let hub = url.origin();
        let redirects = redirect::Policy::limited(MAX_REDIRECTS);
        let mut request = self.request(
            Method::GET,
            url,
            redirects,
            environment::download_timeout()?,
        )?;
        if offset > 0 {
            request = request.header(header::RANGE, format!("bytes={offset}-"));
        }
        block_on(async {
            let mut reply = request.send().await?;
            match reply.status() {
                StatusCode::OK => sink.start_at(0)?,
                StatusCode::PARTIAL_CONTENT => sink.start_at(offset)?,
                StatusCode::RANGE_NOT_SATISFIABLE => {
                    sink.start_at(0)?;
                    return Err(transient(&reply));
                }
                // The hub has granted access, so this is a signature that has expired.
                StatusCode::FORBIDDEN if reply.url().origin() != hub => {
                    return Err(transient(&reply));
                }
                _ => return Err(status_failure(&reply)),
            }
            while let Some(chunk) = reply.chunk().await? {
                sink.append(&chunk)?;
            }
            Ok(())
        })
    }

    /// Lists a revision's files. Returns `None` if the request fails, since not every mirror serves this route.
    pub fn listing(&self, revision: &str, timeout: Duration) -> Option<Listing> {
        let path = ["api", "models"]
            .into_iter()
            .chain(self.repository.split('/'))
            .chain(["revision", revision]);
        let redirects = redirect::Policy::limited(MAX_REDIRECTS);
        let request = self
            .request(Method::GET, hub_url(path).ok()?, redirects, timeout)
            .ok()?;
        let body = block_on(async {
            let reply = request.send().await?.error_for_status()?;
            Ok(reply.bytes().await?)
        });
        let listing: Listing = serde_json::from_slice(&body.ok()?).ok()?;
        let is_valid = is_identifier(&listing.commit) && !listing.siblings.is_empty();
        is_valid.then_some(listing)
    }

    fn file_url(&self, revision: &str, file: &str) -> Result<Url> {
        hub_url(
            self.repository
                .split('/')
                .chain(["resolve", revision])
                .chain(file.split('/')),
        )
    }

    /// The token does not follow a redirect to another host.
    fn request(
        &self,
        method: Method,
        url: Url,
        redirects: redirect::Policy,
        timeout: Duration,
    ) -> Result<RequestBuilder, Failure> {
        let builder = reqwest::Client::builder()
            .user_agent(concat!("tapetum/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(timeout)
            .redirect(redirects)
            .referer(false);
        let request = builder
            .build()?
            .request(method, url)
            .header(header::ACCEPT_ENCODING, "identity");
        Ok(match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        })
    }
}

fn hub_url<'a>(path: impl Iterator<Item = &'a str>) -> Result<Url> {
    let mut url = environment::endpoint()?;
    url.path_segments_mut()
        .ok()
        .context("HF_ENDPOINT is no web address")?
        .pop_if_empty()
        .extend(path);
    Ok(url)
}

/// Runs a request with the log off, because the HTTP libraries write addresses to it at their debug levels.
fn block_on<T>(request: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(anyhow::Error::new)?;
    let result =
        tracing::subscriber::with_default(NoSubscriber::new(), || runtime.block_on(request));
    // Dropping the runtime would wait for a DNS lookup that has timed out.
    runtime.shutdown_background();
    result
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let is_permanent = error.is_builder() || error.is_redirect();
        // The outer errors quote the URL, and the innermost says what went wrong.
        let cause = anyhow::Error::new(error.without_url())
            .root_cause()
            .to_string();
        let reason = format!("the request failed ({cause})");
        if is_permanent {
            anyhow!(reason).into()
        } else {
            Self::transient(reason)
        }
    }
}

fn status_failure(reply: &Response) -> Failure {
    match reply.status() {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => refusal(),
        StatusCode::NOT_FOUND | StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
            transient(reply)
        }
        status if status.is_server_error() => transient(reply),
        status => anyhow!("the hub answered {status}").into(),
    }
}

fn refusal() -> Failure {
    anyhow!("the hub refused: check the model's name or, if it is gated or private, accept its terms and set HF_TOKEN")
        .into()
}

fn transient(reply: &Response) -> Failure {
    Failure::Transient {
        reason: format!("the hub answered {}", reply.status()),
        retry_after: retry_after(reply),
    }
}

/// `Retry-After` holds seconds or a date. The hub's rate limiter sends `RateLimit: "resolvers";r=0;t=SECONDS` instead.
fn retry_after(reply: &Response) -> Option<Duration> {
    if let Some(value) = text(reply.headers(), "retry-after") {
        if let Ok(seconds) = value.parse() {
            return Some(Duration::from_secs(seconds));
        }
        let date = DateTime::parse_from_rfc2822(value).ok()?;
        return date.signed_duration_since(Utc::now()).to_std().ok();
    }
    if reply.status() != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let limit = text(reply.headers(), "ratelimit")?;
    let seconds = limit
        .split(';')
        .find_map(|field| field.trim().strip_prefix("t="))?;
    seconds.parse().ok().map(Duration::from_secs)
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The value of the first of these headers that is there.
fn identifier(headers: &HeaderMap, names: &[&str]) -> Result<String> {
    let value = names.iter().find_map(|name| text(headers, name));
    value
        .map(|value| value.trim_start_matches("W/").trim_matches('"').to_owned())
        .filter(|value| is_identifier(value))
        .with_context(|| format!("the hub's reply has no valid {}", names.join(" or ")))
}

/// Commits and ETags become file names, so they may hold nothing but what a hash does.
fn is_identifier(value: &str) -> bool {
    !value.is_empty() && value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}
