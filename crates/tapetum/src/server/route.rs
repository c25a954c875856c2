//! One route: its handler, and the types from which its part of the OpenAPI document is derived.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::middleware::map_request;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::app::App;
use super::call::{Call, NeedsNoWeights};
use super::error::Refusal;
use super::events::{EVENTS_TYPE, LINES_TYPE};
use crate::service::{Result, record_arrival};

pub type SchemaOf = fn(&mut SchemaGenerator) -> Schema;

pub struct Route {
    pub path: String,
    pub summary: &'static str,
    pub handler: MethodRouter<Arc<App>>,
    /// A route that has a body is a POST, and any other is a GET.
    pub body: Option<SchemaOf>,
    /// `None` if the reply is not JSON.
    pub reply: Option<SchemaOf>,
    /// If the reply may be a stream: its media type, and each of its lines or events' data.
    pub event: Option<(&'static str, SchemaOf)>,
}

impl Route {
    pub fn get<T: 'static>(
        path: &str,
        summary: &'static str,
        handler: impl Handler<T, Arc<App>>,
    ) -> Self {
        Self {
            path: path.to_owned(),
            summary,
            handler: get(handler),
            body: None,
            reply: None,
            event: None,
        }
    }

    pub fn post<Body: JsonSchema>(
        path: &str,
        summary: &'static str,
        handler: MethodRouter<Arc<App>>,
    ) -> Self {
        Self {
            path: path.to_owned(),
            summary,
            handler,
            body: Some(SchemaGenerator::subschema_for::<Body>),
            reply: None,
            event: None,
        }
    }

    pub fn replying<Reply: JsonSchema>(self) -> Self {
        Self {
            reply: Some(SchemaGenerator::subschema_for::<Reply>),
            ..self
        }
    }

    pub fn streaming<Event: JsonSchema>(self) -> Self {
        Self {
            event: Some((EVENTS_TYPE, SchemaGenerator::subschema_for::<Event>)),
            ..self
        }
    }

    pub fn streaming_lines<Line: JsonSchema>(self) -> Self {
        Self {
            event: Some((LINES_TYPE, SchemaGenerator::subschema_for::<Line>)),
            ..self
        }
    }
}

/// A handler that runs the model, in two stages: `prepare` may block, and `respond` waits for the engine.
pub fn staged<Prepared, E, Reply>(
    prepare: fn(&Call, Value) -> Result<Prepared, E>,
    respond: fn(Prepared) -> Reply,
) -> MethodRouter<Arc<App>>
where
    Prepared: Send + 'static,
    E: Into<Refusal> + 'static,
    Reply: Future<Output = Result<Response>> + Send + 'static,
{
    let count = async |request: Request| {
        record_arrival();
        request
    };
    in_two_stages(prepare, respond).route_layer(map_request(count))
}

fn in_two_stages<Prepared, E, Reply>(
    prepare: fn(&Call, Value) -> Result<Prepared, E>,
    respond: fn(Prepared) -> Reply,
) -> MethodRouter<Arc<App>>
where
    Prepared: Send + 'static,
    E: Into<Refusal> + 'static,
    Reply: Future<Output = Result<Response>> + Send + 'static,
{
    let answer = move |app, request| async move {
        let prepared = Call::prepare(app, request, prepare).await?;
        Ok::<_, Refusal>(respond(prepared).await?)
    };
    post(
        move |State(app): State<Arc<App>>, request: Request| async move {
            let dialect = app.dialect_of(request.uri().path());
            let reply = answer(app, request).await;
            reply.unwrap_or_else(|refusal| refusal.respond(dialect))
        },
    )
}

/// A handler in two stages, for which the model is not loaded.
pub fn describing<Prepared, Reply>(
    prepare: fn(&Call, Value) -> Result<Prepared>,
    respond: fn(Prepared) -> Reply,
) -> MethodRouter<Arc<App>>
where
    Prepared: Send + 'static,
    Reply: Future<Output = Result<Response>> + Send + 'static,
{
    in_two_stages(prepare, respond).route_layer(Extension(NeedsNoWeights))
}

/// A handler that may block, and does not run the model.
pub fn immediate<E: Into<Refusal> + 'static>(
    answer: fn(&Call, Value) -> Result<Response, E>,
) -> MethodRouter<Arc<App>> {
    in_two_stages(answer, |response| async { Ok(response) })
}
