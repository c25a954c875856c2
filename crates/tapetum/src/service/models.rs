//! The models that are served. Each is loaded on first use, and idle ones make room when memory is short.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::Instant;

use anyhow::{Result, ensure};
use tapetum_engine::{Chat, Content, Engine, EngineOptions, MemoryShort, Message, available_bytes};
use tapetum_kernels::Device;
use tapetum_models::{GenerationDefaults, ModelSpec};

use super::error::{Error, Kind};
use super::go_templates::Templates;
use super::turn_format::TurnFormat;

#[derive(Default)]
pub struct ModelConfig {
    /// Logs and metrics give the first.
    pub names: Vec<String>,
    /// A hub name or a folder.
    pub source: String,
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
}

pub struct Served {
    pub config: Arc<ModelConfig>,
    pub engine: Engine,
    pub defaults: GenerationDefaults,
    raw_prompt_warning: Once,
    turn_format: OnceLock<Option<TurnFormat>>,
}

impl Served {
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

    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        self.engine.prompts().check_tokens("`tokens`", tokens)?;
        Ok(self.spec().tokenizer.decode(tokens))
    }

    /// `None` if it has no chat template.
    pub(super) fn turn_format(&self) -> Option<&TurnFormat> {
        self.turn_format
            .get_or_init(|| TurnFormat::find(self.engine.prompts(), |messages| self.chat(messages)))
            .as_ref()
    }

    /// Warns once if a raw prompt has no turn markers, since users take a bad answer for the server's fault.
    pub(super) fn warn_if_unformatted(&self, text: &str) {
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

type ReadSpec = dyn Fn(&str) -> Result<ModelSpec> + Send + Sync;

pub struct Models {
    configs: Vec<Arc<ModelConfig>>,
    device: Device,
    options: EngineOptions,
    read_spec: Box<ReadSpec>,
    /// What was free before any model was loaded. A loaded model may not yet have touched all that it planned for.
    memory: usize,
    /// The most recently used come last.
    loaded: Mutex<Vec<Arc<Served>>>,
    /// One model is loaded at a time, while the others go on serving.
    loading: Mutex<()>,
}

impl Models {
    pub fn new(
        configs: Vec<ModelConfig>,
        device: Device,
        options: EngineOptions,
        read_spec: Box<ReadSpec>,
    ) -> Result<Self> {
        let mut seen = HashSet::new();
        for name in configs.iter().flat_map(|config| &config.names) {
            ensure!(seen.insert(name), "two models are named {name:?}");
        }
        let memory = options.memory.unwrap_or_else(available_bytes);
        Ok(Self {
            configs: configs.into_iter().map(Arc::new).collect(),
            device,
            options,
            read_spec,
            memory,
            loaded: Mutex::default(),
            loading: Mutex::default(),
        })
    }

    pub fn configs(&self) -> &[Arc<ModelConfig>] {
        &self.configs
    }

    pub fn options(&self) -> &EngineOptions {
        &self.options
    }

    pub fn is_on_gpu(&self) -> bool {
        self.device.is_gpu()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Served>>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn loaded(&self) -> Vec<Arc<Served>> {
        self.lock().clone()
    }

    /// The names that requests may use, as a list in a sentence.
    pub fn names(&self) -> String {
        self.configs
            .iter()
            .flat_map(|config| config.names.clone())
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The model of that name, or with no name the first. Blocks while it loads.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Served>, Error> {
        let has_name = |config: &Arc<ModelConfig>| {
            name.is_none_or(|name| config.names.iter().any(|known| known == name))
        };
        let Some(index) = self.configs.iter().position(has_name) else {
            return Err(Error::new(
                Kind::NotFound,
                format!("no model has that name; there are: {}", self.names()),
            ));
        };
        self.load(index).map_err(|error| {
            let message = format!(
                "{} could not be loaded: {error:#}",
                self.configs[index].names[0]
            );
            tracing::error!("{message}");
            Error::new(Kind::Unavailable, message)
        })
    }

    fn find(&self, config: &Arc<ModelConfig>) -> Option<Arc<Served>> {
        let mut loaded = self.lock();
        let index = loaded
            .iter()
            .position(|served| Arc::ptr_eq(&served.config, config))?;
        loaded[index..].rotate_left(1);
        loaded.last().cloned()
    }

    pub fn load(&self, index: usize) -> Result<Arc<Served>> {
        let config = &self.configs[index];
        if let Some(served) = self.find(config) {
            return Ok(served);
        }
        let _turn = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(served) = self.find(config) {
            return Ok(served);
        }
        let started = Instant::now();
        let spec = Arc::new((self.read_spec)(&config.source)?);
        let engine = self.load_engine(config, &spec)?;
        tracing::info!("loaded {} in {:.2?}", config.names[0], started.elapsed());
        let defaults = config.defaults.clone().or(&spec.defaults);
        let served = Arc::new(Served {
            config: Arc::clone(config),
            engine,
            defaults,
            raw_prompt_warning: Once::new(),
            turn_format: OnceLock::new(),
        });
        self.lock().push(Arc::clone(&served));
        Ok(served)
    }

    /// Unloads idle models for as long as memory is short.
    fn load_engine(&self, config: &ModelConfig, spec: &Arc<ModelSpec>) -> Result<Engine> {
        loop {
            let planned_bytes = |served: &Arc<Served>| served.engine.planned_bytes();
            let taken: usize = self.lock().iter().map(planned_bytes).sum();
            let options = EngineOptions {
                context: config.context.or(self.options.context),
                memory: Some(self.memory.saturating_sub(taken)),
                ..self.options.clone()
            };
            let loaded = Engine::load(Arc::clone(spec), &self.device, &options);
            let is_short = matches!(&loaded, Err(error) if error.is::<MemoryShort>());
            if !is_short || !self.unload_least_recently_used() {
                return loaded;
            }
        }
    }

    /// Returns false if no model is idle. A model is idle when no request holds it.
    fn unload_least_recently_used(&self) -> bool {
        let is_idle = |served: &mut Arc<Served>| Arc::strong_count(served) == 1;
        let idle = self.lock().extract_if(.., is_idle).next();
        if let Some(served) = &idle {
            tracing::info!("unloading {}, which is idle, to make room", served.name());
        }
        idle.is_some()
    }
}
