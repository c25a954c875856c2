//! One model of a LocalAI file, under LocalAI's names, and its conversion to a [`ModelConfig`].

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tapetum_models::GenerationDefaults;
use tapetum_models::template::TemplateOverrides;

use crate::json::{self, FieldError, FieldResult, Number, Seed, Texts, Whole};
use crate::service::{self, GoTemplate, ModelConfig, Templates};

/// These keys would change answers and are not implemented, so they are refused unless they ask for nothing.
const REFUSED_KEYS: [&str; 15] = [
    "lora_adapter",
    "lora_adapters",
    "quantization",
    "grammar",
    "cutstrings",
    "extract_regex",
    "trimspace",
    "trimsuffix",
    "rope_scaling",
    "parameters.echo",
    "parameters.grammar",
    "parameters.ignore_eos",
    "parameters.logit_bias",
    "parameters.negative_prompt",
    "template.reply_prefix",
];
/// These keys change nothing here, and get a notice. The server's flags decide how all of its models run.
const IDLE_KEYS: &[&str] = &[
    "backend",
    "cache_type_k",
    "cache_type_v",
    "concurrency_groups",
    "cuda",
    "debug",
    "disable_log_stats",
    "download_files",
    "draft_model",
    "dtype",
    "embeddings",
    "enforce_eager",
    "f16",
    "flash_attention",
    "gpu_layers",
    "gpu_memory_utilization",
    "grpc",
    "load_format",
    "low_vram",
    "main_gpu",
    "mmap",
    "mmlock",
    "mmproj",
    "n_draft",
    "no_kv_offloading",
    "no_mulmatq",
    "numa",
    "options",
    "pinned",
    "prompt_cache_all",
    "prompt_cache_path",
    "prompt_cache_ro",
    "swap_space",
    "tensor_parallel_size",
    "tensor_split",
    "trust_remote_code",
    "parameters.batch",
    "parameters.f16",
    "parameters.mmap",
    "template.edit",
    "template.image",
];
/// These keys are in the [`Header`], or describe the model to people.
const UNREMARKED_KEYS: &[&str] = &[
    "name",
    "alias",
    "aliases",
    "disabled",
    "description",
    "usage",
    "known_usecases",
    "known_input_modalities",
    "known_output_modalities",
];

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
struct HeaderFields {
    alias: Value,
    aliases: Texts,
    disabled: Option<bool>,
}

