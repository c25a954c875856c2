//! `/v1/score`

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::reply::{Shared, SharedFields, Summary, respond_with};
use crate::fields::unsupported::check_unread_input;
use crate::fields::{PoolingContent, read_contents};
use crate::json::{self, FieldError, FieldResult, Within};
use crate::server::call::Call;
use crate::service::{Limits, Pairs, Piece, Pooled, Pooling, Result};

/// vLLM has had several names for each side.
const QUERY_FIELDS: [&str; 3] = ["queries", "text_1", "data_1"];
const DOCUMENT_FIELDS: [&str; 4] = ["documents", "items", "text_2", "data_2"];

/// It is only ever described. A side that is a list has one query or document in each item.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct ScoreRequest {
    /// One for all the documents, or one for each.
    queries: Option<Sides>,
    /// Another name for `queries`.
    text_1: Option<Sides>,
    /// Another name for `queries`.
    data_1: Option<Sides>,
    documents: Option<Sides>,
    /// Another name for `documents`.
    items: Option<Sides>,
    /// Another name for `documents`.
    text_2: Option<Sides>,
    /// Another name for `documents`.
    data_2: Option<Sides>,
    #[schemars(flatten)]
    shared: SharedFields,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
pub enum Sides {
    One(PoolingContent),
    Many(Vec<PoolingContent>),
}

#[derive(Serialize, JsonSchema)]
struct PairScore {
    index: usize,
    object: &'static str,
    score: f32,
}

#[derive(Serialize, JsonSchema)]
pub struct ScoreList<'a> {
    #[serde(flatten)]
    summary: Summary<'a>,
    data: Vec<PairScore>,
}

impl<'a> ScoreList<'a> {
    pub fn new(model: &'a str, pooled: &Pooled) -> Self {
        let describe = |(index, score)| PairScore {
            index,
            object: "score",
            score,
        };
        Self {
            summary: Summary::new("score-", model, pooled),
            data: pooled.scores().enumerate().map(describe).collect(),
        }
    }
}

/// Takes a side out of the body, under whichever of its `names` it has.
fn take_side(body: &mut Value, names: &[&str], limits: &Limits) -> FieldResult<Vec<Vec<Piece>>> {
    let mut given = names.iter().filter(|name| !body[name].is_null());
    let name = *given.next().unwrap_or(&names[0]);
    if let Some(second) = given.next() {
        let problem = format!("is another name for `{name}`; give one of them");
        return Err(FieldError::new(second, problem));
    }
    read_contents(body[name].take(), limits).within(name)
}

pub struct Prepared {
    pooling: Pooling,
    name: String,
}

pub fn prepare(call: &Call, mut body: Value) -> Result<Prepared> {
    let shared = Shared::read(call, &body)?;
    let pairs = Pairs {
        queries: take_side(&mut body, &QUERY_FIELDS, call.limits())?,
        documents: take_side(&mut body, &DOCUMENT_FIELDS, call.limits())?,
    };
    check_unread_input(json::object(&body)?, &["documents"])?;
    let admission = &call.admission;
    Ok(Prepared {
        pooling: admission.score(&shared.model, pairs, &shared.media, &shared.options)?,
        name: shared.name,
    })
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    respond_with(prepared.pooling, move |body, pooled| {
        body.write(&ScoreList::new(&prepared.name, pooled))
    })
    .await
}
