//! One model: how it is to be served, and what it is once loaded.

use std::sync::{Arc, Once, OnceLock};

use serde_json::{Map, Value};
use tapetum_engine::{Chat, Content, Engine, Message};
use tapetum_models::chat::{ChatFormat, FormatOverrides};
use tapetum_models::template::{ContentFormat, TemplateOverrides};
use tapetum_models::{Adapter, GenerationDefaults, ModelSpec};
use tokio::sync::OnceCell;

use super::profile::Profile;
use crate::service::error::Error;
use crate::service::go_templates::Templates;
use crate::service::turn_format::TurnFormat;

/// An adapter that is loaded with a model, and that requests name as their model.
#[derive(Clone)]
pub struct AdapterConfig {
    pub name: String,
    /// A hub name or a folder.
    pub source: String,
    pub revision: Option<String>,
}

#[derive(Clone, Default)]
pub struct ModelConfig {
    /// Logs and metrics give the first.
    pub names: Vec<String>,
    /// A hub name or a folder.
    pub source: String,
    pub adapters: Vec<AdapterConfig>,
    /// Whether it comes from a LocalAI model file.
    pub from_file: bool,
    pub context: Option<usize>,
    pub threads: Option<usize>,
    /// These come before the checkpoint's own.
    pub defaults: GenerationDefaults,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub typical_p: Option<f32>,
    pub seed: Option<u64>,
    pub stop_texts: Vec<String>,
    pub system_prompt: Option<String>,
    pub templates: Arc<Templates>,
    pub template_overrides: TemplateOverrides,
    pub formats: FormatOverrides,
    /// The most tokens in an answer, whatever its request asks for.
    pub most_new_tokens: Option<usize>,
    /// `--override-generation-config` as it was given. The other fields have taken its values.
    pub generation_overrides: Map<String, Value>,
    /// It is read when it is first asked for.
    pub profile: OnceCell<Profile>,
}

impl ModelConfig {
    /// Its own names, and then those of its adapters.
    pub fn all_names(&self) -> impl Iterator<Item = &str> {
        let of_adapters = self.adapters.iter().map(|adapter| &adapter.name);
        self.names.iter().chain(of_adapters).map(String::as_str)
    }

    /// The most tokens in an answer whose request has asked for at most `asked`.
    pub fn limit_answer(&self, asked: Option<usize>) -> Option<usize> {
        asked.into_iter().chain(self.most_new_tokens).min()
    }

    /// The flags that override the checkpoint's settings for requests, with their values. It has only those that are set.
    pub fn overrides(&self) -> Vec<(&'static str, Value)> {
        let template = &self.template_overrides;
        let mut flags = Vec::new();
        for (flag, object) in [
            ("--default-chat-template-kwargs", &template.variables),
            ("--override-generation-config", &self.generation_overrides),
        ] {
            if !object.is_empty() {
                let mut value = Value::from(object.clone());
                value.sort_all_objects();
                flags.push((flag, value));
            }
        }
        if let Some(format) = template.content_format {
            let name = match format {
                ContentFormat::String => "string",
                ContentFormat::List => "openai",
            };
            flags.push(("--chat-template-content-format", name.into()));
        }
        flags
    }
}

/// A loaded model, or one of its adapters, which shares its engine.
pub struct Served {
    pub config: Arc<ModelConfig>,
    pub engine: Arc<Engine>,
    /// It is applied to all its requests.
    pub adapter: Option<Arc<Adapter>>,
    /// It has one for each of `config.adapters`.
    adapted: Vec<Arc<Served>>,
    pub defaults: GenerationDefaults,
    raw_prompt_warning: Once,
    turn_format: OnceLock<Option<TurnFormat>>,
}

impl Served {
    pub(super) fn new(config: Arc<ModelConfig>, engine: Engine) -> Self {
        let engine = Arc::new(engine);
        let mut served = Self::plain(config, Arc::clone(&engine));
        for adapter in engine.adapters().listed().iter().cloned() {
            match adapter.files.name {
                Some(_) => served.adapted.push(Arc::new(served.with_adapter(adapter))),
                None => served.adapter = Some(adapter),
            }
        }
        served
    }

