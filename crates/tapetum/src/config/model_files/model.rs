//! One model of a LocalAI file, under LocalAI's names, and its conversion to a [`ModelConfig`].

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tapetum_models::GenerationDefaults;

use crate::json::{self, FieldError, FieldResult, Number, Seed, Texts, Whole};
use crate::service::{self, GoTemplate, ModelConfig, Templates};

/// These keys would change answers and are not implemented, so they are refused unless they ask for nothing.
const REFUSED_KEYS: [&str; 14] = [
    "lora_adapter",
    "lora_adapters",
    "quantization",
    "grammar",
    "cutstrings",
    "extract_regex",
    "trimspace",
    "trimsuffix",
    "rope_scaling",
    "parameters.grammar",
    "parameters.ignore_eos",
    "parameters.logit_bias",
    "parameters.negative_prompt",
    "template.reply_prefix",
];
/// These keys change nothing here, and get a notice.
const IDLE_KEYS: [&str; 9] = [
    "backend",
    "f16",
    "gpu_layers",
    "cuda",
    "debug",
    "embeddings",
    "mmap",
    "mmproj",
    "trust_remote_code",
];
/// These keys are for people who read the file.
const DESCRIPTIVE_KEYS: [&str; 2] = ["description", "usage"];

/// LocalAI's own sampling defaults, which apply in place of the checkpoint's.
const DEFAULT_TEMPERATURE: f32 = 0.9;
const DEFAULT_TOP_P: f32 = 0.95;
const DEFAULT_TOP_K: usize = 40;

/// The most aliases, and the most stop words, of one model.
const MAX_TEXTS: usize = 1000;

/// LocalAI takes both 0 and -1 for "not set".
type Count = Whole<-1>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    /// It is a string, or a number: YAML reads a name such as 4 or 1.5 as one.
    name: Value,
    aliases: Texts,
    context_size: Option<Count>,
    threads: Option<Count>,
    /// What goes before a message of each role. It is checked with the templates, which use it.
    roles: Value,
    system_prompt: Option<String>,
    stopwords: Texts,
    #[serde(deserialize_with = "null_as_default")]
    parameters: Parameters,
    #[serde(deserialize_with = "null_as_default")]
    template: Template,
    #[serde(flatten)]
    other_keys: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    model: Option<String>,
    context_size: Option<Count>,
    temperature: Option<Number<0, 1_000_000>>,
    top_p: Option<Number<0, 1>>,
    top_k: Option<Count>,
    min_p: Option<Number<0, 1>>,
    typical_p: Option<Number<0, 1>>,
    repeat_penalty: Option<Number<0, 1_000_000>>,
    presence_penalty: Option<Number<-2, 2>>,
    frequency_penalty: Option<Number<-2, 2>>,
    max_tokens: Option<Count>,
    seed: Option<Seed>,
    #[serde(flatten)]
    other_keys: Map<String, Value>,
}

/// Each template is in Go's syntax, or is the name of a `.tmpl` file in the models' folder.
#[derive(Default, Deserialize)]
struct Template {
    chat: Option<String>,
    chat_message: Option<String>,
    function: Option<String>,
    multimodal: Option<String>,
    completion: Option<String>,
    use_tokenizer_template: Option<bool>,
    join_chat_messages_by_character: Option<String>,
    #[serde(flatten)]
    other_keys: Map<String, Value>,
}

/// YAML reads a heading with nothing under it as null.
fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// `folder` is where the model's checkpoint and templates are looked for.
pub fn read(document: &Value, folder: &Path) -> Result<ModelConfig> {
    ensure!(
        document.is_object(),
        "a model must be a mapping with `name` and `parameters`"
    );
    let field_error = |error| anyhow!(service::Error::from(error).message);
    let model: Model = json::read(document).map_err(field_error)?;
    let mut config = model.config(folder).map_err(field_error)?;
    model.warn_of_unread_keys(&config.names[0]);
    config.templates = Arc::new(model.template.compile(model.roles, folder)?);
    Ok(config)
}

impl Model {
    /// Everything but the templates.
    fn config(&self, folder: &Path) -> FieldResult<ModelConfig> {
        for (key, value) in self.other_keys() {
            if REFUSED_KEYS.contains(&key.as_str()) && !json::is_off(value) {
                return Err(FieldError::unimplemented(&key));
            }
        }
        let parameters = &self.parameters;
        let typical_p = parameters.typical_p.map(Number::get);
        // LocalAI asks for a random seed with -1.
        let seed = parameters.seed.map(Seed::get);
        Ok(ModelConfig {
            source: parameters.source(folder)?,
            names: self.names()?,
            from_file: true,
            context: positive(self.context_size).or(positive(parameters.context_size)),
            threads: positive(self.threads),
            defaults: parameters.generation_defaults(),
            presence_penalty: parameters.presence_penalty.map(Number::get),
            frequency_penalty: parameters.frequency_penalty.map(Number::get),
            typical_p: typical_p.filter(|&share| share > 0.0),
            seed: seed.filter(|seed| seed.cast_signed() != -1),
            stop_texts: self.stopwords.check("stopwords", MAX_TEXTS)?,
            system_prompt: self.system_prompt.clone(),
            templates: Arc::default(),
        })
    }

