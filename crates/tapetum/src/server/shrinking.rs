//! Pictures are never shrunk silently: a reply says so in a field, and in a header.

use axum::http::HeaderMap;
use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::Prompt;

/// Replies flatten it into their own fields.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Shrinking {
    /// The budget that `--fit-images` has given each picture, if the prompt did not fit otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    images_shrunk_to_tokens: Option<usize>,
}

impl Shrinking {
    pub fn of(prompt: &Prompt) -> Self {
        Self::of_last([prompt])
    }

    /// Of several prompts, it describes the last that has been shrunk.
    pub fn of_last<'a>(prompts: impl IntoIterator<Item = &'a Prompt>) -> Self {
        Self {
            images_shrunk_to_tokens: prompts.into_iter().filter_map(Prompt::shrunk_to).last(),
        }
    }

    pub fn headers(self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(budget) = self.images_shrunk_to_tokens {
            headers.insert("x-images-shrunk-to-tokens", budget.into());
        }
        headers
    }
}
