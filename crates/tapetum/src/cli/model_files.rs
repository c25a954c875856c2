//! LocalAI's model files. Its routes are OpenAI's, so only the files are particular to it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tapetum_models::GenerationDefaults;
use tapetum_models::checkpoint::read_text;

use crate::field::Field;
use crate::service::{self, GoTemplate, ModelConfig, Templates};

/// Keys that change nothing here.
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
const READ_KEYS: &str = "name aliases description usage context_size threads roles system_prompt stopwords \
    parameters parameters.model parameters.context_size parameters.temperature parameters.top_p parameters.top_k \
    parameters.min_p parameters.repeat_penalty parameters.max_tokens parameters.seed \
    parameters.presence_penalty parameters.frequency_penalty parameters.typical_p \
    template template.chat template.chat_message template.function template.multimodal template.completion \
    template.use_tokenizer_template template.join_chat_messages_by_character";

/// Every model in a folder's YAML files, and in one more file.
pub fn read_configs(folder: Option<&Path>, file: Option<&Path>) -> Result<Vec<ModelConfig>> {
    let mut paths: Vec<PathBuf> = Vec::new();
    if let Some(folder) = folder {
        let entries = folder
            .read_dir()
            .with_context(|| format!("could not open --models-path {}", folder.display()))?;
        let is_model_file = |path: &PathBuf| {
            let name = path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .to_lowercase();
            !name.starts_with('.')
                && (name.ends_with(".yaml") || name.ends_with(".yml"))
                && path.is_file()
        };
        paths.extend(
            entries
                .flatten()
                .map(|entry| entry.path())
                .filter(is_model_file),
        );
        paths.sort();
    }
    if let Some(file) = file.filter(|file| {
        !paths
            .iter()
            .any(|path| path.canonicalize().ok() == file.canonicalize().ok())
    }) {
        paths.push(file.to_owned());
    }
    let (mut configs, mut files_by_name) = (Vec::new(), HashMap::new());
    for path in paths {
        let folder = folder.or(path.parent()).unwrap_or(Path::new("."));
        for config in read_file(&path, folder).with_context(|| path.display().to_string())? {
            for name in &config.names {
                if let Some(first) = files_by_name.insert(name.clone(), path.clone()) {
                    bail!(
                        "two models are named {name:?}, in {} and in {}",
                        first.display(),
                        path.display()
                    );
                }
            }
            configs.push(config);
        }
    }
    if let Some(empty) = file.or(folder).filter(|_| configs.is_empty()) {
        bail!(
            "there is no model in {}; a model file ends in .yaml or .yml, and has `name` and `parameters`",
            empty.display()
        );
    }
    Ok(configs)
}

fn read_file(path: &Path, folder: &Path) -> Result<Vec<ModelConfig>> {
    let mut models = Vec::new();
    for document in serde_yaml_ng::Deserializer::from_str(&read_text(path)?) {
        let mut document = serde_yaml_ng::Value::deserialize(document)?;
        document.apply_merge()?;
        match serde_json::to_value(document)? {
            Value::Array(list) => models.extend(list),
            Value::Null => {}
            model => models.push(model),
        }
    }
    let read = |model: &Value| {
        ensure!(
            model.is_object(),
            "a model must be a mapping with `name` and `parameters`"
        );
        let fields = Field::root(model);
        let config = read_model(&fields, folder).map_err(|error| anyhow!(error.message))?;
        let keys = |section: &Value| {
            section
                .as_object()
                .into_iter()
                .flat_map(|section| section.keys().cloned())
                .collect::<Vec<_>>()
        };
        let nested = ["parameters", "template"].iter().flat_map(|name| {
            keys(&model[name])
                .into_iter()
                .map(move |key| format!("{name}.{key}"))
        });
        let unread = keys(model)
            .into_iter()
            .chain(nested)
            .filter(|key| !READ_KEYS.split_whitespace().any(|read| read == key));
        let (idle, unknown): (Vec<String>, Vec<String>) =
            unread.partition(|key| IDLE_KEYS.contains(&key.as_str()));
        for (keys, what) in [
            (idle, "have no effect here"),
            (unknown, "are not known, and are ignored"),
        ] {
            if !keys.is_empty() {
                tracing::warn!("in {:?}, the keys {keys:?} {what}", config.names[0]);
            }
        }
        Ok(ModelConfig {
            templates: Arc::new(read_templates(&fields, folder)?),
            ..config
        })
    };
    models.iter().map(read).collect()
}