    /// Its name, and then its aliases.
    fn names(&self) -> FieldResult<Vec<String>> {
        let name = match &self.name {
            Value::String(name) => name.clone(),
            Value::Number(number) => number.to_string(),
            other => return Err(FieldError::wrong("name", other, "a string")),
        };
        let mut names = vec![name];
        names.extend(self.aliases.check("aliases", MAX_TEXTS)?);
        Ok(names)
    }

    fn warn_of_unread_keys(&self, name: &str) {
        let keys = self.other_keys().into_iter().map(|(key, _)| key);
        let (idle, unknown): (Vec<String>, Vec<String>) = keys
            .filter(|key| !DESCRIPTIVE_KEYS.contains(&key.as_str()))
            .partition(|key| IDLE_KEYS.contains(&key.as_str()));
        if !idle.is_empty() {
            tracing::warn!("in {name:?}, the keys {idle:?} have no effect here");
        }
        if !unknown.is_empty() {
            tracing::warn!("in {name:?}, the keys {unknown:?} are not known, and are ignored");
        }
    }

    /// The keys that no field has taken, each with its section's name in front.
    fn other_keys(&self) -> Vec<(String, &Value)> {
        let sections = [
            ("", &self.other_keys),
            ("parameters.", &self.parameters.other_keys),
            ("template.", &self.template.other_keys),
        ];
        let mut keys = Vec::new();
        for (prefix, section) in sections {
            for (key, value) in section {
                keys.push((format!("{prefix}{key}"), value));
            }
        }
        keys
    }
}

impl Parameters {
    /// The checkpoint: a path in `folder` if there is one of that name, and otherwise a folder or a hub name.
    fn source(&self, folder: &Path) -> FieldResult<String> {
        let source = json::required(self.model.as_ref(), "parameters.model", "a string")?;
        if source.to_lowercase().ends_with(".gguf") {
            let problem = "is a GGUF file, which is not read; give the original checkpoint's hub name or folder";
            return Err(FieldError::new("parameters.model", problem));
        }
        let in_folder = folder.join(source);
        if in_folder.exists() {
            return Ok(in_folder.to_string_lossy().into_owned());
        }
        let name = source
            .trim_start_matches("huggingface://")
            .trim_start_matches("hf://");
        Ok(name.to_owned())
    }

    /// LocalAI turns off `top_p` and the repetition penalty with 0.
    fn generation_defaults(&self) -> GenerationDefaults {
        let top_p = self.top_p.map_or(DEFAULT_TOP_P, Number::get);
        let repetition_penalty = self.repeat_penalty.map(Number::get);
        GenerationDefaults {
            temperature: Some(self.temperature.map_or(DEFAULT_TEMPERATURE, Number::get)),
            top_p: Some(if top_p == 0.0 { 1.0 } else { top_p }),
            top_k: Some(self.top_k.map_or(DEFAULT_TOP_K, Count::count)),
            min_p: self.min_p.map(Number::get),
            repetition_penalty: repetition_penalty.filter(|&penalty| penalty > 0.0),
            max_new_tokens: positive(self.max_tokens),
        }
    }
}

impl Template {
    fn compile(self, roles: Value, folder: &Path) -> Result<Templates> {
        let compile = |key: &str, template: Option<String>| match template {
            Some(text) if !text.is_empty() => GoTemplate::read(&text, folder)
                .map(Some)
                .with_context(|| format!("`template.{key}`")),
            _ => Ok(None),
        };
        let mut templates = Templates::default();
        let uses_checkpoints_template = self.use_tokenizer_template == Some(true);
        if !uses_checkpoints_template {
            templates.chat = compile("chat", self.chat)?;
            templates.chat_message = compile("chat_message", self.chat_message)?;
            templates.function = compile("function", self.function)?;
            templates.multimodal = compile("multimodal", self.multimodal)?;
        }
        templates.completion = compile("completion", self.completion)?;

        let roles: Option<BTreeMap<String, String>> =
            serde_json::from_value(roles).context("`roles`")?;
        templates.roles = roles.unwrap_or_default();
        templates.separator = self
            .join_chat_messages_by_character
            .unwrap_or_else(|| "\n".to_owned());
        Ok(templates)
    }
}

fn positive(count: Option<Count>) -> Option<usize> {
    count.map(Count::count).filter(|&count| count > 0)
}
