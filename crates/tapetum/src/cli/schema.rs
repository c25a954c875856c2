//! Reads `--json-schema`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tapetum_engine::Constraint;
use tapetum_models::checkpoint::read_text;

use crate::service::Format;

pub const SCHEMA_FLAG: &str = "--json-schema";

pub struct Schema {
    pub as_written: Value,
}

impl Schema {
    /// `source` names a file, or is the JSON itself.
    pub fn read(source: &Path) -> Result<Self> {
        let (text, name) = match source.to_str() {
            Some(text) if text.trim_start().starts_with('{') && !source.is_file() => {
                (text.to_owned(), SCHEMA_FLAG.to_owned())
            }
            _ => {
                let name = format!("{SCHEMA_FLAG} {}", source.display());
                (read_text(source)?, name)
            }
        };
        let as_written: Value =
            serde_json::from_str(&text).with_context(|| format!("{name} is not valid JSON"))?;
        ensure!(
            as_written.is_object() || as_written == true,
            "{name} must hold an object"
        );
        Ok(Self { as_written })
    }

    /// Leaves out OpenAI's wrappers, `{json_schema: ...}` and `{name, schema}`. Their keys are no keywords of JSON Schema,
    /// so a wrapper would admit any answer.
    pub fn unwrapped(&self) -> &Value {
        let mut schema = &self.as_written;
        for key in ["json_schema", "schema"] {
            if schema[key].is_object() && schema.get("properties").is_none() {
                schema = &schema[key];
            }
        }
        schema
    }

    pub fn format(&self) -> Format {
        Format {
            constraint: Constraint::JsonSchema(self.unwrapped().clone()),
            field: SCHEMA_FLAG.to_owned(),
        }
    }
}
