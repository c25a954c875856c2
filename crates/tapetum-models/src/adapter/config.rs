//! Reads adapter_config.json, and refuses what is more than a plain LoRA.

use anyhow::{Context, Result, bail, ensure};
use fancy_regex::Regex;
use serde_json::Value;

use crate::checkpoint::Settings;

pub const ADVICE: &str =
    "merge the adapter into its base with PEFT's merge_and_unload(), and serve the result";

/// Each of these keys changes results whenever it is set, by what it stands for.
const REFUSED: [(&str, &str); 11] = [
    ("use_dora", "DoRA"),
    ("modules_to_save", "modules that are trained whole"),
    ("lora_bias", "trained biases"),
    ("trainable_token_indices", "trained tokens"),
    ("target_parameters", "LoRA on stacked experts"),
    ("layer_replication", "repeated layers"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("use_qalora", "QA-LoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("arrow_config", "routing among adapters"),
    ("kasa_config", "KaSA"),
];

/// These initialisations leave the base's weights as they are. Others, such as PiSSA, subtract from them.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// A number that some modules have a value of their own for.
struct ByModule {
    default: f64,
    /// The first pattern that matches the end of a module's name counts.
    patterns: Vec<(Regex, f64)>,
}

impl ByModule {
    fn read(settings: &Settings, key: &str, patterns_key: &str) -> Result<Self> {
        let given = settings.or(patterns_key, serde_json::Map::new())?;
        let section = settings.section(patterns_key);
        let mut patterns = Vec::new();
        for pattern in given.keys() {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                .with_context(|| format!("{} is no regular expression", section.name(pattern)))?;
            patterns.push((regex, section.get(pattern)?));
        }
        Ok(Self {
            // Both the rank and alpha are 8 by default.
            default: settings.or(key, 8.0)?,
            patterns,
        })
    }

    fn of(&self, module: &str) -> Result<f64> {
        for (pattern, value) in &self.patterns {
            if pattern.is_match(module)? {
                return Ok(*value);
            }
        }
        Ok(self.default)
    }
}

pub struct AdapterConfig {
    pub base: Option<String>,
    pub base_revision: Option<String>,
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilized: bool,
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Bool(is_on) => *is_on,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}

fn check_is_plain(settings: &Settings) -> Result<()> {
    let refuse = |key: &str, feature: &str| {
        bail!(
            "{} is {}, but tapetum does not implement {feature}; {ADVICE}",
            settings.name(key),
            settings.value(key).unwrap_or(&Value::Null)
        )
    };
    if settings.get::<String>("peft_type")? != "LORA" {
        return refuse("peft_type", "any method but LORA");
    }
    for (key, feature) in REFUSED {
        if settings.value(key).is_some_and(is_set) {
            return refuse(key, feature);
        }
    }
    if settings.or("bias", "none".to_owned())? != "none" {
        return refuse("bias", "trained biases");
    }
    if let Some(Value::String(method)) = settings.value("init_lora_weights")
        && !PLAIN_INITIALISATIONS.contains(&method.to_lowercase().as_str())
    {
        return refuse("init_lora_weights", "that change to the base's weights");
    }
    Ok(())
}

impl AdapterConfig {
    pub fn read(settings: &Settings) -> Result<Self> {
        check_is_plain(settings)?;
        let base: Option<String> = settings.optional("base_model_name_or_path")?;
        Ok(Self {
            base: base.filter(|name| !name.is_empty()),
            base_revision: settings.optional("revision")?,
            ranks: ByModule::read(settings, "r", "rank_pattern")?,
            alphas: ByModule::read(settings, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: settings.or("use_rslora", false)?,
        })
    }

    /// Returns the factor of a module's term. `rank` is that of its tensors.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let stated = self.ranks.of(module)?;
        ensure!(
            stated == rank as f64,
            "the tensors of {module} have rank {rank}, but `r` and `rank_pattern` give {stated}"
        );
        let divisor = if self.is_rank_stabilized {
            stated.sqrt()
        } else {
            stated
        };
        Ok((self.alphas.of(module)? / divisor) as f32)
    }
}
