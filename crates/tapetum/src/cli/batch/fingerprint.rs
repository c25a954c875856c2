//! What decides an answer. Fingerprints are stored in records, so a change to how one is made would refuse, or redo,
//! the output of every earlier release.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tapetum_models::GenerationDefaults;
use tapetum_models::checkpoint::Checkpoint;

use crate::server::Embedded;
use crate::service::{self, ModelConfig, Models, Served};

/// The first 128 bits of a BLAKE3 hash. It is stored as hexadecimal text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(u128);

impl Digest {
    pub fn of(content: &[u8]) -> Self {
        blake3::hash(content).into()
    }

    /// The order of keys counts, since a schema's decides the order of an answer's.
    pub fn of_json(value: &Value) -> Self {
        Self::of(value.to_string().as_bytes())
    }

    pub fn of_file(path: &Path) -> std::io::Result<Self> {
        Ok(blake3::Hasher::new()
            .update_reader(File::open(path)?)?
            .finalize()
            .into())
    }

    /// A record with no fingerprint has a mark instead: these 64 bits, which begin its `id`.
    pub fn mark(self) -> Self {
        Self(self.0 >> 64)
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(u128::from_be_bytes(std::array::from_fn(|index| {
            hash.as_bytes()[index]
        })))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        format!("{:032x}", digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of a line's route and body. For a folder, the request is among the job's settings.
    pub request: Option<Digest>,
    /// Of each local picture file, or `None` for one that could not be read.
    pub pictures: Vec<Option<Digest>>,
    pub job: Job,
}

/// The settings that can change an answer, under the names of their flags. Those that are unset are left out, so that a
/// release may add a flag. Texts and files are stored as digests.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Job(BTreeMap<String, String>);

impl Job {
    pub fn set(&mut self, name: &str, value: Option<impl ToString>) {
        self.0
            .extend(value.map(|value| (name.to_owned(), value.to_string())));
    }

    pub fn set_digest(&mut self, name: &str, value: Option<Value>) {
        self.set(
            name,
            value.map(|value| String::from(Digest::of_json(&value))),
        );
    }

    /// Adds the flags that `batch` shares with `serve`. Limits are left out, since they only refuse a request, and so are
    /// the device and the scheduler's settings, which change at most the rounding.
    pub fn set_engine_flags(&mut self, settings: &service::Settings, models: &Models) {
        let options = models.options();
        let pictures = &settings.pictures;
        self.set("--dtype", options.dtype);
        self.set("--quantization", options.quantization.as_ref());
        self.set("--max-model-len", options.context);
        self.set("--max-image-tokens", pictures.max_tokens);
        self.set("--fit-images", pictures.fit.then_some(true));
        // Pictures are shrunk to fit this limit.
        self.set(
            "--max-input-tokens",
            options.limits.tokens.filter(|_| pictures.fit),
        );
        self.set("--seed", settings.seed);
        let tool_format = settings
            .tool_format
            .and_then(|format| format.to_possible_value());
        self.set(
            "--tool-call-parser",
            tool_format.as_ref().map(|format| format.get_name()),
        );

        for (name, value) in pictures.layout.iter() {
            self.set(&format!("--mm-processor-kwargs.{name}"), Some(value));
        }
    }

    pub fn unset(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// A model is known by the content of its files, so it may be moved or renamed.
    fn set_model(&mut self, model: &Served) -> Result<()> {
        let spec = model.spec();
        let overrides = &spec.overrides;
        self.set_digest("model", Some(describe_files(&spec.checkpoint)?));
        self.set_digest(
            "model file",
            model
                .config
                .from_file
                .then(|| describe_config(&model.config)),
        );
        self.set_digest(
            "--tokenizer",
            overrides
                .tokenizer
                .as_ref()
                .map(describe_files)
                .transpose()?,
        );
        self.set("--tokenizer-mode", overrides.tekken.then_some("mistral"));
        self.set_digest(
            "--chat-template",
            overrides.chat_template.clone().map(Value::from),
        );
        let generation = overrides
            .generation
            .as_ref()
            .map(|_| describe_defaults(&spec.defaults));
        self.set_digest("--generation-config", generation);
        Ok(())
    }

    /// Says how each setting differs from the one in `earlier`.
    pub fn differences(&self, earlier: &Self) -> Vec<String> {
        let is_digest =
            |value: &str| value.len() == 32 && Digest::try_from(value.to_owned()).is_ok();
        let names: BTreeSet<&String> = self.0.keys().chain(earlier.0.keys()).collect();
        let describe = |name: &String| {
            let then = earlier.0.get(name).map_or("unset", String::as_str);
            let now = self.0.get(name).map_or("unset", String::as_str);
            if then == now {
                None
            } else if is_digest(then) || is_digest(now) {
                Some(format!("the {name} differs"))
            } else {
                Some(format!("{name} was {then} and is now {now}"))
            }
        };
        names.into_iter().filter_map(describe).collect()
    }
}

/// The digest of each file that the model was loaded from. Shards are large, so each is read by a thread of its own.
fn describe_files(checkpoint: &Checkpoint) -> Result<Value> {
    let describe = |name: String, path: PathBuf| {
        let digest =
            Digest::of_file(&path).with_context(|| format!("could not read {}", path.display()))?;
        Ok(json!([name, digest]))
    };
    std::thread::scope(|scope| {
        let files = checkpoint.used_files().into_iter();
        let threads: Vec<_> = files
            .map(|(name, path)| scope.spawn(move || describe(name, path)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("hashing does not panic"))
            .collect()
    })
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

/// What a LocalAI model file adds to its checkpoint.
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

/// The job as it is for each model. With LocalAI's model files, each line may name another one.
pub struct Jobs<'a> {
    engine: &'a Embedded,
    without_model: Rc<Job>,
    /// The name of the model, if there is only one.
    only_model: Option<String>,
    by_model: HashMap<Option<String>, Rc<Job>>,
}

impl<'a> Jobs<'a> {
    pub fn new(engine: &'a Embedded, without_model: Job) -> Self {
        let only_model = match engine.models().configs() {
            [config] => Some(config.names[0].clone()),
            _ => None,
        };
        Self {
            engine,
            without_model: Rc::new(without_model),
            only_model,
            by_model: HashMap::new(),
        }
    }

    /// `name` is the `model` of a request or of a reply. That model is loaded, since only this tells which files it uses.
    pub fn for_model(&mut self, name: Option<&str>) -> Result<Rc<Job>> {
        let name = self.only_model.as_deref().or(name).map(str::to_owned);
        if let Some(job) = self.by_model.get(&name) {
            return Ok(Rc::clone(job));
        }
        // A request for a model that is not served gets its error from the server.
        let Some(model) = self.engine.model(name.as_deref()) else {
            return Ok(Rc::clone(&self.without_model));
        };
        let mut job = Job::clone(&self.without_model);
        job.set_model(&model)?;
        Ok(Rc::clone(self.by_model.entry(name).or_insert(Rc::new(job))))
    }
}