fn read_templates(model: &Field<'_>, folder: &Path) -> Result<Templates> {
    let section = model
        .get("template")
        .section()
        .map_err(|error| anyhow!(error.message))?;
    let text = |key: &str| {
        section
            .get(key)
            .text()
            .map_err(|error| anyhow!(error.message))
    };
    let uses_checkpoints = section
        .get("use_tokenizer_template")
        .flag()
        .map_err(|error| anyhow!(error.message))?;
    let template = |key: &str| -> Result<Option<GoTemplate>> {
        let text = text(key)?
            .filter(|text| !text.is_empty() && (key == "completion" || !uses_checkpoints));
        text.map(|text| GoTemplate::read(text, folder).with_context(|| format!("`template.{key}`")))
            .transpose()
    };
    Ok(Templates {
        chat: template("chat")?,
        chat_message: template("chat_message")?,
        function: template("function")?,
        multimodal: template("multimodal")?,
        completion: template("completion")?,
        roles: serde_json::from_value::<Option<_>>(model.get("roles").value.clone())
            .context("`roles`")?
            .unwrap_or_default(),
        separator: text("join_chat_messages_by_character")?
            .unwrap_or("\n")
            .to_owned(),
    })
}

fn read_model(model: &Field<'_>, folder: &Path) -> service::Result<ModelConfig> {
    model.refuse(&[
        "lora_adapter",
        "lora_adapters",
        "quantization",
        "grammar",
        "cutstrings",
        "extract_regex",
        "trimspace",
        "trimsuffix",
        "rope_scaling",
    ])?;
    model
        .get("parameters")
        .refuse(&["grammar", "ignore_eos", "logit_bias", "negative_prompt"])?;
    model.get("template").refuse(&["reply_prefix"])?;
    let (parameters, name) = (model.get("parameters").section()?, model.get("name"));
    let source = parameters.get("model").required_text()?;
    if source.to_lowercase().ends_with(".gguf") {
        return Err(parameters.get("model").error(
            "is a GGUF file, which is not read; give the original checkpoint's hub name or folder",
        ));
    }
    let in_folder = Some(folder.join(source))
        .filter(|path| path.exists())
        .map(|path| path.to_string_lossy().into_owned());
    // YAML reads a name such as 4 or 1.5 as a number.
    let name = if name.value.is_number() {
        name.value.to_string()
    } else {
        name.required_text()?.to_owned()
    };
    // LocalAI takes 0 and -1 for "not set".
    let count = |field: Field<'_>| {
        Ok::<_, service::Error>(
            field
                .integer(-1..=i64::MAX)?
                .filter(|&count| count > 0)
                .map(|count| count as usize),
        )
    };
    Ok(ModelConfig {
        names: [name]
            .into_iter()
            .chain(model.get("aliases").texts(1000)?)
            .collect(),
        source: in_folder.unwrap_or_else(|| {
            source
                .trim_start_matches("huggingface://")
                .trim_start_matches("hf://")
                .to_owned()
        }),
        from_file: true,
        context: count(model.get("context_size"))?.or(count(parameters.get("context_size"))?),
        threads: count(model.get("threads"))?,
        defaults: GenerationDefaults {
            temperature: parameters
                .get("temperature")
                .number(0.0..=1e6)?
                .or(Some(0.9)),
            top_p: parameters
                .get("top_p")
                .number(0.0..=1.0)?
                .map(|share| if share == 0.0 { 1.0 } else { share })
                .or(Some(0.95)),
            top_k: parameters
                .get("top_k")
                .integer(-1..=i64::MAX)?
                .map(|count| count.max(0) as usize)
                .or(Some(40)),
            min_p: parameters.get("min_p").number(0.0..=1.0)?,
            repetition_penalty: parameters
                .get("repeat_penalty")
                .number(0.0..=1e6)?
                .filter(|&penalty| penalty > 0.0),
            max_new_tokens: count(parameters.get("max_tokens"))?,
        },
        presence_penalty: parameters.get("presence_penalty").number(-2.0..=2.0)?,
        frequency_penalty: parameters.get("frequency_penalty").number(-2.0..=2.0)?,
        typical_p: parameters
            .get("typical_p")
            .number(0.0..=1.0)?
            .filter(|&share| share > 0.0),
        seed: parameters
            .get("seed")
            .seed()?
            .filter(|&seed| seed != u64::MAX),
        stop_texts: model.get("stopwords").texts(1000)?,
        system_prompt: model.get("system_prompt").text()?.map(str::to_owned),
        templates: Arc::default(),
    })
}
