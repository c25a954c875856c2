//! A model's part of a fingerprint. A model is known by the content of its files, so it may be moved or renamed.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tapetum_models::GenerationDefaults;
use tapetum_models::checkpoint::Checkpoint;

use super::digest::Digest;
use super::fingerprint::AnswerSettings;
use crate::service::{ModelConfig, Models, Served};

/// The settings as they are for each model. With LocalAI's model files, each line may name another one.
pub struct SettingsByModel<'a> {
    models: &'a Models,
    shared: Rc<AnswerSettings>,
    by_name: HashMap<Option<String>, Rc<AnswerSettings>>,
}

impl<'a> SettingsByModel<'a> {
    /// `shared` holds the settings that are the same for all the models.
    pub fn new(models: &'a Models, shared: AnswerSettings) -> Self {
        Self {
            models,
            shared: Rc::new(shared),
            by_name: HashMap::new(),
        }
    }

    /// `name` is the `model` of a request or of a reply. That model is loaded, since only this tells which files it
    /// uses.
    pub fn get(&mut self, name: Option<&str>) -> Result<Rc<AnswerSettings>> {
        // The only model is meant by every name, since it may have had another one in an earlier run.
        let names_adapter = name.is_some_and(|name| self.models.has_adapter(name));
        let has_one_model = self.models.configs().len() == 1 && !names_adapter;
        let name = if has_one_model { None } else { name };
        let key = name.map(str::to_owned);
        if let Some(settings) = self.by_name.get(&key) {
            return Ok(Rc::clone(settings));
        }
        // A request for a model that is not served gets its error when it is sent.
        let Ok(model) = self.models.get(name) else {
            return Ok(Rc::clone(&self.shared));
        };
        let settings = Rc::new(with_model(&self.shared, &model)?);
        self.by_name.insert(key, Rc::clone(&settings));
        Ok(settings)
    }
}

fn with_model(shared: &AnswerSettings, model: &Served) -> Result<AnswerSettings> {
    let spec = model.spec();
    let overrides = &spec.overrides;
    let mut settings = shared.clone();
    settings.set_digest("model", &describe_files(&spec.checkpoint)?);
    if let Some(adapter) = &model.adapter {
        settings.set_digest("adapter", &describe_files(&adapter.files.checkpoint)?);
    }
    if model.config.from_file {
        settings.set_digest("model file", &describe_config(&model.config));
    }
    if let Some(tokenizer) = &overrides.tokenizer {
        settings.set_digest("--tokenizer", &describe_files(tokenizer)?);
    }
    if overrides.tekken {
        settings.set("--tokenizer-mode", "mistral");
    }
    if let Some(template) = &overrides.chat_template {
        settings.set_digest("--chat-template", &json!(template));
    }
    if spec.pooling.is_some() {
        let flags = &overrides.pooling;
        let kind = flags.conversion.map(|kind| format!("{kind:?}"));
        let mut values = json!([kind, flags.pooler, flags.config]);
        values.sort_all_objects();
        settings.set_digest(
            "pooling (--runner, --convert, --pooler-config, --hf-overrides)",
            &values,
        );
    }
    let formats = model.config.formats;
    settings.set_optional(
        "--tool-call-parser",
        formats.calls.map(|format| format.names[0]),
    );
    settings.set_optional(
        "--reasoning-parser",
        formats.reasoning.map(|format| format.names[0]),
    );
    for (flag, value) in model.config.overrides() {
        settings.set_digest(flag, &value);
    }
    if overrides.generation.is_some() {
        settings.set_digest("--generation-config", &describe_defaults(&spec.defaults));
    }
    Ok(settings)
}

/// Lists the files that the model was loaded from. Shards are large, so each is read by a thread of its own.
fn describe_files(checkpoint: &Checkpoint) -> Result<Value> {
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (name, path) in checkpoint.used_files() {
            threads.push(scope.spawn(move || describe_file(&name, &path)));
        }
        threads
            .into_iter()
            .map(|thread| thread.join().expect("hashing does not panic"))
            .collect()
    })
}

fn describe_file(name: &str, path: &Path) -> Result<Value> {
    let unreadable = || format!("could not read {}", path.display());
    let digest = Digest::of_file(path).with_context(unreadable)?;
    Ok(json!([name, digest]))
}

fn describe_defaults(defaults: &GenerationDefaults) -> Value {
    json!({
        "temperature": defaults.temperature,
        "top_p": defaults.top_p,
        "top_k": defaults.top_k,
        "min_p": defaults.min_p,
        "repetition_penalty": defaults.repetition_penalty,
        "max_new_tokens": defaults.max_new_tokens,
    })
}

/// Lists what a LocalAI model file adds to its checkpoint.
fn describe_config(config: &ModelConfig) -> Value {
    json!({
        "context": config.context,
        "defaults": describe_defaults(&config.defaults),
        "presence_penalty": config.presence_penalty,
        "frequency_penalty": config.frequency_penalty,
        "typical_p": config.typical_p,
        "seed": config.seed,
        "stop": config.stop_texts,
        "system_prompt": config.system_prompt,
        "templates": config.templates.definition(),
    })
}
