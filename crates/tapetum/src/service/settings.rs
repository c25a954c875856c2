//! What holds for all of a service's requests, whichever way they come.

use tapetum_engine::PictureOptions;
use tapetum_media::FetchPolicy;

use super::tools::ToolFormat;

#[derive(Clone)]
pub struct Settings {
    pub concurrent_requests: usize,
    /// Of all waiting requests together: their bodies, and their encoded pictures.
    pub waiting_bytes: usize,
    pub fetch: FetchPolicy,
    /// Whether a request waits to fetch its pictures while many others wait for the model.
    pub paces_fetches: bool,
    pub pictures: PictureOptions,
    pub trusts_templates: bool,
    pub grammars: bool,
    pub tool_format: Option<ToolFormat>,
    pub seed: Option<u64>,
    pub logs_answers: bool,
    /// Whether the first model is loaded before the service is ready.
    pub loads_at_start: bool,
}
