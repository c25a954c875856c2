//! The shape of an error in each dialect.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::events::{data, event_stream};
use super::settings::Dialect;
use crate::service::{Error, Kind};

/// The status, and the error's type.
pub fn class(error: &Error, dialect: Dialect) -> (u16, &'static str) {
    let (vllm, tgi) = match error.kind {
        Kind::Invalid => ((400, "BadRequestError"), (422, "validation")),
        Kind::Template => ((400, "BadRequestError"), (422, "template_error")),
        Kind::Tool => ((400, "BadRequestError"), (422, "tool_error")),
        Kind::Unfetchable => ((422, "UnprocessableEntityError"), (422, "validation")),
        Kind::Unauthorized => ((401, "AuthenticationError"), (401, "unauthorized")),
        Kind::Forbidden => ((403, "PermissionDeniedError"), (403, "forbidden")),
        Kind::NotFound => ((404, "NotFoundError"), (404, "not_found")),
        Kind::WrongMethod => ((405, "MethodNotAllowedError"), (405, "validation")),
        Kind::TooLarge => ((413, "PayloadTooLargeError"), (413, "validation")),
        Kind::TooSlow => ((408, "RequestTimeoutError"), (408, "validation")),
        Kind::Overloaded => ((503, "ServiceUnavailableError"), (429, "overloaded")),
        Kind::Unavailable => ((503, "ServiceUnavailableError"), (503, "healthcheck")),
        Kind::Internal => ((500, "InternalServerError"), (424, "generation")),
    };
    if dialect == Dialect::Tgi { tgi } else { vllm }
}

pub fn body(error: &Error, dialect: Dialect) -> Value {
    let (status, name) = class(error, dialect);
    match dialect {
        Dialect::Vllm => {
            json!({"error": {"message": error.message, "type": name, "param": error.param, "code": status}})
        }
        Dialect::Tgi if status == 422 && name == "validation" => {
            json!({"error": format!("Input validation error: {}", error.message), "error_type": name})
        }
        Dialect::Tgi => json!({"error": error.message, "error_type": name}),
    }
}

pub fn response(error: &Error, dialect: Dialect) -> Response {
    let (status, _) = class(error, dialect);
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    if error.kind == Kind::Unauthorized && dialect == Dialect::Tgi {
        return status.into_response();
    }
    (status, Json(body(error, dialect))).into_response()
}

/// An error in place of a reply, with what the request's body has decided about its form.
pub struct Refusal {
    pub error: Error,
    /// In place of the route's.
    pub dialect: Option<Dialect>,
    /// TGI answers a stream with status 200, and its error as an event.
    pub as_event: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            error,
            dialect: None,
            as_event: false,
        }
    }
}

impl Refusal {
    /// Also counts it.
    pub fn respond(&self, dialect_of_route: Dialect) -> Response {
        let dialect = self.dialect.unwrap_or(dialect_of_route);
        crate::service::record_refusal(class(&self.error, Dialect::Tgi).1);
        tracing::debug!(status = class(&self.error, dialect).0, "refused a request");
        if self.as_event {
            let event = data(&body(&self.error, dialect));
            return event_stream(HeaderMap::new(), futures_util::stream::iter([event]));
        }
        response(&self.error, dialect)
    }
}
