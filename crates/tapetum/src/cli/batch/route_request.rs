//! One line of a file of requests. It is a request to one of the server's routes, and goes there as it is.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use url::Url;

use super::digest::Digest;
use super::ending::FormatKind;
use super::input::{Description, Input};
use super::loops;
use super::response::{PendingResponse, Response};
use crate::fields::file_url_of;
use crate::server::Embedded;

/// A line with no `url` goes to the first.
const ROUTES: [&str; 9] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
];
/// These point to the fields of a body that ask for JSON.
const JSON_FIELDS: [&str; 3] = [
    "/guided_json",
    "/structured_outputs/json",
    "/structured_outputs/json_object",
];
/// These point to the fields that ask for another format.
const PATTERN_FIELDS: [&str; 7] = [
    "/guided_regex",
    "/guided_choice",
    "/guided_grammar",
    "/grammar",
    "/structured_outputs/regex",
    "/structured_outputs/choice",
    "/structured_outputs/grammar",
];
/// These point to the fields that name a format.
const TYPE_FIELDS: [&str; 2] = ["/response_format/type", "/text/format/type"];

pub struct RouteRequest {
    route: &'static str,
    body: Value,
}

/// Reads no picture file. That is left to [`with_pictures`].
pub fn read_line(number: usize, line: &[u8]) -> Input<RouteRequest> {
    let fields = parse_json(line);
    let mut about = Description {
        custom_id: Value::Null,
        model: None,
        format: FormatKind::Text,
        bytes: line.len(),
        request_digest: None,
        pictures: Vec::new(),
        short_digest: Some(Digest::of(line).shortened()),
        is_opened_file: false,
        is_document: false,
        further_pages: 0,
    };
    if let Ok(fields) = &fields {
        about.custom_id = fields["custom_id"].clone();
    }
    let request = fields.and_then(RouteRequest::from_fields);
    match &request {
        Ok(request) => {
            about.model = request.model().map(str::to_owned);
            about.format = request.format();
            about.request_digest = Some(request.digest());
        }
        Err(_) => about.request_digest = Some(Digest::of(line)),
    }
    Input {
        about,
        request: request.map_err(|problem| format!("line {number} {problem}")),
    }
}

/// An error continues a sentence that begins with the line's number.
fn parse_json(line: &[u8]) -> Result<Value, String> {
    if line.starts_with(b"[") {
        return Err("starts a JSON array; give one request a line (jq -c '.[]')".to_owned());
    }
    serde_json::from_slice(line).map_err(|error| {
        if line.starts_with(b"{") && line.contains(&b'\r') {
            return "holds lines that end with CR alone; save them with LF".to_owned();
        }
        // The parser has seen only this line, so its own number for it would mislead.
        let reason = error.to_string().replace("line 1 column", "column");
        format!("is not valid JSON in UTF-8: {reason}")
    })
}

impl RouteRequest {
    fn from_fields(mut fields: Value) -> Result<Self, String> {
        if !fields["body"].is_object() {
            return Err("needs an object as its `body`".to_owned());
        }
        let mut body = fields["body"].take();
        body["stream"] = false.into();
        body["stream_options"] = Value::Null;

        let url = &fields["url"];
        let route = ROUTES
            .into_iter()
            .find(|&route| url.is_null() || url == route);
        let method = fields["method"].as_str().unwrap_or("POST");
        match route {
            Some(route) if method.eq_ignore_ascii_case("POST") => Ok(Self { route, body }),
            _ => Err(format!("must POST to one of {}", ROUTES.join(", "))),
        }
    }

    fn digest(&self) -> Digest {
        Digest::of_json(&json!([self.route, self.body]))
    }

    /// The routes take an empty name for none.
    fn model(&self) -> Option<&str> {
        self.body["model"].as_str().filter(|name| !name.is_empty())
    }

    fn format(&self) -> FormatKind {
        let is_set = |pointer: &str| match self.body.pointer(pointer) {
            Some(value) => !value.is_null() && value != false && value != "",
            None => false,
        };
        let types: Vec<&str> = TYPE_FIELDS
            .iter()
            .filter_map(|pointer| self.body.pointer(pointer)?.as_str())
            .collect();
        let tool_choice = &self.body["tool_choice"];
        let forces_call = tool_choice == "required" || tool_choice.is_object();
        let names_json = types.iter().any(|name| name.starts_with("json"));
        if forces_call || names_json || JSON_FIELDS.into_iter().any(is_set) {
            FormatKind::Json
        } else if types.contains(&"regex") || PATTERN_FIELDS.into_iter().any(is_set) {
            FormatKind::Pattern
        } else {
            FormatKind::Text
        }
    }

    /// Returns at once. With `finds_loops`, a line that has no `repetition_detection` of its own gets the batch's.
    pub fn send(mut self, server: &Embedded, finds_loops: bool) -> Result<PendingResponse> {
        let format = self.format();
        let finds_loops = finds_loops && self.body["repetition_detection"].is_null();
        if finds_loops {
            self.body["repetition_detection"] = loops::as_field();
        }
        // An answer that may not end runs into its limit in any case.
        let suspects_limit = finds_loops && self.body["ignore_eos"] != true;
        let reply = server.request("POST", self.route, &[], serde_json::to_vec(&self.body)?)?;
        Ok(Box::new(move || {
            let (status, body) = reply.wait().context("the engine has stopped")?;
            let body = serde_json::from_slice(&body).context("the engine has stopped")?;
            Response::of_route(status, body, format, suspects_limit)
        }))
    }
}

/// Adds the digests of the files that a line names.
pub fn with_pictures(mut input: Input<RouteRequest>) -> Input<RouteRequest> {
    if let Ok(request) = &input.request {
        add_pictures("body", &request.body, &mut input.about.pictures);
    }
    input
}

/// Every string is looked at, so that this needs no list of the fields that may hold a picture. `key` is that of
/// the innermost field around `value`.
fn add_pictures(key: &str, value: &Value, pictures: &mut Vec<Option<Digest>>) {
    match value {
        Value::Array(items) => {
            for item in items {
                add_pictures(key, item, pictures);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                add_pictures(key, field, pictures);
            }
        }
        Value::String(text) => {
            pictures.extend(file_urls(text).map(digest_of_file_url));
            // Most such texts are no paths. They get no entry, as in the records of earlier releases.
            let named_by_path = file_url_of(key, text).and_then(|url| digest_of_file_url(&url));
            pictures.extend(named_by_path.map(Some));
        }
        _ => {}
    }
}

/// A text may be a URL as a whole, or have some in the form `![](URL)`.
fn file_urls(text: &str) -> impl Iterator<Item = &str> {
    let after_openings = text.split("![](").skip(1);
    let in_markdown = after_openings.filter_map(|rest| Some(rest.split_once(')')?.0));
    let sources = std::iter::once(text).chain(in_markdown);
    sources.map(str::trim).filter(|source| is_file_url(source))
}

fn is_file_url(source: &str) -> bool {
    let scheme = source.get(.."file:".len());
    scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case("file:"))
}

fn digest_of_file_url(url: &str) -> Option<Digest> {
    let path = Url::parse(url).ok()?.to_file_path().ok()?;
    // Reading a pipe or a device might never end.
    if !path.is_file() {
        return None;
    }
    Digest::of_file(&path).ok()
}
