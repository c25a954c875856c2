//! What a request to a pooling model carries.

use serde_json::{Map, Value};
use tapetum_models::ModelSpec;

use crate::service::error::{Error, Result};
use crate::service::input::{Conversation, Piece, Source};
use crate::service::options::Truncation;
use crate::service::placeholders::place_media;

/// Text that goes into each of a request's prompts is tokenized each time. This bounds what it multiplies to.
const MAX_SHARED_BYTES: usize = 64 << 20;

/// Refuses `bytes` of text that would be repeated in too many prompts.
pub fn check_shared_bytes(bytes: usize, prompts: usize) -> Result<()> {
    if prompts > 1 && bytes.saturating_mul(prompts) > MAX_SHARED_BYTES {
        return Err(Error::invalid(format!(
            "{bytes} bytes of the request would be repeated in each of its {prompts} prompts, which is over the \
             limit of {MAX_SHARED_BYTES} in all; send fewer inputs at a time"
        )));
    }
    Ok(())
}

/// One input to embed.
pub enum Item {
    /// It is written into the checkpoint's own prompt, unless it begins with a special token.
    Content(Vec<Piece>),
    Chat(Box<Conversation>),
    Tokens(Vec<u32>),
}

impl Item {
    pub fn text(text: String) -> Self {
        Self::Content(vec![Piece::Text(text)])
    }

    /// The text has a placeholder for each medium. `![](source)` in it stays text, as in any input.
    pub fn with_media(
        text: String,
        pictures: Vec<Source>,
        videos: Vec<Source>,
        spec: &ModelSpec,
    ) -> Result<Self> {
        place_media(vec![Piece::Text(text)], pictures, videos, spec).map(Self::Content)
    }
}

/// What is to be scored. There is one query for all the documents, or one for each.
pub struct Pairs {
    pub queries: Vec<Vec<Piece>>,
    pub documents: Vec<Vec<Piece>>,
}

/// What the model is told about its task.
#[derive(Clone)]
pub enum Instruction {
    Text(String),
    /// One of those in the checkpoint's files.
    Named(String),
}

/// What is not set comes from the checkpoint and the flags.
#[derive(Clone, Default)]
pub struct PoolingOptions {
    /// In a pair that is scored by cosine, it goes with the query alone.
    pub instruction: Option<Instruction>,
    /// How many of an embedding's first values are kept.
    pub dimensions: Option<usize>,
    /// Whether an embedding has unit length, and a reranker's score goes through a sigmoid.
    pub use_activation: Option<bool>,
    /// If it is false, a text is tokenized as it is written, and the tokenizer puts nothing after a conversation.
    pub add_special_tokens: Option<bool>,
    pub truncation: Option<Truncation>,
    /// The most tokens of a query's text, and of a document's.
    pub query_tokens: Option<usize>,
    pub document_tokens: Option<usize>,
    /// The source of a template in place of the model's. A conversation has its own.
    pub template: Option<String>,
    /// More variables for the template. A conversation has its own.
    pub variables: Map<String, Value>,
    pub cache_salt: String,
}

impl PoolingOptions {
    /// The bytes of text that it adds to each prompt.
    pub(super) fn shared_bytes(&self) -> usize {
        let instruction = match &self.instruction {
            Some(Instruction::Text(text)) => text.len(),
            Some(Instruction::Named(_)) | None => 0,
        };
        let variables = serde_json::to_string(&self.variables).map_or(0, |text| text.len());
        instruction + variables + self.template.as_ref().map_or(0, String::len)
    }
}
