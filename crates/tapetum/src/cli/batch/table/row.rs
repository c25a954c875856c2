//! What a table shows of a record.

use anyhow::{Context, Result};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::cli::batch::jsonl;
use crate::cli::batch::record::StoredRecord;

/// What a batch's answers are.
#[derive(Clone, Copy)]
pub enum Answers<'a> {
    Texts,
    OfSchema(&'a Value),
    /// Each request has its own format. An answer that is a JSON object has fields, and any other is a text.
    Mixed,
}

impl<'a> Answers<'a> {
    pub fn schema(self) -> Option<&'a Value> {
        match self {
            Self::OfSchema(schema) => Some(schema),
            Self::Texts | Self::Mixed => None,
        }
    }

    /// Gives an answer as JSON, in which a text is a string.
    fn to_json(self, text: &str) -> serde_json::Result<Box<RawValue>> {
        let may_be_json = match self {
            Self::Texts => false,
            Self::OfSchema(_) => true,
            Self::Mixed => text.trim_start().starts_with('{'),
        };
        if may_be_json && let Ok(json) = serde_json::from_str(text) {
            return Ok(json);
        }
        to_raw_value(text)
    }
}

pub struct Row {
    pub custom_id: Box<RawValue>,
    /// The answer, or the error's message.
    pub outcome: Result<Box<RawValue>, String>,
}

impl Row {
    pub fn read(line: &[u8], answers: Answers<'_>) -> Result<Self> {
        let record = StoredRecord::parse(jsonl::trim(line));
        let record = record.context("the output was changed while the batch ran")?;
        let outcome = match record.error_message() {
            Some(message) => Err(message),
            None => Ok(answers.to_json(&record.reply().first_answer())?),
        };
        Ok(Self {
            custom_id: to_raw_value(&record.custom_id)?,
            outcome,
        })
    }
}
