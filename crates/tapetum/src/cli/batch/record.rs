//! A record: OpenAI's batch output, with a fingerprint added.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::digest::Digest;
use super::fingerprint::Fingerprint;
use super::outline::ReplyOutline;
use super::response::Response;

const ID_PREFIX: &str = "batch_req_";
const REQUEST_ID_PREFIX: &str = "req_";
const SHORT_DIGEST_DIGITS: usize = 16;

/// A record that is about to be written. `id` comes first, since [`is_torn`] knows a record by its start.
#[derive(Serialize)]
pub struct NewRecord<'a> {
    id: String,
    custom_id: &'a Value,
    response: NewResponse<'a>,
    error: Option<&'a RawValue>,
    fingerprint: Fingerprint,
}

#[derive(Serialize)]
struct NewResponse<'a> {
    status_code: u16,
    request_id: String,
    body: &'a RawValue,
}

impl<'a> NewRecord<'a> {
    pub fn new(custom_id: &'a Value, response: &'a Response, mut fingerprint: Fingerprint) -> Self {
        // The request may have been refused for naming a file that it is not allowed to know anything about.
        if response.error.is_some() {
            fingerprint.pictures.clear();
        }
        let number = fastrand::u128(..);
        Self {
            id: format!("{ID_PREFIX}{number:032x}"),
            custom_id,
            response: NewResponse {
                status_code: response.status,
                request_id: format!("{REQUEST_ID_PREFIX}{number:032x}"),
                body: &response.body,
            },
            error: response.error.as_ref().map(|error| &*error.object),
            fingerprint,
        }
    }

    pub fn id_digest(&self) -> Digest {
        digest_of_id(&self.id)
    }
}

/// A record that an earlier run has written. Its body and its fingerprint are read apart from the rest, so that a
/// record in which a user has edited them is still a record, and is not dropped as a torn one.
#[derive(Deserialize)]
pub struct StoredRecord<'a> {
    id: String,
    #[serde(default)]
    pub custom_id: Value,
    #[serde(borrow)]
    response: StoredResponse<'a>,
    error: Option<Value>,
    #[serde(borrow)]
    fingerprint: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct StoredResponse<'a> {
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

impl<'a> StoredRecord<'a> {
    /// Returns `None` unless the line is a whole record.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let record: Self = serde_json::from_slice(line).ok()?;
        record.id.starts_with(ID_PREFIX).then_some(record)
    }

    pub fn id_digest(&self) -> Digest {
        digest_of_id(&self.id)
    }

    pub fn is_error(&self) -> bool {
        self.error.is_some()
    }

    pub fn error_message(&self) -> Option<String> {
        let error = self.error.as_ref()?;
        let message = error["message"].as_str();
        Some(message.map_or_else(|| error.to_string(), str::to_owned))
    }

    pub fn fingerprint(&self) -> Option<Fingerprint> {
        serde_json::from_str(self.fingerprint?.get()).ok()
    }

    /// What a record with no fingerprint knows its input by.
    pub fn short_digest(&self) -> Option<Digest> {
        let digits = self.id.strip_prefix(ID_PREFIX)?;
        digits.get(..SHORT_DIGEST_DIGITS)?.parse().ok()
    }

    pub fn reply(&self) -> ReplyOutline {
        match self.response.body {
            Some(body) => ReplyOutline::read(body).unwrap_or_default(),
            None => ReplyOutline::default(),
        }
    }
}

fn digest_of_id(id: &str) -> Digest {
    Digest::of_json(&id.into())
}

/// Whether the line is what a kill or a full disk left of a record, or the zeros that a power cut can leave.
pub fn is_torn(line: &[u8]) -> bool {
    let start = format!(r#"{{"id":"{ID_PREFIX}"#);
    let mut pairs = line.iter().zip(start.bytes());
    pairs.all(|(&found, expected)| found == expected || found == 0)
}
