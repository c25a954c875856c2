//! The chat page at `/ui`: its files, which are in the binary, and the routes that preview a prompt and format an
//! answer.

mod budgets;
mod markdown;
mod preview;

use axum::Router;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;

use self::markdown::{Markdown, MarkdownRequest, markdown};
use self::preview::{Preview, PreviewRequest, preview};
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
    "answer.css",
    "answer.js",
    "api.js",
    "app.js",
    "attachment.js",
    "boxes.js",
    "budget.js",
    "clipboard.js",
    "composer.css",
    "composer.js",
    "confidence.js",
    "context.js",
    "conversation.js",
    "counting.js",
    "doctags.js",
    "dom.js",
    "drawings.js",
    "files.js",
    "formatting.js",
    "json.js",
    "key.js",
    "overlay.js",
    "pictures.css",
    "preview.js",
    "problem.js",
    "request.js",
    "schema.js",
    "settings.js",
    "snippets.js",
    "storage.js",
    "style.css",
    "timings.js"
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
        // A browser would otherwise look up the host of each link in an answer, before any click.
        (header::X_DNS_PREFETCH_CONTROL, "off"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::get("/ui", "The playground", async || file("/ui", PAGE)),
        Route::post::<PreviewRequest>(
            "/ui/preview",
            "A conversation's pictures as the model will see them",
            immediate(preview),
        )
        .replying::<Preview>(),
        Route::post::<MarkdownRequest>(
            "/ui/markdown",
            "An answer's Markdown as a tree of elements",
            immediate(markdown),
        )
        .replying::<Markdown>(),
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
