//! The table of routes, from which both the router and the OpenAPI document are made.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::post;
use axum::{Json, Router, middleware};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::app::App;
use super::call::Call;
use super::error::{self, Refusal};
use super::guards::{self, HEALTH_ROUTES};
use super::route::{Route, immediate};
use super::settings::{Dialect, Settings};
use super::{anthropic, ollama, openai, openapi, playground, tgi};
use crate::service::{Error, Kind, Result};

/// A value of either type. It is only ever described.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code)]
enum Either<A, B> {
    First(A),
    Second(B),
}

/// vLLM and TGI have a route of this name, and only the body tells them apart.
fn tokenize(call: &Call, body: Value) -> Result<Response, Refusal> {
    if body["inputs"].is_null() {
        return Ok(openai::tokens::tokenize(call, body)?);
    }
    tgi::tokens::tokenize(call, body).map_err(|error| Refusal {
        dialect: Some(Dialect::Tgi),
        ..error.into()
    })
}

async fn health(State(app): State<Arc<App>>) -> Response {
    match app.service.check_health() {
        Ok(()) => ().into_response(),
        Err(problem) => error::response(&problem, app.settings.dialect),
    }
}

async fn root(app: State<Arc<App>>, headers: HeaderMap) -> Response {
    if app.settings.serves_playground && playground::is_browser(&headers) {
        // Without a root path the address is relative, in case a proxy has put one in front all the same.
        match app.settings.root_path.as_str() {
            "" => Redirect::temporary("ui").into_response(),
            root => Redirect::temporary(&format!("{root}/ui")).into_response(),
        }
    } else {
        health(app).await
    }
}

#[derive(Serialize, JsonSchema)]
struct Version {
    version: &'static str,
}

async fn version() -> Json<Version> {
    Json(Version {
        version: env!("CARGO_PKG_VERSION"),
    })
}

async fn metrics(State(app): State<Arc<App>>) -> String {
    app.metrics.render(&app.service.models)
}

async fn describe_api(State(app): State<Arc<App>>) -> Json<Value> {
    Json(openapi::document(
        &table(&app.settings),
        &app.settings.root_path,
    ))
}

fn table(settings: &Settings) -> Vec<Route> {
    let mut routes = openai::routes();
    routes.extend(anthropic::routes());
    routes.extend(ollama::routes());
    routes.extend(tgi::routes());
    routes.push(
        Route::post::<Either<openai::tokens::TokenizeRequest, tgi::tokens::TokenizeRequest>>(
            "/tokenize",
            "Tokenize a `prompt`, `messages`, or TGI's `inputs`",
            immediate(tokenize),
        )
        .replying::<Either<openai::tokens::Tokenized, Vec<tgi::tokens::PromptToken>>>(),
    );
    for path in HEALTH_ROUTES {
        let mut route = Route::get(path, "200 once the model is loaded, else 503", health);
        route.handler = route.handler.merge(post(health));
        routes.push(route);
    }
    routes.extend([
        Route::get("/", "The same as /health; a browser is sent to /ui", root),
        Route::get("/healthz", "200 while the process runs", async || {}),
        Route::get("/version", "The server's version", version).replying::<Version>(),
        Route::get("/openapi.json", "This document", describe_api).replying::<Value>(),
    ]);
    if settings.serves_metrics {
        routes.push(Route::get("/metrics", "Prometheus metrics", metrics));
    }
    if settings.serves_playground {
        routes.extend(playground::routes());
    }
    routes
}

/// Some proxies take the root path off a request and some do not, so the routes answer both with it and without it.
pub fn router(app: &Arc<App>) -> Router {
    let router = router_at_root(app);
    if app.settings.root_path.is_empty() {
        return router;
    }
    let strip = async |State(app): State<Arc<App>>, mut request: Request| {
        if let Some(uri) = without_root(request.uri(), &app.settings.root_path) {
            *request.uri_mut() = uri;
        }
        request
    };
    // A router's own layers come after it has chosen the route, so the path is changed by a router around it.
    Router::new()
        .fallback_service(router)
        .layer(middleware::map_request_with_state(Arc::clone(app), strip))
}

/// No route reads a query, so that is dropped.
fn without_root(uri: &Uri, root_path: &str) -> Option<Uri> {
    match uri.path().strip_prefix(root_path)? {
        "" => Some(Uri::from_static("/")),
        path if path.starts_with('/') => path.parse().ok(),
        _ => None,
    }
}

fn router_at_root(app: &Arc<App>) -> Router {
    let mut router = Router::new();
    for route in table(&app.settings) {
        router = router.route(&route.path, route.handler);
    }
    if app.settings.serves_playground {
        router = playground::add_assets(router);
    }
    let no_route = |kind, problem: &'static str| {
        move |State(app): State<Arc<App>>, request: Request| async move {
            let dialect = app.dialect_of(request.uri().path());
            error::response(&Error::new(kind, problem), dialect)
        }
    };
    let not_found = no_route(
        Kind::NotFound,
        "there is no such route; /openapi.json lists them",
    );
    let wrong_method = no_route(Kind::WrongMethod, "this route does not take that method");
    let check_key = middleware::from_fn_with_state(Arc::clone(app), guards::check_key);
    let check_caller = middleware::from_fn_with_state(Arc::clone(app), guards::check_caller);
    // A request passes through the layers from the last to the first.
    router
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(check_key)
        .layer(guards::cors(app))
        .layer(check_caller)
        .with_state(Arc::clone(app))
}
