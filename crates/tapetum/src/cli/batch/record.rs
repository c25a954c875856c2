//! A record: OpenAI's batch output, with a fingerprint added.

use serde_json::{Value, json};

use super::ending::{Ending, Format};
use super::fingerprint::{Digest, Fingerprint};

const ID_PREFIX: &str = "batch_req_";

/// The status and the body of a reply.
pub struct Response {
    pub status: u16,
    pub body: Value,
}

impl Response {
    pub fn refusal(message: &str) -> Self {
        Self {
            status: 400,
            body: json!({"error": error(message)}),
        }
    }

    /// An answer that was cut off becomes an error. Its text stays in the body, for whoever wants to see how far it got.
    pub fn checked(mut self, format: Format) -> Self {
        if let Some(problem) = Ending::of(&self.body).problem(format) {
            self.status = 400;
            self.body["error"] = error(problem);
        }
        self
    }

    pub fn error_message(&self) -> Option<&str> {
        (self.status != 200).then(|| self.body["error"]["message"].as_str().unwrap_or_default())
    }
}

fn error(message: &str) -> Value {
    json!({"message": message, "type": "BadRequestError", "param": null, "code": 400})
}

pub fn new(custom_id: &Value, response: &Response, mut fingerprint: Fingerprint) -> Value {
    // The request may have been refused for naming a file that it is not allowed to know anything about.
    if response.error_message().is_some() {
        fingerprint.pictures.clear();
    }
    let id = format!("{ID_PREFIX}{:032x}", fastrand::u128(..));
    json!({
        "id": id,
        "custom_id": custom_id,
        "response": {"status_code": response.status, "request_id": id.trim_start_matches("batch_"), "body": response.body},
        "error": response.body["error"],
        "fingerprint": fingerprint,
    })
}

/// `None` unless the line is a whole record.
pub fn parse(line: &[u8]) -> Option<Value> {
    let record: Value = serde_json::from_slice(line).ok()?;
    let is_ours = record["id"].as_str()?.starts_with(ID_PREFIX) && record["response"].is_object();
    is_ours.then_some(record)
}

/// Whether the line is what a kill or a full disk left of a record, or the zeros that a power cut can leave.
pub fn is_torn(line: &[u8]) -> bool {
    let start = format!(r#"{{"id":"{ID_PREFIX}"#);
    line.iter()
        .zip(start.bytes())
        .all(|(&found, expected)| found == expected || found == 0)
}

/// What a record with no fingerprint knows its input by.
pub fn mark(record: &Value) -> Option<Digest> {
    let digits = record["id"].as_str()?.strip_prefix(ID_PREFIX)?.get(..16)?;
    Digest::try_from(digits.to_owned()).ok()
}
