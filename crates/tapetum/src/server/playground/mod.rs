//! The chat page at `/ui`: its files, which are in the binary, and the route that shows pictures as the model sees them.

mod preview;

use axum::Router;
use axum::http::{HeaderMap, header};
use axum::routing::get;

pub use self::preview::preview;

/// No script or style comes from anywhere else, or from within the page.
const POLICY: &str = "default-src 'self'; img-src 'self' data: blob:";

macro_rules! files {
    ($($name:literal),*) => {
        [("/ui", include_str!("assets/index.html")), $((concat!("/ui/", $name), include_str!(concat!("assets/", $name)))),*]
    };
}

const FILES: [(&str, &str); 16] = files!(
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
    path == "/ui/" || FILES.iter().any(|(known, _)| *known == path)
}

pub fn is_browser(headers: &HeaderMap) -> bool {
    headers
        .get(header::ACCEPT)
        .and_then(|accepted| accepted.to_str().ok())
        .is_some_and(|types| types.contains("text/html"))
}

pub fn add_files<State: Clone + Send + Sync + 'static>(router: Router<State>) -> Router<State> {
    let router = router.route(
        "/ui/",
        get(async || axum::response::Redirect::temporary("../ui")),
    );
    FILES.into_iter().fold(router, |router, (path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
