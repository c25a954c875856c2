//! A checkpoint's JSON settings. Errors name the file and the key.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tapetum_kernels::Activation;

/// No real width, count or side comes near this, and products of two stay far from overflow.
const MAX_COUNT: usize = 1 << 30;

#[derive(Clone, Debug)]
pub struct Settings {
    /// What an error puts before a key, such as `config.json: text_config.`
    place: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let values = serde_json::from_str(text)
            .with_context(|| format!("{file} is not a valid JSON object"))?;
        Ok(Self {
            values,
            ..Self::empty(file)
        })
    }

    pub fn empty(file: &str) -> Self {
        Self {
            place: format!("{file}: "),
            values: Map::new(),
        }
    }

    /// The key as an error should name it.
    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.place)
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Returns `None` for a key that is absent or null.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// Returns a nested object, which is empty if there is none.
    pub fn section(&self, key: &str) -> Self {
        let values = self
            .value(key)
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default();
        Self {
            place: format!("{}.", self.name(key)),
            values,
        }
    }

    /// Published files leave out what equals the default of their class in `transformers`. A null stays null.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.values.remove(key);
        self
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.value(key)
            .map(|value| T::deserialize(value).with_context(|| self.name(key)))
            .transpose()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?
            .with_context(|| format!("{} is missing or null", self.name(key)))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// Reads a size or a number of things, which is at least 1.
    pub fn count(&self, key: &str) -> Result<usize> {
        let count: f64 = self.get(key)?;
        let valid = count.fract() == 0.0 && (1.0..=MAX_COUNT as f64).contains(&count);
        ensure!(
            valid,
            "{} is {count}, but must be a whole number from 1 to {MAX_COUNT}",
            self.name(key)
        );
        Ok(count as usize)
    }

    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.has(key) {
            self.count(key)
        } else {
            Ok(default)
        }
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        Ok(match self.get::<String>(key)?.as_str() {
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
            "quick_gelu" => Activation::QuickGelu,
            "silu" | "swish" => Activation::Silu,
            "relu" => Activation::Relu,
            _ => return Err(self.unsupported(key)),
        })
    }

    pub fn unsupported(&self, key: &str) -> anyhow::Error {
        anyhow!(
            "{} is {}, which tapetum does not implement",
            self.name(key),
            self.value(key).unwrap_or(&Value::Null)
        )
    }

    /// Refuses any value but the one that is implemented, for a setting that changes results. It may be absent.
    pub fn require<T: DeserializeOwned + PartialEq>(
        &self,
        key: &str,
        implemented: T,
    ) -> Result<()> {
        match self.optional::<T>(key)? {
            Some(value) if value != implemented => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    /// Refuses a setting that changes results whenever it is given.
    pub fn forbid(&self, key: &str) -> Result<()> {
        if self.has(key) {
            Err(self.unsupported(key))
        } else {
            Ok(())
        }
    }
}
