//! The routes.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::middleware;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::app::App;
use super::call::Call;
use super::error::{ApiError, ApiResult, Kind};
use super::{Dialect, access, metrics, openai, openapi, playground, tgi};

pub const HEALTH_ROUTES: [&str; 4] = ["/health", "/ping", "/readyz", "/v1/health"];
const TGI_ROUTES: [&str; 5] = ["/", "/generate", "/generate_stream", "/chat_tokenize", "/info"];

pub fn dialect_of(app: &App, request: &Request) -> Dialect {
    if TGI_ROUTES.contains(&request.uri().path()) { Dialect::Tgi } else { app.settings.dialect }
}

pub fn refuse(error: &ApiError, dialect: Dialect) -> Response {
    metrics::refused(error.class(Dialect::Tgi).1);
    tracing::debug!(status = error.class(dialect).0, "refused a request");
    error.response(dialect)
}

/// A route in two stages: `prepare` may block, and `respond` waits for the engine.
fn staged<Prepared: Send + 'static, Reply: Future<Output = ApiResult<Response>> + Send + 'static>(
    prepare: fn(&Call) -> ApiResult<Prepared>,
    respond: fn(Prepared) -> Reply,
) -> MethodRouter<Arc<App>> {
    post(move |State(app): State<Arc<App>>, request: Request| async move {
        let dialect = dialect_of(&app, &request);
        let reply = async { respond(Call::prepare(app, request, prepare).await?).await };
        reply.await.unwrap_or_else(|error| refuse(&error, dialect))
    })
}

fn immediate(answer: fn(&Call) -> ApiResult<Value>) -> MethodRouter<Arc<App>> {
    staged(answer, |json| async { Ok(Json(json).into_response()) })
}

fn tokenize(call: &Call) -> ApiResult<Value> {
    let is_tgi = call.body().get("inputs").is_set();
    if is_tgi {
        tgi::tokenize(call).map_err(|error| ApiError { dialect: Some(Dialect::Tgi), ..error })
    } else {
        openai::tokenize(call)
    }
}

async fn health(State(app): State<Arc<App>>) -> Response {
    app.check_health().map_or_else(|error| error.response(app.settings.dialect), IntoResponse::into_response)
}

async fn root(app: State<Arc<App>>, headers: HeaderMap) -> Response {
    if app.settings.serves_playground && playground::is_browser(&headers) {
        Redirect::temporary("ui").into_response()
    } else {
        health(app).await
    }
}

pub fn router(app: &Arc<App>) -> Router {
    let no_route = |kind, problem: &'static str| {
        move |State(app): State<Arc<App>>, request: Request| async move {
            ApiError::new(kind, problem).response(dialect_of(&app, &request))
        }
    };

    let mut router = Router::new();
    if app.settings.serves_playground {
        router = playground::add_files(router).route("/ui/preview", immediate(playground::preview));
    }
    if app.settings.serves_metrics {
        router = router.route("/metrics", get(async |State(app): State<Arc<App>>| app.metrics.render(&app.models)));
    }
    for prefix in ["/v1", ""] {
        router = router
            .route(&format!("{prefix}/chat/completions"), staged(openai::chat::prepare, openai::chat::respond))
            .route(&format!("{prefix}/completions"), staged(openai::completions::prepare, openai::completions::respond))
            .route(&format!("{prefix}/models"), get(openai::models));
    }
    HEALTH_ROUTES
        .iter()
        .fold(router, |router, path| router.route(path, get(health).post(health)))
        .route("/v1/responses", staged(openai::responses::prepare, openai::responses::respond))
        .route("/tokenize", immediate(tokenize))
        .route("/detokenize", immediate(openai::detokenize))
        .route("/", staged(tgi::prepare, tgi::respond_at_root).get(root))
        .route("/generate", staged(tgi::prepare_whole, tgi::respond))
        .route("/generate_stream", staged(tgi::prepare_stream, tgi::respond))
        .route("/chat_tokenize", immediate(tgi::chat_tokenize))
        .route("/info", get(tgi::info))
        .route("/healthz", get(async || {}))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/openapi.json", get(async || Json(openapi::document())))
        .fallback(no_route(Kind::NotFound, "there is no such route; /openapi.json lists them"))
        .method_not_allowed_fallback(no_route(Kind::WrongMethod, "this route does not take that method"))
        .layer(middleware::from_fn_with_state(Arc::clone(app), access::check_key))
        .layer(access::cors(app))
        .layer(middleware::from_fn_with_state(Arc::clone(app), access::check_caller))
        .with_state(Arc::clone(app))
}
