//! Reads a picture's bytes from a data URL, a web address or a file, within a policy.

mod address;
mod budget;
mod errors;
mod retry;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::{CONTROLS, percent_encode};
use reqwest::{Client, Response, Url, header, redirect};

use self::address::{PublicResolver, is_public};
pub use self::budget::{Budget, Claim};
use self::errors::{forbidden, private_host, unfetchable};
use self::retry::Failure;
use crate::error::Error;
use crate::inline::decode_inline;

const MAX_REDIRECTS: usize = 5;
/// A longer text is taken for base64, even if it has a full stop.
const MAX_PATH_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct FetchPolicy {
    /// The time allowed for one picture, with its redirects, its retries and its whole body.
    pub timeout: Duration,
    /// The most bytes in all the pictures of one request.
    pub max_bytes: usize,
    /// If any are named, only these may be asked, whatever their addresses. Otherwise any public
    /// host may.
    pub hosts: Vec<String>,
    pub follows_redirects: bool,
    /// The folder that `file://` may read from.
    pub folder: Option<PathBuf>,
    /// Whether the URLs are the user's own. Then any host will do if none is named, and any file if
    /// no folder is. A download that fails for a passing reason is retried, which a stranger must
    /// not be able to make us do.
    pub trusted: bool,
}

pub struct Fetcher {
    policy: FetchPolicy,
    /// The client is made on first use, since reading the system's certificates takes a while.
    client: OnceLock<Result<Client, String>>,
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
        match scheme(source).as_deref() {
            Some("http" | "https") => self.download_in_time(parse_url(source)?, fetched).await,
            Some("file") => self.read_file(&parse_url(source)?, fetched),
            None if source.len() < MAX_PATH_BYTES && source.contains('.') => Err(forbidden(
                "it looks like a file name; send an http(s) URL, a data URL or a file:// URL",
            )),
            Some("data") | None => {
                let bytes = decode_inline(source)?;
                self.count(bytes.len(), fetched)?;
                Ok(bytes)
            }
            Some(_) => Err(forbidden("its URL is not http, https, data or file")),
        }
    }

    /// Charges `bytes` to the request's own limit, and to the budget that all requests share.
    fn count(&self, bytes: usize, fetched: &Claim) -> Result<(), Error> {
        let limit = self.policy.max_bytes;
        if fetched.bytes().saturating_add(bytes) > limit {
            return Err(Error::Forbidden(format!(
                "the request's pictures come to more than {limit} bytes (--max-body-bytes)"
            )));
        }
        fetched.grow(bytes).ok_or(Error::NoRoom)?;
        Ok(())
    }

    /// Returns the path to open, if the policy allows this file.
    fn allowed_path(&self, url: &Url) -> Option<PathBuf> {
        let path = url.to_file_path().ok()?;
        match &self.policy.folder {
            Some(folder) => file_inside(folder, &path),
            None if self.policy.trusted => Some(path),
            None => None,
        }
    }

    fn read_file(&self, url: &Url, fetched: &Claim) -> Result<Vec<u8>, Error> {
        // Every failure gets the same answer, so that the reply does not tell which files exist
        // outside.
        let Some(path) = self.allowed_path(url) else {
            return Err(forbidden(
                "it is not a file inside --allowed-local-media-path",
            ));
        };
        let file = std::fs::File::open(path).map_err(unfetchable)?;
        let length = file.metadata().map_err(unfetchable)?.len();
        self.count(length as usize, fetched)?;
        let mut bytes = Vec::new();
        file.take(length)
            .read_to_end(&mut bytes)
            .map_err(unfetchable)?;
        Ok(bytes)
    }

    fn check_host(&self, url: &Url) -> Result<(), Error> {
        if !["http", "https"].contains(&url.scheme()) {
            return Err(unfetchable(
                "it redirects to a URL that is not http or https",
            ));
        }
        let normalize = |host: &str| host.trim_matches(['[', ']']).to_ascii_lowercase();
        let host = normalize(url.host_str().unwrap_or_default());
        let named_hosts = &self.policy.hosts;
        if !named_hosts.is_empty() && !named_hosts.iter().any(|named| normalize(named) == host) {
            return Err(forbidden(
                "its host is not named in --allowed-media-domains",
            ));
        }
        // This checks a literal address. A name is checked when it is resolved.
        if self.needs_public_address()
            && let Ok(address) = host.parse()
            && !is_public(address)
        {
            return Err(private_host());
        }
        Ok(())
    }

    fn needs_public_address(&self) -> bool {
        !self.policy.trusted && self.policy.hosts.is_empty()
    }

    fn client(&self) -> Result<&Client, Error> {
        let build = || {
            let mut builder = Client::builder()
                .user_agent(concat!("tapetum/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none());
            if self.needs_public_address() {
                // A proxy would resolve the name itself, where we could not check its address.
                builder = builder.no_proxy().dns_resolver(Arc::new(PublicResolver));
            }
            builder.build().map_err(|error| error.to_string())
        };
        self.client.get_or_init(build).as_ref().map_err(unfetchable)
    }

    async fn download_in_time(&self, url: Url, fetched: &Claim) -> Result<Vec<u8>, Error> {
        let attempt = || self.download(url.clone(), fetched);
        let attempts = retry::with_backoff(self.policy.trusted, attempt);
        let timeout = self.policy.timeout;
        match tokio::time::timeout(timeout, attempts).await {
            Ok(outcome) => outcome,
            Err(_) => Err(unfetchable(format!(
                "it took more than {timeout:?} (--image-fetch-timeout)"
            ))),
        }
    }

    /// Makes one attempt. Redirects are followed here, so that each one's host is checked.
    async fn download(&self, mut url: Url, fetched: &Claim) -> Result<Vec<u8>, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            self.check_host(&url)?;
            let mut response = self.client()?.get(url.clone()).send().await?;
            if let Some(target) = redirect_target(&url, &response) {
                if !self.policy.follows_redirects {
                    let error = unfetchable("it redirects, and this server follows no redirects");
                    return Err(error.into());
                }
                url = target;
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

/// Returns a URL's scheme in lower case. Only the start is searched, since base64 may be very long.
fn scheme(source: &str) -> Option<String> {
    let colon = source.bytes().take(8).position(|byte| byte == b':')?;
    Some(source[..colon].to_ascii_lowercase())
}

fn parse_url(source: &str) -> Result<Url, Error> {
    Url::parse(source).map_err(|error| Error::Forbidden(format!("its URL is not valid ({error})")))
}

/// Resolves the links in `path`, and returns it if it is then a file inside `folder`.
fn file_inside(folder: &Path, path: &Path) -> Option<PathBuf> {
    let folder = folder.canonicalize().ok()?;
    let path = path.canonicalize().ok()?;
    (path.starts_with(folder) && path.is_file()).then_some(path)
}

fn redirect_target(url: &Url, response: &Response) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(header::LOCATION)?;
    // As browsers do, this takes bytes outside ASCII, which the header should not have.
    let location = percent_encode(location.as_bytes(), CONTROLS).to_string();
    url.join(&location).ok()
}
