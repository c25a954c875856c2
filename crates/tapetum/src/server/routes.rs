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
use super::error::{self, Refusal};
use super::guards::{self, HEALTH_ROUTES};
use super::settings::Dialect;
use super::{openai, openapi, playground, tgi};
use crate::service::{Error, Kind, Result};

/// A route in two stages: `prepare` may block, and `respond` waits for the engine.
fn staged<Prepared, E, Reply>(
    prepare: fn(&Call) -> Result<Prepared, E>,
    respond: fn(Prepared) -> Reply,
) -> MethodRouter<Arc<App>>
where
    Prepared: Send + 'static,
    E: Into<Refusal> + 'static,
    Reply: Future<Output = Result<Response>> + Send + 'static,
{
    post(
        move |State(app): State<Arc<App>>, request: Request| async move {
            let dialect = app.dialect_of(request.uri().path());
            let reply = async { Ok(respond(Call::prepare(app, request, prepare).await?).await?) };
            reply
                .await
                .unwrap_or_else(|refusal: Refusal| refusal.respond(dialect))
        },
    )
}

fn immediate<E: Into<Refusal> + 'static>(
    answer: fn(&Call) -> Result<Value, E>,
) -> MethodRouter<Arc<App>> {
    staged(answer, |json| async { Ok(Json(json).into_response()) })
}

fn tokenize(call: &Call) -> Result<Value, Refusal> {
    if call.body().get("inputs").is_set() {
        tgi::tokenize(call).map_err(|error| Refusal {
            dialect: Some(Dialect::Tgi),
            ..error.into()
        })
    } else {
        Ok(openai::tokenize(call)?)
    }
}

async fn health(State(app): State<Arc<App>>) -> Response {
    match app.service.check_health() {
        Ok(()) => ().into_response(),
        Err(problem) => error::response(&problem, app.settings.dialect),
    }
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
            error::response(
                &Error::new(kind, problem),
                app.dialect_of(request.uri().path()),
            )
        }
    };

    let mut router = Router::new();
    if app.settings.serves_playground {
        router = playground::add_files(router).route("/ui/preview", immediate(playground::preview));
    }
    if app.settings.serves_metrics {
        router = router.route(
            "/metrics",
            get(async |State(app): State<Arc<App>>| app.metrics.render(&app.service.models)),
        );
    }
    for prefix in ["/v1", ""] {
        router = router
            .route(
                &format!("{prefix}/chat/completions"),
                staged(openai::chat::prepare, openai::chat::respond),
            )
            .route(
                &format!("{prefix}/completions"),
                staged(openai::completions::prepare, openai::completions::respond),
            )
            .route(&format!("{prefix}/models"), get(openai::models));
    }
    HEALTH_ROUTES
        .iter()
        .fold(router, |router, path| {
            router.route(path, get(health).post(health))
        })
        .route(
            "/v1/responses",
            staged(openai::responses::prepare, openai::responses::respond),
        )
        .route("/tokenize", immediate(tokenize))
        .route("/detokenize", immediate(openai::detokenize))
        .route("/", staged(tgi::prepare, tgi::respond_at_root).get(root))
        .route("/generate", staged(tgi::prepare_whole, tgi::respond))
        .route(
            "/generate_stream",
            staged(tgi::prepare_stream, tgi::respond),
        )
        .route("/chat_tokenize", immediate(tgi::chat_tokenize))
        .route("/info", get(tgi::info))
        .route("/healthz", get(async || {}))
        .route(
            "/version",
            get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))),
        )
        .route("/openapi.json", get(async || Json(openapi::document())))
        .fallback(no_route(
            Kind::NotFound,
            "there is no such route; /openapi.json lists them",
        ))
        .method_not_allowed_fallback(no_route(
            Kind::WrongMethod,
            "this route does not take that method",
        ))
        .layer(middleware::from_fn_with_state(
            Arc::clone(app),
            guards::check_key,
        ))
        .layer(guards::cors(app))
        .layer(middleware::from_fn_with_state(
            Arc::clone(app),
            guards::check_caller,
        ))
        .with_state(Arc::clone(app))
}
