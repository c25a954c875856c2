//! What the routes of pooling models share.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::fields::{PictureFields, PoolingFields};
use crate::json;
use crate::server::app::now;
use crate::server::call::{Call, ModelField};
use crate::server::openai::reply::new_id;
use crate::server::shrinking::Shrinking;
use crate::server::whole::{JsonBody, whole_reply};
use crate::service::{MediaOptions, Pooled, Pooling, PoolingOptions, Result, Served};

/// The fields beside a request's inputs. It is only ever described.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct SharedFields {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    pooling: PoolingFields,
    #[schemars(flatten)]
    pictures: PictureFields,
}

/// What [`SharedFields`] come to.
pub struct Shared {
    pub model: Arc<Served>,
    /// The model's name in the reply.
    pub name: String,
    pub media: MediaOptions,
    pub options: PoolingOptions,
}

impl Shared {
    pub fn read(call: &Call, body: &Value) -> Result<Self> {
        let options = PoolingFields::read(body)?.into_options()?;
        let field: ModelField = json::read(body)?;
        let model = call.model(&field, call.dialect())?;
        Ok(Self {
            name: model.name_for(field.model.as_deref()).to_owned(),
            model,
            media: call.media_options(&json::read(body)?)?,
            options,
        })
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PoolingUsage")]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: UsageDetails,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PoolingUsageDetails")]
struct UsageDetails {
    cached_tokens: usize,
}

/// The fields of a reply beside its results.
#[derive(Serialize, JsonSchema)]
pub struct Summary<'a> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    usage: Usage,
    #[serde(flatten)]
    shrinking: Shrinking,
}

fn shrinking(pooled: &Pooled) -> Shrinking {
    Shrinking::of_last(pooled.prompts.iter().map(|prompt| &**prompt))
}

impl<'a> Summary<'a> {
    pub fn new(id_prefix: &str, model: &'a str, pooled: &Pooled) -> Self {
        let tokens = pooled.prompt_tokens();
        Self {
            id: new_id(id_prefix),
            object: "list",
            created: now(),
            model,
            usage: Usage {
                prompt_tokens: tokens,
                total_tokens: tokens,
                completion_tokens: 0,
                prompt_tokens_details: UsageDetails {
                    cached_tokens: pooled.cached_tokens,
                },
            },
            shrinking: shrinking(pooled),
        }
    }
}

/// Waits for the results, and has `write` make the reply's body from them.
pub async fn respond_with(
    pooling: Pooling,
    write: impl FnOnce(JsonBody, &Pooled) -> Result<JsonBody> + Send + 'static,
) -> Result<Response> {
    let pooled = pooling.collect().await?;
    let headers = shrinking(&pooled).headers();
    let memory = Arc::clone(&pooled.memory);
    whole_reply(headers, memory, move |body| write(body, &pooled)).await
}
