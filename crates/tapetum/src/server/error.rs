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
            Dialect::Anthropic => anthropic_class(error.kind, vllm.0),
            // Its errors have no type.
            Dialect::Ollama if error.kind == Kind::Unfetchable => (400, ""),
            Dialect::Ollama => (vllm.0, ""),
        };
        Self { status, name }
    }
}

/// `status` is the one that HTTP has for this kind.
fn anthropic_class(kind: Kind, status: u16) -> (u16, &'static str) {
    match kind {
        Kind::Unauthorized => (status, "authentication_error"),
        Kind::Forbidden => (status, "permission_error"),
        Kind::NotFound => (status, "not_found_error"),
        Kind::TooLarge => (status, "request_too_large"),
        Kind::TooSlow => (status, "timeout_error"),
        Kind::Overloaded => (529, "overloaded_error"),
        Kind::Unavailable | Kind::Internal => (status, "api_error"),
        Kind::Unfetchable => (400, "invalid_request_error"),
        _ => (status, "invalid_request_error"),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct AnthropicError {
    #[serde(rename = "type")]
    kind: &'static str,
    message: String,
}

impl AnthropicError {
    pub fn new(error: &Error) -> Self {
        // Agents look for these words, and then shorten their conversation.
        let prefix = match error.kind {
            Kind::PromptLength {
                fills_context: true,
            } => "prompt is too long: ",
            _ => "",
        };
        Self {
            kind: Class::of(error, Dialect::Anthropic).name,
            message: format!("{prefix}{}", error.message),
        }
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
    Anthropic {
        #[serde(rename = "type")]
        kind: &'static str,
        error: AnthropicError,
    },
    Ollama {
        error: String,
    },
}

impl ErrorBody {
    pub fn new(error: &Error, dialect: Dialect) -> Self {
        match dialect {
            Dialect::Vllm => Self::OpenAi {
                error: OpenAiError::new(error),
            },
            Dialect::Tgi => Self::tgi(error),
            Dialect::Anthropic => Self::Anthropic {
                kind: "error",
                error: AnthropicError::new(error),
            },
            Dialect::Ollama => Self::Ollama {
                error: error.message.clone(),
            },
        }
    }

    fn tgi(error: &Error) -> Self {
        let class = Class::of(error, Dialect::Tgi);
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
