//! Reads `--override-generation-config`, and gives its sampling defaults to a model.

use serde::Deserialize;
use serde_json::{Map, Value};
use tapetum_models::GenerationDefaults;

use super::values;
use crate::json::{self, Number, Positive, Whole};
use crate::service::{self, ModelConfig};

#[derive(Deserialize)]
struct Fields {
    temperature: Option<Number<0, 1_000_000>>,
    top_p: Option<Positive<1>>,
    top_k: Option<Whole<-1>>,
    min_p: Option<Number<0, 1>>,
    repetition_penalty: Option<Positive<1_000_000>>,
    presence_penalty: Option<Number<-2, 2>>,
    frequency_penalty: Option<Number<-2, 2>>,
    max_new_tokens: Option<Whole<1>>,
    #[serde(flatten)]
    other_keys: Map<String, Value>,
}

#[derive(Clone)]
pub struct GenerationOverrides {
    given: Map<String, Value>,
    defaults: GenerationDefaults,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    /// vLLM reads none of these either.
    pub unread_keys: Vec<String>,
}

impl GenerationOverrides {
    pub fn parse(text: &str) -> Result<Self, String> {
        let given = values::json_object(text)?;
        let fields: Fields = json::read(&given.clone().into())
            .map_err(|error| service::Error::from(error).message)?;
        if fields.other_keys.contains_key("skip_special_tokens") {
            return Err(
                "`skip_special_tokens` is not implemented here; send it with each request"
                    .to_owned(),
            );
        }
        Ok(Self {
            given,
            defaults: GenerationDefaults {
                temperature: fields.temperature.map(Number::get),
                top_p: fields.top_p.map(Positive::get),
                top_k: fields.top_k.map(Whole::count),
                min_p: fields.min_p.map(Number::get),
                repetition_penalty: fields.repetition_penalty.map(Positive::get),
                max_new_tokens: fields.max_new_tokens.map(Whole::count),
            },
            presence_penalty: fields.presence_penalty.map(Number::get),
            frequency_penalty: fields.frequency_penalty.map(Number::get),
            unread_keys: fields.other_keys.keys().cloned().collect(),
        })
    }

    /// As in vLLM, `max_new_tokens` is both a default and a limit.
    pub fn apply_to(&self, model: &mut ModelConfig) {
        model.defaults = self.defaults.clone().or(&model.defaults);
        model.presence_penalty = self.presence_penalty.or(model.presence_penalty);
        model.frequency_penalty = self.frequency_penalty.or(model.frequency_penalty);
        model.most_new_tokens = self.defaults.max_new_tokens;
        model.generation_overrides = self.given.clone();
    }
}
