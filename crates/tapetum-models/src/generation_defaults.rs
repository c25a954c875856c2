//! A checkpoint's own sampling settings.

use anyhow::Result;

use crate::checkpoint::Settings;

/// The settings of `generation_config.json`, which apply where a request sets nothing.
#[derive(Clone, Debug, Default)]
pub struct GenerationDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<usize>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
}

impl GenerationDefaults {
    pub fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            temperature: settings.optional("temperature")?,
            top_p: settings.optional("top_p")?,
            top_k: settings.optional("top_k")?,
            min_p: settings.optional("min_p")?,
            repetition_penalty: settings.optional("repetition_penalty")?,
            max_new_tokens: settings.optional("max_new_tokens")?,
        })
    }

    pub fn or(self, other: &Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_p: self.top_p.or(other.top_p),
            top_k: self.top_k.or(other.top_k),
            min_p: self.min_p.or(other.min_p),
            repetition_penalty: self.repetition_penalty.or(other.repetition_penalty),
            max_new_tokens: self.max_new_tokens.or(other.max_new_tokens),
        }
    }
}
