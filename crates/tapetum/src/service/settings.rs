//! What holds for all of a service's requests, whichever way they come.

use tapetum_media::FetchPolicy;

use super::options::MediaOptions;

/// The most that one request may ask for.
#[derive(Clone)]
pub struct Limits {
    /// Levels of nesting in a body or a schema.
    pub json_depth: usize,
    /// Answers or beams for one prompt.
    pub choices: usize,
    pub prompts: usize,
    /// Inputs to embed, or documents to score.
    pub pooled_inputs: usize,
    pub stop_texts: usize,
    /// Likeliest tokens to report at one position.
    pub top_logprobs: usize,
}

#[derive(Clone)]
pub struct Settings {
    pub limits: Limits,
    pub concurrent_requests: usize,
    /// Of all waiting requests together: their bodies, and their encoded pictures.
    pub waiting_bytes: usize,
    pub fetch: FetchPolicy,
    /// Whether a request waits to fetch its pictures while many others wait for the model.
    pub paces_fetches: bool,
    pub media: MediaOptions,
    pub trusts_templates: bool,
    pub grammars: bool,
    pub seed: Option<u64>,
    pub logs_answers: bool,
    /// Whether the first model is loaded before the service is ready.
    pub loads_at_start: bool,
}

impl Settings {
    /// Of all replies together, until their clients have read them. They have a budget apart, so that large replies
    /// keep no request's body out.
    pub fn reply_bytes(&self) -> usize {
        self.waiting_bytes / 4
    }
}
