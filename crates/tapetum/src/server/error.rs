//! Errors, and their shape in each dialect.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::Dialect;
use super::events::{data, event_stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Template,
    Tool,
    Unfetchable,
    Unauthorized,
    Forbidden,
    NotFound,
    WrongMethod,
    TooLarge,
    TooSlow,
    Overloaded,
    Unavailable,
    Internal,
}

#[derive(Clone, Debug)]
pub struct ApiError {
    pub kind: Kind,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    /// The dialect to answer in, where the body decides it and not the route.
    pub dialect: Option<Dialect>,
    /// TGI answers a stream with status 200, and its error as an event.
    pub as_event: bool,
}

pub type ApiResult<T> = Result<T, ApiError>;

impl ApiError {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), param: None, dialect: None, as_event: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    /// The status, and the error's type.
    pub fn class(&self, dialect: Dialect) -> (u16, &'static str) {
        let (vllm, tgi) = match self.kind {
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
        if self.dialect.unwrap_or(dialect) == Dialect::Tgi { tgi } else { vllm }
    }

    pub fn body(&self, dialect: Dialect) -> Value {
        match (self.dialect.unwrap_or(dialect), self.class(dialect)) {
            (Dialect::Vllm, (code, name)) => {
                json!({"error": {"message": self.message, "type": name, "param": self.param, "code": code}})
            }
            (Dialect::Tgi, (422, name @ "validation")) => {
                json!({"error": format!("Input validation error: {}", self.message), "error_type": name})
            }
            (Dialect::Tgi, (_, name)) => json!({"error": self.message, "error_type": name}),
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let status = StatusCode::from_u16(self.class(dialect).0).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        match (self.kind, dialect) {
            _ if self.as_event => {
                event_stream(Default::default(), futures_util::stream::iter([data(&self.body(dialect))]))
            }
            (Kind::Unauthorized, Dialect::Tgi) => status.into_response(),
            _ => (status, Json(self.body(dialect))).into_response(),
        }
    }
}

impl From<tapetum_engine::Error> for ApiError {
    fn from(error: tapetum_engine::Error) -> Self {
        use tapetum_engine::Error;
        let kind = match error {
            Error::Invalid(_) | Error::TooLong(_) => Kind::Invalid,
            Error::Template(_) => Kind::Template,
            Error::Internal(_) => Kind::Internal,
            Error::Stopped => Kind::Unavailable,
        };
        Self::new(kind, error.to_string())
    }
}
