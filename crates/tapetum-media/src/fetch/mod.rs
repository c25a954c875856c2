//! A picture's bytes from a data URL, a web address or a file, within a policy.

mod address;
mod budget;
mod retry;

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::{CONTROLS, percent_encode};
use reqwest::{Client, Url, header, redirect};

use self::address::{PrivateAddress, PublicResolver, is_public};
pub use self::budget::{Budget, Claim};
use self::retry::Failure;
use crate::{Error, decode_inline};

const MAX_REDIRECTS: usize = 5;

#[derive(Clone, Debug)]
pub struct FetchPolicy {
    /// For one picture, with its redirects, its retries and its whole body.
    pub timeout: Duration,
    /// For all the pictures of one request.
    pub max_bytes: usize,
    /// If any are named, only these may be asked, whatever their addresses. Otherwise any public host may.
    pub hosts: Vec<String>,
    pub follows_redirects: bool,
    /// The folder that `file://` may read from.
    pub folder: Option<PathBuf>,
    /// The URLs are the user's own, so any host will do if none is named, and any file if no folder is. A
    /// download that fails for a passing reason is retried, which a stranger must not be able to make us do.
    pub trusted: bool,
}

pub struct Fetcher {
    policy: FetchPolicy,
    /// Made on first use, since reading the system's certificates takes a while.
    client: OnceLock<Result<Client, String>>,
}

fn unfetchable(cause: impl ToString) -> Error {
    Error::Unfetchable(cause.to_string())
}

fn private_host() -> Error {
    Error::Forbidden(
        "its host has a private address; name the host in --allowed-media-domains".to_owned(),
    )
}

/// The innermost cause, which does not repeat the URL: that may hold a secret.
fn describe(error: &reqwest::Error) -> Error {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    match causes.last() {
        Some(cause) if cause.is::<PrivateAddress>() => private_host(),
        Some(cause) => unfetchable(cause),
        None => unfetchable("the request failed"),
    }
}

impl Fetcher {
    pub fn new(policy: FetchPolicy) -> Self {
        Self {
            policy,
            client: OnceLock::new(),
        }
    }

    /// `fetched` counts the bytes that this request's pictures have taken so far.
    pub async fn read(&self, source: &str, fetched: &Claim) -> Result<Vec<u8>, Error> {
        let source = source.trim();
        let scheme = source
            .as_bytes()
            .iter()
            .take(8)
            .position(|&byte| byte == b':')
            .map(|end| source[..end].to_ascii_lowercase());
        let url = || {
            Url::parse(source)
                .map_err(|error| Error::Forbidden(format!("its URL is not valid ({error})")))
        };
        match scheme.as_deref() {
            Some("http" | "https") => {
                let url = url()?;
                let download = retry::with_backoff(self.policy.trusted, || {
                    self.download(url.clone(), fetched)
                });
                let download = tokio::time::timeout(self.policy.timeout, download).await;
                download.map_err(|_| {
                    unfetchable(format!(
                        "it took more than {:?} (--image-fetch-timeout)",
                        self.policy.timeout
                    ))
                })?
            }
            Some("file") => self.read_file(&url()?, fetched),
            None if source.len() < 4096 && source.contains('.') => Err(Error::Forbidden(
                "it looks like a file name; send an http(s) URL, a data URL or a file:// URL"
                    .to_owned(),
            )),
            Some("data") | None => decode_inline(source)
                .and_then(|bytes| self.count(bytes.len(), fetched).map(|()| bytes)),
            Some(_) => Err(Error::Forbidden(
                "its URL is not http, https, data or file".to_owned(),
            )),
        }
    }

    fn count(&self, bytes: usize, fetched: &Claim) -> Result<(), Error> {
        let limit = self.policy.max_bytes;
        if fetched.bytes().saturating_add(bytes) > limit {
            return Err(Error::Forbidden(format!(
                "the request's pictures come to more than {limit} bytes (--max-body-bytes)"
            )));
        }
        fetched.grow(bytes).map(drop).ok_or(Error::NoRoom)
    }

    fn read_file(&self, url: &Url, fetched: &Claim) -> Result<Vec<u8>, Error> {
        let outside =
            || Error::Forbidden("it is not a file inside --allowed-local-media-path".to_owned());
        let mut path = url.to_file_path().map_err(|()| outside())?;
        if !self.policy.trusted || self.policy.folder.is_some() {
            // One answer for every failure, so that the reply does not tell which files exist outside.
            let folder = self
                .policy
                .folder
                .as_ref()
                .and_then(|folder| folder.canonicalize().ok())
                .ok_or_else(outside)?;
            path = path
                .canonicalize()
                .ok()
                .filter(|path| path.starts_with(folder) && path.is_file())
                .ok_or_else(outside)?;
        }
        let (file, mut bytes) = (std::fs::File::open(path).map_err(unfetchable)?, Vec::new());
        let length = file.metadata().map_err(unfetchable)?.len();
        self.count(length as usize, fetched)?;
        file.take(length)
            .read_to_end(&mut bytes)
            .map_err(unfetchable)?;
        Ok(bytes)
    }

    fn check_host(&self, url: &Url) -> Result<(), Error> {
        let unbracket = |host: &str| host.trim_matches(['[', ']']).to_ascii_lowercase();
        let host = unbracket(url.host_str().unwrap_or_default());
        match &self.policy.hosts[..] {
            _ if !["http", "https"].contains(&url.scheme()) => Err(unfetchable(
                "it redirects to a URL that is not http or https",
            )),
            [] if self.policy.trusted => Ok(()),
            // A name is checked when it is resolved.
            [] if host.parse().is_ok_and(|address| !is_public(address)) => Err(private_host()),
            [] => Ok(()),
            allowed if allowed.iter().any(|allowed| unbracket(allowed) == host) => Ok(()),
            _ => Err(Error::Forbidden(
                "its host is not named in --allowed-media-domains".to_owned(),
            )),
        }
    }

    fn client(&self) -> Result<&Client, Error> {
        let build = || {
            let builder = Client::builder()
                .user_agent(concat!("tapetum/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none());
            // A proxy would resolve the name itself, out of our sight.
            let checks_addresses = !self.policy.trusted && self.policy.hosts.is_empty();
            let builder = if checks_addresses {
                builder.no_proxy().dns_resolver(Arc::new(PublicResolver))
            } else {
                builder
            };
            builder.build().map_err(|error| error.to_string())
        };
        self.client.get_or_init(build).as_ref().map_err(unfetchable)
    }

    async fn download(&self, mut url: Url, fetched: &Claim) -> Result<Vec<u8>, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            self.check_host(&url)?;
            let mut response = self.client()?.get(url.clone()).send().await?;
            // As browsers do, this takes bytes outside ASCII, which the header should not have.
            let location = response.headers().get(header::LOCATION);
            let location = location.and_then(|raw| {
                url.join(&percent_encode(raw.as_bytes(), CONTROLS).to_string())
                    .ok()
            });
            if let Some(location) = location.filter(|_| response.status().is_redirection()) {
                if !self.policy.follows_redirects {
                    return Err(
                        unfetchable("it redirects, and this server follows no redirects").into(),
                    );
                }
                url = location;
                continue;
            }
            if !response.status().is_success() {
                return Err(Failure::of_status(&response));
            }
            let mut bytes = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                self.count(chunk.len(), fetched)?;
                bytes.extend(chunk);
            }
            return Ok(bytes);
        }
        Err(unfetchable(format!("it redirects more than {MAX_REDIRECTS} times")).into())
    }
}