    fn plain(config: Arc<ModelConfig>, engine: Arc<Engine>) -> Self {
        Self {
            defaults: config
                .defaults
                .clone()
                .or(&engine.prompts().spec().defaults),
            config,
            engine,
            adapter: None,
            adapted: Vec::new(),
            raw_prompt_warning: Once::new(),
            turn_format: OnceLock::new(),
        }
    }

    /// The same model under the adapter's name. The adapter takes the place of any that the model has itself.
    pub(super) fn with_adapter(&self, adapter: Arc<Adapter>) -> Self {
        let config = ModelConfig {
            names: adapter.files.name.iter().cloned().collect(),
            source: adapter.files.checkpoint.name().to_owned(),
            adapters: Vec::new(),
            ..ModelConfig::clone(&self.config)
        };
        Self {
            adapter: Some(adapter),
            ..Self::plain(Arc::new(config), Arc::clone(&self.engine))
        }
    }

    /// Its adapter of that name, or else itself.
    pub(super) fn named(self: Arc<Self>, name: Option<&str>) -> Arc<Self> {
        let mut adapted = self.adapted.iter();
        let found = adapted.find(|served| Some(served.name()) == name);
        found.cloned().unwrap_or(self)
    }

    /// Whether no request holds it, or one of its adapters.
    pub(super) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && self.adapted.iter().all(Self::is_idle)
    }

    pub fn name(&self) -> &str {
        &self.config.names[0]
    }

    /// For a reply: the name that its request gave, if that is one of this model's.
    pub fn name_for(&self, asked: Option<&str>) -> &str {
        let mut names = self.config.names.iter().map(String::as_str);
        let known = names.find(|&name| Some(name) == asked);
        known.unwrap_or(self.name())
    }

    pub fn spec(&self) -> &ModelSpec {
        self.engine.prompts().spec()
    }

    /// Whether its answers may have reasoning.
    pub fn reasons(&self) -> bool {
        self.chat_format().reasoning.is_some()
    }

    pub(in crate::service) fn chat_format(&self) -> ChatFormat {
        ChatFormat::of(self.spec(), self.config.formats)
    }

    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        self.engine.prompts().check_tokens("`tokens`", tokens)?;
        Ok(self.spec().tokenizer.decode(tokens))
    }

    /// `None` if it has no chat template.
    pub(in crate::service) fn turn_format(&self) -> Option<&TurnFormat> {
        self.turn_format
            .get_or_init(|| TurnFormat::find(self.engine.prompts(), |messages| self.chat(messages)))
            .as_ref()
    }

    /// Warns once if a raw prompt has no turn markers, since users take a bad answer for the server's fault.
    pub(in crate::service) fn warn_if_unformatted(&self, text: &str) {
        if self.raw_prompt_warning.is_completed() {
            return;
        }
        if let Some(format) = self.turn_format()
            && !format.is_used_in(text)
        {
            self.raw_prompt_warning.call_once(|| {
                tracing::warn!(
                    "a raw prompt has none of {}'s turn markers, and runs as written; its turn format is {:?}",
                    self.name(),
                    format.example
                );
            });
        }
    }

    /// With the template and the system prompt of its model file, if it has one.
    pub fn chat(&self, messages: Vec<Message>) -> Chat {
        let mut chat = Chat::new(messages);
        chat.template = self.config.templates.chat_template(self.spec());
        // LocalAI's templates leave the BOS token to the tokenizer.
        chat.add_special_tokens = chat.template.is_some();
        if let Some(text) = &self.config.system_prompt {
            chat.variables
                .insert("system_prompt".to_owned(), text.as_str().into());
            let has_system_message = chat.messages.iter().any(|message| message.role == "system");
            if chat.template.is_none() && !has_system_message {
                let message = Message::new("system", Content::Text(text.clone()));
                chat.messages.insert(0, message);
            }
        }
        chat
    }
}
