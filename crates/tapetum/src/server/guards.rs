//! The layers that turn away callers who have no access, before any route sees them.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::access::{is_own_page, text};
use super::app::App;
use super::body;
use super::error::Refusal;
use super::playground;
use crate::service::{Error, Kind};

pub const HEALTH_ROUTES: [&str; 4] = ["/health", "/ping", "/readyz", "/v1/health"];

fn turn_away(app: &App, request: Request, error: Error) -> Response {
    let dialect = app.dialect_of(request.uri().path());
    body::discard(request.into_body(), &app.settings.limits);
    Refusal::from(error).respond(dialect)
}

/// CORS alone would only keep a page from reading the reply, and would let it make the server work.
pub async fn check_caller(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let access = &app.settings.access;
    let headers = request.headers();
    let is_foreign_host =
        |host: &str| !access.allows_host(host, app.is_on_loopback, &app.settings.host);
    let is_foreign_page =
        |origin: &str| !access.allows_origin(origin) && !is_own_page(origin, headers);
    let problem = if text(headers, "host").is_some_and(is_foreign_host) {
        "this server does not answer to that `Host`; add it to --allowed-hosts"
    } else if text(headers, "origin").is_some_and(is_foreign_page) {
        "pages of that origin may not call this server; add it to --allowed-origins"
    } else {
        return next.run(request).await;
    };
    turn_away(&app, request, Error::new(Kind::Forbidden, problem))
}

pub fn cors(app: &Arc<App>) -> CorsLayer {
    let app = Arc::clone(app);
    let origins = if app.settings.access.allows_any_origin() {
        AllowOrigin::any()
    } else {
        AllowOrigin::predicate(move |origin, _| {
            app.settings
                .access
                .allows_origin(origin.to_str().unwrap_or_default())
        })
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
        || path == "/" && [Method::GET, Method::HEAD].contains(request.method());
    if let Some(number) = access.key_number(request.headers()) {
        request.extensions_mut().insert(number);
    } else if !is_open && !access.keys.is_empty() {
        let error = Error::new(
            Kind::Unauthorized,
            "send this server's key as `Authorization: Bearer KEY`",
        );
        return turn_away(&app, request, error);
    }
    next.run(request).await
}
