//! The shape of an error in each dialect.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use super::events::{data, event_stream};
use super::settings::Dialect;
use crate::service::{Error, Kind};

/// What a dialect makes of a kind of error.
pub struct Class {
    pub status: u16,
    /// The error's type.
    name: &'static str,
}

impl Class {
    pub fn of(error: &Error, dialect: Dialect) -> Self {
        let (vllm, tgi) = match error.kind {
            Kind::Invalid | Kind::PromptLength { .. } => {
                ((400, "BadRequestError"), (422, "validation"))
            }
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
        let (status, name) = match dialect {
            Dialect::Vllm => vllm,
            Dialect::Tgi => tgi,
        };
        Self { status, name }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct OpenAiError {
    pub message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    /// The field at fault.
    param: Option<String>,
    /// The HTTP status.
    pub code: u16,
}

impl OpenAiError {
    pub fn new(error: &Error) -> Self {
        let class = Class::of(error, Dialect::Vllm);
        Self {
            message: error.message.clone(),
            kind: class.name,
            param: error.param.clone(),
            code: class.status,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum ErrorBody {
    OpenAi {
        error: OpenAiError,
    },
    Tgi {
        error: String,
        error_type: &'static str,
    },
}

impl ErrorBody {
    pub fn new(error: &Error, dialect: Dialect) -> Self {
        if dialect == Dialect::Vllm {
            return Self::OpenAi {
                error: OpenAiError::new(error),
            };
        }
        let class = Class::of(error, dialect);
        let prefix = match class {
            Class {
                status: 422,
                name: "validation",
            } => "Input validation error: ",
            _ => "",
        };
        Self::Tgi {
            error: format!("{prefix}{}", error.message),
            error_type: class.name,
        }
    }
}

pub fn response(error: &Error, dialect: Dialect) -> Response {
    let status = Class::of(error, dialect).status;
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    if error.kind == Kind::Unauthorized && dialect == Dialect::Tgi {
        return status.into_response();
    }
    (status, Json(ErrorBody::new(error, dialect))).into_response()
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
        crate::service::record_refusal(Class::of(&self.error, Dialect::Tgi).name);
        let status = Class::of(&self.error, dialect).status;
        tracing::debug!(status, "refused a request");
        if self.as_event {
            let event = data(&ErrorBody::new(&self.error, dialect));
            return event_stream(HeaderMap::new(), futures_util::stream::iter([event]));
        }
        response(&self.error, dialect)
    }
}
