//! Who may call the server: the host that a request names, the origin of a page that sends it, and its key.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use constant_time_eq::constant_time_eq;

use crate::service::KeyNumber;

/// Stands for every origin, or every host.
const ANY: &str = "*";
/// The names under which containers reach their own machine. Nobody can register them.
const CONTAINER_HOSTS: [&str; 2] = ["host.docker.internal", "host.containers.internal"];
/// The playground sends this. A page of another origin can add a header only with the server's leave.
const PLAYGROUND_HEADER: &str = "x-tapetum-playground";
/// LocalAI takes a key in these too, since Anthropic's and ElevenLabs' clients send theirs so.
const KEY_HEADERS: [&str; 2] = ["x-api-key", "xi-api-key"];

pub struct Access {
    pub keys: Vec<String>,
    /// Whether `Authorization` may hold a key with no scheme before it, as it may for LocalAI.
    pub takes_bare_keys: bool,
    /// As browsers write them.
    origins: Vec<String>,
    /// In lower case, with no port.
    hosts: Vec<String>,
}

/// As browsers write it: in lower case, and with no slash or default port.
fn read_origin(given: &str) -> Result<String> {
    if given == ANY || given == "null" {
        return Ok(given.to_owned());
    }
    let origin = match url::Url::parse(given) {
        Ok(url) if url.has_host() && ["", "/"].contains(&url.path()) => {
            url[..url::Position::BeforePath].to_lowercase()
        }
        _ => String::new(),
    };
    ensure!(
        !origin.is_empty() && !origin.contains(ANY),
        "{given:?} is not an origin, such as https://app.example, or *"
    );
    Ok(origin)
}

fn host_name(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    let host = authority.host().trim_matches(['[', ']']);
    Some(host.trim_end_matches('.').to_lowercase())
}

fn read_host(given: &str) -> Result<String> {
    if given == ANY || given.parse::<IpAddr>().is_ok() {
        return Ok(given.to_owned());
    }
    match host_name(given) {
        Some(name) if name == ANY || !name.contains(ANY) => Ok(name),
        _ => bail!("--allowed-hosts has {given:?}, but takes names such as llm.example, or *"),
    }
}

/// A header's value, which is empty if it is not text.
pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers
        .get(name)
        .map(|value| value.to_str().unwrap_or_default())
}

/// Whether the server itself has served the page. A proxy may have changed `Host`, so there are other ways to tell.
pub fn is_own_page(origin: &str, headers: &HeaderMap) -> bool {
    // No page can set this one, but browsers send it only over HTTPS and to localhost.
    if let Some(site) = text(headers, "sec-fetch-site") {
        return site == "same-origin";
    }
    let authority = origin.split_once("://").map(|(_, authority)| authority);
    let is_named_by = |name: &str| {
        let first = text(headers, name).and_then(|hosts| hosts.split(',').next());
        first
            .zip(authority)
            .is_some_and(|(host, authority)| host.trim().eq_ignore_ascii_case(authority))
    };
    is_named_by("host")
        || is_named_by("x-forwarded-host")
        || headers.contains_key(PLAYGROUND_HEADER)
}

impl Access {
    pub fn new(keys: Vec<String>, origins: &[String], hosts: &[String]) -> Result<Self> {
        ensure!(
            keys.iter().all(|key| !key.trim().is_empty()),
            "--api-key is empty; give a key, or leave the flag out"
        );
        Ok(Self {
            keys: keys.iter().map(|key| key.trim().to_owned()).collect(),
            takes_bare_keys: false,
            origins: origins
                .iter()
                .map(|origin| read_origin(origin))
                .collect::<Result<_>>()?,
            hosts: hosts
                .iter()
                .map(|host| read_host(host))
                .collect::<Result<_>>()?,
        })
    }

    pub fn allows_any_origin(&self) -> bool {
        self.origins.iter().any(|origin| origin == ANY)
    }

    pub fn allows_origin(&self, origin: &str) -> bool {
        self.origins
            .iter()
            .any(|allowed| allowed == ANY || allowed.eq_ignore_ascii_case(origin))
    }

    /// A page can point its own name at this machine, and is then of the server's origin. It cannot do so with an
    /// address, nor does it have a key.
    pub fn allows_host(&self, authority: &str, is_on_loopback: bool, own_name: &str) -> bool {
        let is_guarded = !self.hosts.is_empty() || is_on_loopback && self.keys.is_empty();
        if !is_guarded || self.hosts.iter().any(|allowed| allowed == ANY) {
            return true;
        }
        let Some(name) = host_name(authority) else {
            return false;
        };
        name.parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || name.eq_ignore_ascii_case(own_name)
            || CONTAINER_HOSTS.contains(&name.as_str())
            || self.hosts.contains(&name)
    }

    /// `None` unless the request has sent one of the keys.
    pub fn key_number(&self, headers: &HeaderMap) -> Option<KeyNumber> {
        let in_key_headers = KEY_HEADERS
            .iter()
            .filter_map(|&name| Some(headers.get(name)?.as_bytes()));
        let mut tokens = self
            .authorization(headers)
            .into_iter()
            .chain(in_key_headers);
        tokens.find_map(|token| {
            let is_sent = |key: &String| constant_time_eq(key.as_bytes(), token.trim_ascii());
            self.keys.iter().position(is_sent).map(KeyNumber)
        })
    }

    fn authorization<'a>(&self, headers: &'a HeaderMap) -> Option<&'a [u8]> {
        const SCHEME: &[u8] = b"Bearer ";
        let header = headers.get(header::AUTHORIZATION)?.as_bytes();
        match header.split_at_checked(SCHEME.len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(SCHEME) => Some(token),
            _ => self.takes_bare_keys.then_some(header),
        }
    }
}
