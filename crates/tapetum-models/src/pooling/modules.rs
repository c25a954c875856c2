//! Reads the files in which sentence-transformers says how a model pools, and how its prompts are made.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::checkpoint::{Checkpoint, Settings};

const MODULES_FILE: &str = "modules.json";
/// These processing options pad a batch or cut a long input. Here nothing is padded, and only a request cuts.
const BATCHING_KEYS: [&str; 6] = [
    "max_length",
    "padding",
    "padding_side",
    "restore_suffix",
    "return_tensors",
    "truncation",
];

/// Which of a prompt's final states make its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingMode {
    Last,
    Mean,
}

/// How an input becomes a prompt.
#[derive(Default)]
pub struct PromptSettings {
    /// Whether an input is a user's turn in the chat template. Otherwise it is plain text after its instruction.
    pub uses_template: bool,
    pub add_generation_prompt: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
    /// The instructions that a request may name. sentence-transformers calls them prompts.
    pub instructions: BTreeMap<String, String>,
    pub default_instruction: Option<String>,
    /// The source of a template that is used in place of the checkpoint's default one.
    pub(crate) template: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

#[derive(Default)]
pub struct Modules {
    /// The Pooling module's settings. They are checked only if no flag replaces them.
    pub pooling: Option<Settings>,
    pub normalizes: bool,
    /// The tokens of the LogitScore module: the one for "no", if it has one, and then the one for "yes".
    pub score_tokens: Option<Vec<u32>>,
    pub dimensions: Option<usize>,
    pub prompts: PromptSettings,
}

pub fn lists_modules(checkpoint: &Checkpoint) -> Result<bool> {
    Ok(checkpoint.file(MODULES_FILE)?.is_some())
}

impl Modules {
    /// Returns `None` if the checkpoint lists no modules.
    pub fn read(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let Some(text) = checkpoint.text(MODULES_FILE)? else {
            return Ok(None);
        };
        let entries: Vec<Entry> = serde_json::from_str(&text)
            .with_context(|| format!("{MODULES_FILE} is not a valid list of modules"))?;
        let mut modules = Self::default();
        for entry in &entries {
            modules.add(checkpoint, entry)?;
        }

        let model = checkpoint.settings("config_sentence_transformers.json")?;
        if model.has("truncate_dim") {
            modules.dimensions = Some(model.count("truncate_dim")?);
        }
        modules.prompts.read_instructions(&model)?;
        modules.prompts.read_processing(checkpoint)?;
        Ok(Some(modules))
    }

    fn add(&mut self, checkpoint: &Checkpoint, entry: &Entry) -> Result<()> {
        // A class has had several paths within the library. One outside it is the checkpoint's own code.
        let in_library = entry.class.strip_prefix("sentence_transformers.");
        match in_library.and_then(|path| path.rsplit('.').next()) {
            Some("Transformer") => ensure!(
                entry.path.is_empty(),
                "{MODULES_FILE} has its Transformer in {:?}, which tapetum does not implement; give that folder",
                entry.path
            ),
            Some("Pooling") => self.pooling = Some(entry.settings(checkpoint)?),
            Some("Normalize") => self.normalizes = true,
            Some("LogitScore") => {
                let settings = entry.settings(checkpoint)?;
                let mut tokens = Vec::from_iter(settings.optional::<u32>("false_token_id")?);
                tokens.push(settings.get("true_token_id")?);
                self.score_tokens = Some(tokens);
            }
            _ => bail!(
                "{MODULES_FILE} has the module {}, which tapetum does not implement; it has Transformer, Pooling, \
                 Normalize and LogitScore",
                entry.class
            ),
        }
        Ok(())
    }
}

impl Entry {
    fn settings(&self, checkpoint: &Checkpoint) -> Result<Settings> {
        let name = format!("{}/config.json", self.path);
        Settings::parse(&name, &named_file(checkpoint, MODULES_FILE, &name)?)
    }
}

/// Reads a file whose name stands in the file `named_in`.
fn named_file(checkpoint: &Checkpoint, named_in: &str, name: &str) -> Result<String> {
    let mut parts = Path::new(name).components();
    ensure!(
        parts.all(|part| matches!(part, Component::Normal(_))),
        "{named_in} names {name:?}, which is outside the checkpoint"
    );
    let text = checkpoint.text(name)?;
    text.with_context(|| {
        format!(
            "{} has no {name}, which {named_in} names",
            checkpoint.describe()
        )
    })
}

impl PoolingMode {
    /// Reads the Pooling module's settings, which have a switch for each mode or, lately, the mode's name.
    pub(super) fn of_module(settings: &Settings) -> Result<Self> {
        let mut modes = Vec::new();
        match settings.value("pooling_mode") {
            Some(Value::String(name)) => modes.push(name.clone()),
            Some(_) => modes = settings.get("pooling_mode")?,
            None => {
                for key in settings.keys() {
                    if let Some(name) = key.strip_prefix("pooling_mode_")
                        && settings.or(key, false)?
                    {
                        modes.push(name.to_owned());
                    }
                }
            }
        }
        match modes.join(" and ").as_str() {
            "lasttoken" => Ok(Self::Last),
            "" | "mean" | "mean_tokens" => {
                settings.require("include_prompt", true)?;
                Ok(Self::Mean)
            }
            other => bail!(
                "{} is {other}, which tapetum does not implement; it has lasttoken and mean",
                settings.name("pooling_mode")
            ),
        }
    }
}

impl PromptSettings {
    fn read_instructions(&mut self, model: &Settings) -> Result<()> {
        let listed: BTreeMap<String, Option<String>> = model.or("prompts", BTreeMap::new())?;
        if let Some(name) = model.optional::<String>("default_prompt_name")? {
            let text = listed.get(&name).with_context(|| {
                let key = model.name("default_prompt_name");
                format!("{key} is {name:?}, which is not among the prompts")
            })?;
            self.default_instruction.clone_from(text);
        }
        for (name, text) in listed {
            self.instructions.extend(text.map(|text| (name, text)));
        }
        Ok(())
    }

    fn read_processing(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        const FILE: &str = "sentence_bert_config.json";
        let transformer = checkpoint.settings(FILE)?;
        transformer.require("do_lower_case", false)?;
        transformer.forbid("query_expansion")?;
        self.uses_template = transformer.section("modality_config").has("message");

        let processing = transformer.section("processing_kwargs");
        for group in processing.keys() {
            let options = processing.section(group);
            for key in options.keys().filter(|key| !BATCHING_KEYS.contains(key)) {
                match (group, key) {
                    ("chat_template", "add_generation_prompt") => {
                        self.add_generation_prompt = options.or(key, false)?;
                    }
                    ("chat_template", "chat_template") => {
                        self.template = match options.optional::<String>(key)? {
                            Some(source) if source.contains('{') => Some(source),
                            Some(name) if name != "default" => {
                                let file = format!("additional_chat_templates/{name}.jinja");
                                Some(named_file(checkpoint, FILE, &file)?)
                            }
                            _ => None,
                        };
                    }
                    ("chat_template", _) => {
                        let value = options.value(key).cloned().unwrap_or_default();
                        self.variables.insert(key.to_owned(), value);
                    }
                    _ => options.forbid(key)?,
                }
            }
        }
        Ok(())
    }
}
