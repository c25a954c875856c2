//! What an input gets: an answer or an error, as the JSON text that its record will hold.

use anyhow::Result;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use super::ending::{Ending, FormatKind};
use super::outline::ReplyOutline;
use crate::server::OpenAiError;
use crate::service;

const OK: u16 = 200;

/// A request that has been sent. Calling it waits for the response.
pub type PendingResponse = Box<dyn FnOnce() -> Result<Response> + Send>;

pub struct Response {
    pub status: u16,
    pub body: Box<RawValue>,
    /// The body's `error`, which a record repeats.
    pub error: Option<ResponseError>,
}

pub struct ResponseError {
    pub object: Box<RawValue>,
    pub message: String,
}

#[derive(Deserialize)]
struct ErrorBody<'a> {
    #[serde(borrow)]
    error: &'a RawValue,
}

#[derive(Deserialize)]
struct ErrorMessage {
    message: String,
}

impl Response {
    /// An answer that was cut off in its format or in a loop becomes an error. Its text stays in the body, for whoever wants to see
    /// how far it got.
    pub fn answer(body: Box<RawValue>, ending: Ending, format: FormatKind) -> Result<Self> {
        let Some(problem) = ending.problem(format) else {
            return Ok(Self {
                status: OK,
                body,
                error: None,
            });
        };
        let fields = serde_json::from_str(body.get())?;
        Self::with_error(fields, &service::Error::invalid(problem))
    }

    pub fn refusal(error: &service::Error) -> Result<Self> {
        Self::with_error(IndexMap::new(), error)
    }

    /// Takes what one of the server's routes has sent. With `suspects_limit`, an answer that repeats itself up to its
    /// limit on tokens is a loop.
    pub fn of_route(
        status: u16,
        body: Box<RawValue>,
        format: FormatKind,
        suspects_limit: bool,
    ) -> Result<Self> {
        if status == OK {
            let outline = ReplyOutline::read(&body)?;
            let ending = if suspects_limit && outline.was_cut_off_in_loop() {
                Ending::InLoop
            } else {
                outline.ending()
            };
            return Self::answer(body, ending, format);
        }
        let ErrorBody { error } = serde_json::from_str(body.get())?;
        let ErrorMessage { message } = serde_json::from_str(error.get())?;
        let object = error.to_owned();
        Ok(Self {
            status,
            body,
            error: Some(ResponseError { object, message }),
        })
    }

    /// Makes a body of `fields` and an `error`.
    fn with_error(
        mut fields: IndexMap<String, Box<RawValue>>,
        error: &service::Error,
    ) -> Result<Self> {
        let error = OpenAiError::new(error);
        let object = to_raw_value(&error)?;
        fields.insert("error".to_owned(), object.clone());
        Ok(Self {
            status: error.code,
            body: to_raw_value(&fields)?,
            error: Some(ResponseError {
                object,
                message: error.message,
            }),
        })
    }
}
