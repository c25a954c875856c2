//! The chat page at `/ui`: its files, which are in the binary, and the route that shows pictures as the model sees
//! them.

mod preview;

use axum::Router;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;

use self::preview::{Preview, preview};
use super::openai::chat::ChatPrompt;
use super::route::{Route, immediate};

/// No script or style comes from anywhere else, or from within the page.
const POLICY: &str = "default-src 'self'; img-src 'self' data: blob:";

const PAGE: &str = include_str!("assets/index.html");

/// Gives each file's path on the server with its text.
macro_rules! assets {
    ($($name:literal),*) => {
        [$((concat!("/ui/", $name), include_str!(concat!("assets/", $name)))),*]
    };
}

const ASSETS: &[(&str, &str)] = &assets!(
    "answer.js",
    "api.js",
    "app.js",
    "budget.js",
    "clipboard.js",
    "context.js",
    "dom.js",
    "files.js",
    "key.js",
    "picture.js",
    "preview.js",
    "problem.js",
    "request.js",
    "snippets.js",
    "style.css"
);

pub fn is_file(path: &str) -> bool {
    matches!(path, "/ui" | "/ui/") || ASSETS.iter().any(|(known, _)| *known == path)
}

pub fn is_browser(headers: &HeaderMap) -> bool {
    headers
        .get(header::ACCEPT)
        .and_then(|accepted| accepted.to_str().ok())
        .is_some_and(|types| types.contains("text/html"))
}

fn file(path: &str, text: &'static str) -> Response {
    let content_type = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/html; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::get("/ui", "The playground", async || file("/ui", PAGE)),
        Route::post::<ChatPrompt>(
            "/ui/preview",
            "A conversation's pictures as the model will see them",
            immediate(preview),
        )
        .replying::<Preview>(),
    ]
}

/// The page's scripts and styles are no part of the API, so the OpenAPI document leaves them out.
pub fn add_assets<State: Clone + Send + Sync + 'static>(
    mut router: Router<State>,
) -> Router<State> {
    for &(path, text) in ASSETS {
        router = router.route(path, get(async move || file(path, text)));
    }
    router.route("/ui/", get(async || Redirect::temporary("../ui")))
}
