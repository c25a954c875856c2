//! `/v1/rerank`

use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::reply::{Shared, SharedFields, Summary, respond_with};
use super::score::Sides;
use crate::fields::unsupported::{check_unread_input, refuse};
use crate::fields::{PoolingContent, read_content, read_contents};
use crate::json::{self, Whole, Within};
use crate::server::call::Call;
use crate::service::{Error, Kind, Pairs, Pooled, Pooling, Result};

/// It is only ever described.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct RerankRequest {
    query: PoolingContent,
    documents: Sides,
    #[schemars(flatten)]
    ranking: RankingFields,
    #[schemars(flatten)]
    shared: SharedFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct RankingFields {
    /// How many of the best documents are returned. 0 returns all.
    top_n: Option<Whole<0>>,
    /// Each result repeats its document. It is true by default.
    return_documents: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct RankedDocument<'a> {
    index: usize,
    /// It has `text`, or else the parts in `multi_modal`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Value>")]
    document: Option<&'a RawValue>,
    relevance_score: f32,
}

#[derive(Serialize, JsonSchema)]
pub struct Ranking<'a> {
    #[serde(flatten)]
    summary: Summary<'a>,
    /// The best comes first.
    results: Vec<RankedDocument<'a>>,
}

/// What a result says about its document, in vLLM's form.
fn echo(sent: &Value) -> serde_json::Result<Box<RawValue>> {
    let content = sent.get("content").unwrap_or(sent);
    let is_only_text =
        |fields: &serde_json::Map<_, _>| fields.len() == 1 && fields.contains_key("text");
    to_raw_value(&match content {
        Value::String(_) => json!({"text": content, "multi_modal": null}),
        Value::Object(fields) if is_only_text(fields) => {
            json!({"text": content["text"], "multi_modal": null})
        }
        Value::Array(_) => json!({"text": null, "multi_modal": content}),
        _ => json!({"text": null, "multi_modal": [content]}),
    })
}

/// The documents are kept until the reply is written, so they count against its memory from now on.
fn echoes(call: &Call, documents: &Value) -> Result<Vec<Box<RawValue>>> {
    let listed = documents.as_array().map(Vec::as_slice);
    let mut echoes = Vec::new();
    for document in listed.unwrap_or(std::slice::from_ref(documents)) {
        echoes.push(echo(document).map_err(|error| Error::new(Kind::Internal, error.to_string()))?);
    }
    let bytes = echoes.iter().map(|echo| echo.get().len()).sum();
    call.admission.hold_for_reply(bytes).map_err(|error| Error {
        message: "the documents do not fit the memory that is left for replies (--max-waiting-bytes); set \
                  `return_documents` to false, or try again"
            .to_owned(),
        ..error
    })?;
    Ok(echoes)
}

pub struct Prepared {
    pooling: Pooling,
    reply: RankingWriter,
}

struct RankingWriter {
    name: String,
    most_results: usize,
    /// It is empty if the documents are not returned.
    documents: Vec<Box<RawValue>>,
}

impl RankingWriter {
    fn ranking(&self, pooled: &Pooled) -> Ranking<'_> {
        let describe = |(index, relevance_score)| RankedDocument {
            index,
            document: self.documents.get(index).map(AsRef::as_ref),
            relevance_score,
        };
        let mut results: Vec<_> = pooled.scores().enumerate().map(describe).collect();
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(self.most_results);
        Ranking {
            summary: Summary::new("rerank-", &self.name, pooled),
            results,
        }
    }
}

pub fn prepare(call: &Call, mut body: Value) -> Result<Prepared> {
    let shared = Shared::read(call, &body)?;
    let fields: RankingFields = json::read(&body)?;
    let query = read_content(body["query"].take()).within("query")?;
    let sent = body["documents"].take();
    check_unread_input(json::object(&body)?, &["documents"])?;
    // Cohere's first API has these.
    refuse(json::object(&body)?, &["max_chunks_per_doc", "rank_fields"])?;

    let returns_documents = fields.return_documents.unwrap_or(true);
    let pairs = Pairs {
        queries: vec![query],
        documents: read_contents(sent.clone(), call.limits()).within("documents")?,
    };
    let admission = &call.admission;
    let pooling = admission.score(&shared.model, pairs, &shared.media, &shared.options)?;
    let reply = RankingWriter {
        name: shared.name,
        most_results: match fields.top_n.map(Whole::count) {
            None | Some(0) => usize::MAX,
            Some(count) => count,
        },
        documents: if returns_documents {
            echoes(call, &sent)?
        } else {
            Vec::new()
        },
    };
    Ok(Prepared { pooling, reply })
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let Prepared { pooling, reply } = prepared;
    respond_with(pooling, move |body, pooled| {
        body.write(&reply.ranking(pooled))
    })
    .await
}