/// The keys that decide whether the rest of a model's are read.
pub struct Header {
    pub name: String,
    /// The name of the model that answers for this one.
    pub alias: Option<String>,
    /// They come from `aliases`, which is our own key.
    pub other_names: Vec<String>,
    pub is_disabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    /// This is the context for LocalAI's vLLM backend, and `context_size` is that for the others.
    max_model_len: Option<Count>,
    context_size: Option<Count>,
    threads: Option<Count>,
    /// What goes before a message of each role. It is checked with the templates, which use it.
    roles: Value,
    system_prompt: Option<String>,
    stopwords: Texts,
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    reasoning: Reasoning,
    #[serde(deserialize_with = "null_as_default")]
    pii: Redaction,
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

#[derive(Default, Deserialize)]
struct Reasoning {
    disable: Option<bool>,
    #[serde(flatten)]
    other_keys: Map<String, Value>,
}

/// LocalAI can take personal data out of prompts, and a model that asks for that must not be served without it.
#[derive(Default, Deserialize)]
struct Redaction {
    enabled: Option<bool>,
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

fn in_words(error: FieldError) -> anyhow::Error {
    anyhow!(service::Error::from(error).message)
}

/// YAML reads a name such as 4 or 1.5 as a number.
fn as_name(value: &Value) -> Option<String> {
    match value {
        Value::String(name) if !name.is_empty() => Some(name.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

pub fn name(document: &Value) -> Option<String> {
    as_name(&document["name"])
}

impl Header {
    pub fn read(document: &Value) -> Result<Self> {
        let fields: HeaderFields = json::read(document).map_err(in_words)?;
        let wrong = |key: &str| in_words(FieldError::wrong(key, &document[key], "a model's name"));
        let alias = as_name(&fields.alias);
        if alias.is_none() && !json::is_off(&fields.alias) {
            return Err(wrong("alias"));
        }
        Ok(Self {
            name: name(document).ok_or_else(|| wrong("name"))?,
            alias,
            other_names: fields
                .aliases
                .check("aliases", MAX_TEXTS)
                .map_err(in_words)?,
            is_disabled: fields.disabled == Some(true),
        })
    }
}

/// `folder` is where the model's checkpoint and templates are looked for.
pub fn read(name: &str, document: &Value, folder: &Path) -> Result<ModelConfig> {
    let model: Model = json::read(document).map_err(in_words)?;
    let mut config = model.config(name, folder).map_err(in_words)?;
    model.warn_of_unread_keys(name);
    config.templates = Arc::new(model.template.compile(model.roles, folder)?);
    Ok(config)
}

impl Model {
    /// Everything but the templates.
    fn config(&self, name: &str, folder: &Path) -> FieldResult<ModelConfig> {
        for (key, value) in self.other_keys() {
            if REFUSED_KEYS.contains(&key.as_str()) && !json::is_off(value) {
                return Err(FieldError::unimplemented(&key));
            }
        }
        if self.pii.enabled == Some(true) {
            return Err(FieldError::unimplemented("pii"));
        }
        let parameters = &self.parameters;
        let contexts = [
            self.max_model_len,
            self.context_size,
            parameters.context_size,
        ];
        let typical_p = parameters.typical_p.map(Number::get);
        // LocalAI asks for a random seed with -1.
        let seed = parameters.seed.map(Seed::get);
        Ok(ModelConfig {
            source: parameters.source(folder)?,
            names: vec![name.to_owned()],
            from_file: true,
            context: contexts.into_iter().find_map(positive),
            threads: positive(self.threads),
            defaults: parameters.generation_defaults(),
            presence_penalty: parameters.presence_penalty.map(Number::get),
            frequency_penalty: parameters.frequency_penalty.map(Number::get),
            typical_p: typical_p.filter(|&share| share > 0.0),
            seed: seed.filter(|seed| seed.cast_signed() != -1),
            stop_texts: self.stopwords.check("stopwords", MAX_TEXTS)?,
            system_prompt: self.system_prompt.clone(),
            template_overrides: TemplateOverrides {
                variables: self.template_variables(),
                content_format: None,
            },
            ..ModelConfig::default()
        })
    }

    /// LocalAI gives its settings of reasoning to the checkpoint's template, over `chat_template_kwargs`.
    fn template_variables(&self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.clone().unwrap_or_default();
        let mut thinks = self.reasoning.disable.map(|is_disabled| !is_disabled);
        if let Some(effort) = &self.reasoning_effort
            && !effort.is_empty()
        {
            variables.insert("reasoning_effort".to_owned(), effort.as_str().into());
            thinks = Some(thinks != Some(false) && !effort.eq_ignore_ascii_case("none"));
        }
        if let Some(thinks) = thinks {
            variables.insert("enable_thinking".to_owned(), thinks.into());
        }
        variables
    }

    fn warn_of_unread_keys(&self, name: &str) {
        let keys = self.other_keys().into_iter().map(|(key, _)| key);
        let (idle, unknown): (Vec<String>, Vec<String>) = keys
            .filter(|key| !UNREMARKED_KEYS.contains(&key.as_str()))
            .partition(|key| IDLE_KEYS.contains(&key.as_str()));
        if !idle.is_empty() {
            tracing::warn!("in {name:?}, the keys {idle:?} have no effect here");
        }
        if !unknown.is_empty() {
            tracing::warn!(
                "in {name:?}, the keys {unknown:?} are not implemented, and are ignored"
            );
        }
    }

    /// The keys that no field has taken, each with its section's name in front.
    fn other_keys(&self) -> Vec<(String, &Value)> {
        let sections = [
            ("", &self.other_keys),
            ("parameters.", &self.parameters.other_keys),
            ("reasoning.", &self.reasoning.other_keys),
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
