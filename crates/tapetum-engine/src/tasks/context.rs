//! What all of a request's sequences read, and none changes.

use std::sync::Arc;

use tapetum_models::ModelSpec;

use crate::cache::RequestKeys;
use crate::prompt::Prompt;
use crate::request::Request;

pub struct Context {
    pub request: Request,
    pub spec: Arc<ModelSpec>,
    /// The most tokens in an answer, within the model's context.
    pub max_tokens: usize,
    pub keys: RequestKeys,
    pub prefix_caching: bool,
}

impl Context {
    pub fn prompt(&self) -> &Prompt {
        &self.request.prompt
    }

    /// Which set of rotary frequencies the tokens of a sequence of this length have.
    pub fn frequency_set(&self, length: usize) -> usize {
        self.spec
            .decoder()
            .frequency_set(self.prompt().tokens.len(), length)
    }
}
