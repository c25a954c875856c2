//! `/v1/embeddings`

use axum::response::Response;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reply::{Shared, SharedFields, Summary, respond_with};
use crate::fields::{Message, PoolingContent, take_items};
use crate::json::{self, Keyword, TokenId};
use crate::server::call::Call;
use crate::service::{Pooled, Pooling, Result};

/// It is only ever described, since the forms of `input` are told apart by their first items.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct EmbeddingRequest {
    /// A text gets the prompt that the checkpoint's files give it, unless it begins with a special token.
    input: Option<Inputs>,
    /// A conversation in place of `input`, or a list of conversations.
    messages: Option<Conversations>,
    /// For `messages`. By default it is as the checkpoint's files say, and else false.
    add_generation_prompt: Option<bool>,
    /// For `messages`: the prompt ends with the last message's text.
    continue_final_message: Option<bool>,
    #[schemars(flatten)]
    encoding: EncodingFields,
    #[schemars(flatten)]
    shared: SharedFields,
}

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code)]
enum Inputs {
    One(PoolingContent),
    Tokens(Vec<TokenId>),
    Many(Vec<PoolingContent>),
    ManyTokens(Vec<Vec<TokenId>>),
}

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code)]
enum Conversations {
    One(Vec<Message>),
    Many(Vec<Vec<Message>>),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct EncodingFields {
    /// With `base64`, an embedding is a string of its values' bytes.
    encoding_format: Option<Keyword<Encoding>>,
    #[serde(rename = "embed_dtype")]
    _value_type: Option<Keyword<ValueType>>,
    #[serde(rename = "endianness")]
    _byte_order: Option<Keyword<ByteOrder>>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    Float,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ValueType {
    Float32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ByteOrder {
    Native,
    Little,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Values<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

#[derive(Serialize, JsonSchema)]
struct Embedding<'a> {
    index: usize,
    object: &'static str,
    embedding: Values<'a>,
}

#[derive(Serialize, JsonSchema)]
pub struct EmbeddingList<'a> {
    #[serde(flatten)]
    summary: Summary<'a>,
    data: Vec<Embedding<'a>>,
}

impl<'a> EmbeddingList<'a> {
    pub fn new(model: &'a str, pooled: &'a Pooled, encoding: Encoding) -> Self {
        let mut data = Vec::new();
        for (index, values) in pooled.outputs.iter().enumerate() {
            let embedding = match encoding {
                Encoding::Float => Values::Floats(values),
                Encoding::Base64 => {
                    let bytes: Vec<u8> = values
                        .iter()
                        .flat_map(|value| value.to_le_bytes())
                        .collect();
                    Values::Base64(BASE64_STANDARD.encode(bytes))
                }
            };
            data.push(Embedding {
                index,
                object: "embedding",
                embedding,
            });
        }
        Self {
            summary: Summary::new("embd-", model, pooled),
            data,
        }
    }
}

pub struct Prepared {
    pooling: Pooling,
    name: String,
    encoding: Encoding,
}

pub fn prepare(call: &Call, mut body: Value) -> Result<Prepared> {
    let shared = Shared::read(call, &body)?;
    let encoding = match json::read::<EncodingFields>(&body)?.encoding_format {
        Some(Keyword(encoding)) => encoding,
        None => Encoding::Float,
    };
    let items = take_items(&mut body, call.limits())?;
    drop(body);
    let admission = &call.admission;
    Ok(Prepared {
        pooling: admission.embed(&shared.model, items, &shared.media, &shared.options)?,
        name: shared.name,
        encoding,
    })
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    respond_with(prepared.pooling, move |body, pooled| {
        body.write(&EmbeddingList::new(
            &prepared.name,
            pooled,
            prepared.encoding,
        ))
    })
    .await
}
