//! Everything about a model but its weights: enough to build and count prompts.

use std::collections::HashSet;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};

use crate::checkpoint::{Checkpoint, Scheme, Settings};
use crate::families::{self, Family, Slot};
use crate::template::ChatTemplate;
use crate::tokenizer::{BOUNDARY, Tokenizer};
use crate::{DecoderConfig, Vision, end_tokens, hidden_tokens};

/// From `generation_config.json`. They apply where a request sets nothing.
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

/// What the user gives in place of the checkpoint's own files.
#[derive(Default)]
pub struct SpecOverrides {
    pub tokenizer: Option<Checkpoint>,
    /// Use `tekken.json` and the prompt format of `mistral-common`, even where there is a `tokenizer.json`.
    pub tekken: bool,
    pub chat_template: Option<String>,
    /// Sampling defaults. The end tokens stay the checkpoint's.
    pub generation: Option<Settings>,
}

pub struct ModelSpec {
    pub checkpoint: Checkpoint,
    pub overrides: SpecOverrides,
    pub(crate) family: Family,
    pub(crate) scheme: Scheme,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub defaults: GenerationDefaults,
    /// The token that fills each of a picture's slots.
    pub slot: u32,
    /// The tokens that end an answer.
    pub end_tokens: Vec<u32>,
    hidden_tokens: OnceLock<HashSet<u32>>,
}

impl ModelSpec {
    /// Reads only the small files, the settings first, so that a model we cannot run is refused at once.
    pub fn read(checkpoint: Checkpoint, overrides: SpecOverrides) -> Result<Self> {
        let (family, config) = families::read(&checkpoint)?;
        let scheme = Scheme::read(&checkpoint, &config)?;
        let files = overrides.tokenizer.as_ref().unwrap_or(&checkpoint);
        let is_tekken = overrides.tekken
            || files.file("tokenizer.json")?.is_none() && files.file("tekken.json")?.is_some();
        let tokenizer = if is_tekken {
            Tokenizer::tekken(files)?
        } else {
            Tokenizer::read(files, family.obeys_tokenizer_class)?
        };
        tokenizer.check_added_tokens(files, family.decoder.vocabulary)?;
        let has_parts = is_tekken
            || family
                .template
                .is_some_and(|template| template.contains(BOUNDARY));
        let tokenizer = if has_parts {
            tokenizer.in_parts()
        } else {
            tokenizer
        };
        let slot = family
            .vision
            .as_ref()
            .map(|vision| match vision.markers().slot {
                Slot::Id(id) => tokenizer
                    .added_token(tokenizer.name(id))
                    .filter(|&found| found == id)
                    .ok_or(id.to_string()),
                Slot::Name(name) => tokenizer.added_token(name).ok_or(name.to_owned()),
            });
        let slot = slot.unwrap_or(Ok(u32::MAX)).map_err(|slot| {
            anyhow!(
                "the picture token of {} is {slot}, which is not one of its tokenizer's added tokens",
                checkpoint.name()
            )
        })?;

        let generation = checkpoint.settings("generation_config.json")?;
        let defaults =
            GenerationDefaults::read(overrides.generation.as_ref().unwrap_or(&generation))?;
        let mut source = overrides
            .chat_template
            .clone()
            .or(family.own_template.clone());
        for files in [Some(&checkpoint), overrides.tokenizer.as_ref()]
            .into_iter()
            .flatten()
            .filter(|_| !is_tekken)
        {
            source =
                source.map_or_else(|| ChatTemplate::source(files), |source| Ok(Some(source)))?;
        }
        let template = source.as_deref().or(family.template);
        let end_tokens = end_tokens::read(&generation, &config, &family, &tokenizer, template)?;
        let mut spec = Self {
            checkpoint,
            overrides,
            family,
            scheme,
            tokenizer,
            template: None,
            defaults,
            slot,
            end_tokens,
            hidden_tokens: OnceLock::new(),
        };
        let compiled = source
            .as_deref()
            .or(spec.family.template)
            .map(|source| spec.compile_template(source))
            .transpose()?;
        spec.template = compiled.or_else(|| is_tekken.then(ChatTemplate::mistral));
        Ok(spec)
    }

    pub fn compile_template(&self, source: &str) -> Result<ChatTemplate> {
        let roles = self.tokenizer.roles().iter();
        ChatTemplate::new(
            source,
            roles
                .map(|(role, token)| (role.clone(), token.as_str().into()))
                .collect(),
        )
    }

    pub fn decoder(&self) -> &DecoderConfig {
        &self.family.decoder
    }

    /// Whether an answer's text leaves this token out, unless the request says otherwise.
    pub fn hides(&self, token: u32) -> bool {
        self.tokenizer.is_special(token)
            && self
                .hidden_tokens
                .get_or_init(|| hidden_tokens::find(self))
                .contains(&token)
    }

    pub fn calls_in_tags(&self) -> bool {
        self.family.calls_in_tags
    }

    pub fn writes_bos(&self) -> bool {
        self.family.writes_bos
    }

    /// `None` for a model that reads only text.
    pub fn vision(&self) -> Option<&dyn Vision> {
        self.family.vision.as_deref()
    }
}
