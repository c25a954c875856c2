//! Who may call the server: the host that a request names, the origin of a page that sends it, and its key.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::app::App;
use super::call::discard;
use super::error::{ApiError, Kind};
use super::playground;
use super::routes::{HEALTH_ROUTES, dialect_of, refuse};

/// Stands for every origin, or every host.
const ANY: &str = "*";
/// The names under which containers reach their own machine. Nobody can register them.
const CONTAINER_HOSTS: [&str; 2] = ["host.docker.internal", "host.containers.internal"];
/// The playground sends this. A page of another origin can add a header only with the server's leave.
const PLAYGROUND_HEADER: &str = "x-tapetum-playground";

/// Which of the server's keys a request has sent. Requests share caches only if this is equal.
#[derive(Clone, Copy, Default)]
pub struct KeyNumber(pub usize);

pub struct Access {
    pub keys: Vec<String>,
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
    let url = url::Url::parse(given).ok().filter(|url| url.has_host() && ["", "/"].contains(&url.path()));
    let origin = url.map(|url| url[..url::Position::BeforePath].to_lowercase()).unwrap_or_default();
    ensure!(
        !origin.is_empty() && !origin.contains(ANY),
        "{given:?} is not an origin, such as https://app.example, or *"
    );
    Ok(origin)
}

fn host_name(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_lowercase())
}

fn read_host(given: &str) -> Result<String> {
    let name = if given == ANY || given.parse::<IpAddr>().is_ok() { Some(given.to_owned()) } else { host_name(given) };
    name.filter(|name| name == ANY || !name.contains(ANY))
        .ok_or_else(|| anyhow::anyhow!("--allowed-hosts has {given:?}, but takes names such as llm.example, or *"))
}

/// Empty if it is not text.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Whether the server itself has served the page. A proxy may have changed `Host`, so there are other ways to tell.
fn is_own_page(origin: &str, headers: &HeaderMap) -> bool {
    // No page can set this one, but browsers send it only over HTTPS and to localhost.
    if let Some(site) = text(headers, "sec-fetch-site") {
        return site == "same-origin";
    }
    let authority = origin.split_once("://").map(|(_, authority)| authority);
    let is_named_by = |name: &str| {
        let first = text(headers, name).and_then(|hosts| hosts.split(',').next());
        first.zip(authority).is_some_and(|(host, authority)| host.trim().eq_ignore_ascii_case(authority))
    };
    is_named_by("host") || is_named_by("x-forwarded-host") || headers.contains_key(PLAYGROUND_HEADER)
}

impl Access {
    pub fn new(keys: Vec<String>, origins: &[String], hosts: &[String]) -> Result<Self> {
        ensure!(keys.iter().all(|key| !key.trim().is_empty()), "--api-key is empty; give a key, or leave the flag out");
        Ok(Self {
            keys: keys.iter().map(|key| key.trim().to_owned()).collect(),
            origins: origins.iter().map(|origin| read_origin(origin)).collect::<Result<_>>()?,
            hosts: hosts.iter().map(|host| read_host(host)).collect::<Result<_>>()?,
        })
    }

    fn allows_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == ANY || allowed.eq_ignore_ascii_case(origin))
    }

    /// A page can point its own name at this machine, and is then of the server's origin. It cannot do so with an
    /// address, nor does it have a key.
    fn allows_host(&self, authority: &str, is_on_loopback: bool, own_name: &str) -> bool {
        let is_guarded = !self.hosts.is_empty() || is_on_loopback && self.keys.is_empty();
        if !is_guarded || self.hosts.iter().any(|allowed| allowed == ANY) {
            return true;
        }
        let Some(name) = host_name(authority) else { return false };
        name.parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || name.eq_ignore_ascii_case(own_name)
            || CONTAINER_HOSTS.contains(&name.as_str())
            || self.hosts.contains(&name)
    }

    fn key_number(&self, headers: &HeaderMap) -> Option<KeyNumber> {
        let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
        let is_sent = |key: &String| constant_time_eq::constant_time_eq(key.as_bytes(), token.trim_ascii());
        self.keys.iter().position(is_sent).filter(|_| scheme.eq_ignore_ascii_case(b"Bearer ")).map(KeyNumber)
    }
}

fn turn_away(app: &App, request: Request, error: ApiError) -> Response {
    let dialect = dialect_of(app, &request);
    refuse(&discard(request.into_body(), &app.settings.limits, error), dialect)
}

/// CORS alone would only keep a page from reading the reply, and would let it make the server work.
pub async fn check_caller(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let access = &app.settings.access;
    let headers = request.headers();
    let is_foreign_host = |host: &str| !access.allows_host(host, app.is_on_loopback, &app.settings.host);
    let is_foreign_page = |origin: &str| !access.allows_origin(origin) && !is_own_page(origin, headers);
    let problem = if text(headers, "host").is_some_and(is_foreign_host) {
        "this server does not answer to that `Host`; add it to --allowed-hosts"
    } else if text(headers, "origin").is_some_and(is_foreign_page) {
        "pages of that origin may not call this server; add it to --allowed-origins"
    } else {
        return next.run(request).await;
    };
    turn_away(&app, request, ApiError::new(Kind::Forbidden, problem))
}

pub fn cors(app: &Arc<App>) -> CorsLayer {
    let app = Arc::clone(app);
    let origins = if app.settings.access.origins.iter().any(|origin| origin == ANY) {
        AllowOrigin::any()
    } else {
        AllowOrigin::predicate(move |origin, _| app.settings.access.allows_origin(origin.to_str().unwrap_or_default()))
    };
    CorsLayer::new()
        .allow_origin(origins)
        .allow_methods(Any)
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
}

pub async fn check_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let access = &app.settings.access;
    let path = request.uri().path();
    let is_open = HEALTH_ROUTES.contains(&path)
        || ["/healthz", "/metrics"].contains(&path)
        || playground::is_file(path)
        || path == "/" && request.method() == Method::GET;
    if let Some(number) = access.key_number(request.headers()) {
        request.extensions_mut().insert(number);
    } else if !is_open && !access.keys.is_empty() {
        let error = ApiError::new(Kind::Unauthorized, "send this server's key as `Authorization: Bearer KEY`");
        return turn_away(&app, request, error);
    }
    next.run(request).await
}
