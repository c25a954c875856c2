//! The fields that say how an answer is made. Chat and generate share them.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use serde_untagged::UntaggedEnumVisitor;
use tapetum_engine::Constraint;

use crate::fields::check_stop_texts;
use crate::fields::unsupported::{self, OtherFields};
use crate::json::{
    self, Count, FieldError, FieldResult, Number, Positive, Seed, Texts, Whole, Within,
};
use crate::service::{Format, GenerationOptions, Limits, SamplingOptions, Served, Thinking};

/// Ollama's default for `repeat_last_n`.
const PENALTY_WINDOW: usize = 64;
/// Ollama's -1, which asks for a random seed.
const NO_SEED: u64 = u64::MAX;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AnswerFields {
    /// The reply comes as lines of JSON, unless this is false.
    stream: Option<bool>,
    /// `json`, or a JSON Schema.
    format: Value,
    /// Whether the model reasons, or with what effort. Unset, the model's own default holds.
    think: Option<Think>,
    options: Option<Options>,
    logprobs: Option<bool>,
    /// How many of the likeliest tokens to report at each position.
    top_logprobs: Count,
    /// It has no effect: a model stays loaded until another needs its room.
    keep_alive: Value,
}

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
enum Think {
    Switch(bool),
    Effort(String),
}

impl<'de> Deserialize<'de> for Think {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const ALLOWED: &str = "true, false, low, medium, high or max";
        UntaggedEnumVisitor::new()
            .expecting(ALLOWED)
            .bool(|is_on| Ok(Self::Switch(is_on)))
            .string(|effort| match effort {
                "low" | "medium" | "high" | "max" => Ok(Self::Effort(effort.to_owned())),
                _ => Err(json::expected(ALLOWED)),
            })
            .deserialize(deserializer)
    }
}

/// Those that set up Ollama's runner, such as `num_ctx` and `num_gpu`, have no effect.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "OllamaOptions")]
struct Options {
    /// The most tokens in an answer. With -1 or -2, it may fill the context.
    num_predict: Option<Whole<-2>>,
    stop: Texts,
    /// 0 is greedy.
    temperature: Option<Number<0, 100>>,
    /// 0 and -1 turn it off.
    top_k: Option<Whole<-1>>,
    top_p: Option<Number<0, 1>>,
    min_p: Option<Number<0, 1>>,
    typical_p: Option<Positive<1>>,
    repeat_penalty: Option<Positive<1_000_000>>,
    presence_penalty: Option<Number<-100, 100>>,
    frequency_penalty: Option<Number<-100, 100>>,
    /// How many of the latest tokens the three penalties count. It is 64 by default, and -1 counts all.
    repeat_last_n: Option<Whole<-1>>,
    /// -1 is random.
    seed: Option<Seed>,
    /// Only 1 is accepted.
    tfs_z: Option<f64>,
    #[serde(flatten)]
    other: OtherFields,
}

impl Options {
    /// A penalty that comes from the checkpoint counts what its publisher meant it to.
    fn penalty_window(&self) -> Option<usize> {
        let has_penalty = self.repeat_penalty.is_some()
            || self.presence_penalty.is_some()
            || self.frequency_penalty.is_some();
        match self.repeat_last_n {
            Some(tokens) if tokens.is_negative() => Some(usize::MAX),
            Some(tokens) => Some(tokens.count()),
            None => has_penalty.then_some(PENALTY_WINDOW),
        }
    }

    fn max_tokens(&self, model: &Served) -> FieldResult<Option<usize>> {
        match self.num_predict {
            None => Ok(model.defaults.max_new_tokens),
            Some(tokens) if tokens.is_negative() => Ok(None),
            Some(tokens) if tokens.count() > 0 => Ok(Some(tokens.count())),
            Some(_) => {
                let allowed = "-1, -2, or a whole number from 1 up";
                Err(FieldError::wrong("num_predict", &0.into(), allowed))
            }
        }
    }

    fn into_options(self, model: &Served, limits: &Limits) -> FieldResult<GenerationOptions> {
        unsupported::check_generation(&self.other)?;
        if self.tfs_z.is_some_and(|share| share != 1.0) {
            return Err(FieldError::unimplemented("tfs_z"));
        }
        let mut options = GenerationOptions::default();
        options.stopping.max_tokens = self.max_tokens(model)?;
        options.stopping.texts = check_stop_texts(&self.stop, &Texts::default(), limits)?.into();
        options.sampling = SamplingOptions {
            temperature: self.temperature.map(Number::get),
            top_k: self.top_k.map(Whole::count),
            // With 0, the likeliest token is still kept.
            top_p: self.top_p.map(|share| share.get().max(f32::MIN_POSITIVE)),
            min_p: self.min_p.map(Number::get),
            typical_p: self.typical_p.map(Positive::get),
            repetition_penalty: self.repeat_penalty.map(Positive::get),
            presence_penalty: self.presence_penalty.map(Number::get),
            frequency_penalty: self.frequency_penalty.map(Number::get),
            penalty_window: self.penalty_window(),
            seed: self.seed.map(Seed::get).filter(|&seed| seed != NO_SEED),
            ..SamplingOptions::default()
        };
        Ok(options)
    }
}

fn read_format(sent: Value) -> FieldResult<Option<Format>> {
    let schema = match sent {
        Value::Null => return Ok(None),
        Value::String(word) if word.is_empty() => return Ok(None),
        Value::String(word) if word == "json" => json!({"type": "object"}),
        Value::Object(_) => sent,
        other => return Err(FieldError::wrong("format", &other, "json or a JSON schema")),
    };
    Ok(Some(Format {
        constraint: Constraint::JsonSchema(schema),
        field: "format".to_owned(),
    }))
}

impl AnswerFields {
    pub fn read(body: &Value) -> FieldResult<Self> {
        unsupported::refuse(json::object(body)?, &["_debug_render_only"])?;
        json::read(body)
    }

    pub fn is_streamed(&self) -> bool {
        self.stream.unwrap_or(true)
    }

    pub fn asks_to_unload(&self) -> bool {
        is_zero_duration(&self.keep_alive)
    }

    pub fn thinking(&self) -> Thinking {
        let mut thinking = Thinking::default();
        match &self.think {
            Some(Think::Switch(is_on)) => thinking.enabled = Some(*is_on),
            Some(Think::Effort(effort)) => thinking.effort = Some(effort.clone()),
            None => {}
        }
        thinking
    }

    pub fn into_options(self, model: &Served, limits: &Limits) -> FieldResult<GenerationOptions> {
        let sent = self.options.unwrap_or_default();
        let mut options = sent.into_options(model, limits).within("options")?;
        options.format = read_format(self.format)?;
        let top = self
            .top_logprobs
            .check("top_logprobs", 0..=limits.top_logprobs)?;
        if self.logprobs == Some(true) {
            options.scoring.answer = Some(top.unwrap_or(0));
        }
        Ok(options)
    }
}

/// Whether a `keep_alive` is a duration of 0, such as `0` or `"0s"`.
pub fn is_zero_duration(keep_alive: &Value) -> bool {
    let number = match keep_alive {
        Value::String(text) => text.trim_end_matches(char::is_alphabetic).parse().ok(),
        other => other.as_f64(),
    };
    number == Some(0.0)
}
