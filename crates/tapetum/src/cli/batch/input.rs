//! One input of a batch: a line of a file, or a picture in a folder.

use serde_json::Value;

use super::fingerprint::Digest;

pub const CHAT_ROUTE: &str = "/v1/chat/completions";

pub struct Request {
    pub route: &'static str,
    pub body: Value,
    pub attachments: Vec<Vec<u8>>,
}

pub struct Input {
    pub custom_id: Value,
    /// Or what is wrong with the line or the file.
    pub request: Result<Request, String>,
    /// The size of the line or the file.
    pub bytes: usize,
    /// As in a fingerprint.
    pub request_digest: Option<Digest>,
    /// As in a fingerprint.
    pub pictures: Vec<Option<Digest>>,
    /// What a record with no fingerprint knows this input by. It is `None` for a file that could not be read.
    pub mark: Option<Digest>,
}
