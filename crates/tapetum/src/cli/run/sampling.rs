//! The flags of `run` that say how an answer is drawn and where it ends.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::cli::schema::Schema;
use crate::config::values;
use crate::json::{Number, Positive, Seed, Whole};
use crate::service::{GenerationOptions, SamplingOptions, Thinking};

#[derive(Args)]
#[command(next_help_heading = "Answers")]
pub struct AnswerFlags {
    /// The most tokens in an answer [default: the rest of the context]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    max_tokens: Option<usize>,
    /// A JSON Schema that each answer follows: a file, or the JSON itself
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<PathBuf>,
    /// A text that ends an answer; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// From 0 to 2 [default: 0, which is greedy; the model's with one of the next three]
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true, value_parser = number::<Number<0, 2>>)]
    temperature: Option<Number<0, 2>>,
    /// Draw among this many of the likeliest tokens; 0 is all [default: the model's]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true, value_parser = number::<Whole<-1>>)]
    top_k: Option<Whole<-1>>,
    /// Draw among the likeliest tokens that add up to this share [default: the model's]
    #[arg(long, value_name = "SHARE", value_parser = number::<Positive<1>>)]
    top_p: Option<Positive<1>>,
    /// Leave out tokens below this share of the likeliest [default: the model's]
    #[arg(long, value_name = "SHARE", value_parser = number::<Number<0, 1>>)]
    min_p: Option<Number<0, 1>>,
    /// Above 1, tokens of the prompt and the answer are less likely again [default: the model's]
    #[arg(long, value_name = "NUMBER", value_parser = number::<Positive<1_000_000>>)]
    repetition_penalty: Option<Positive<1_000_000>>,
    /// From -2 to 2, against each token that the answer has already
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true, value_parser = number::<Number<-2, 2>>)]
    presence_penalty: Option<Number<-2, 2>>,
    /// From -2 to 2, against a token for each time that the answer has it
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true, value_parser = number::<Number<-2, 2>>)]
    frequency_penalty: Option<Number<-2, 2>>,
    /// Makes the draws repeatable [default: random]
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true, value_parser = number::<Seed>)]
    seed: Option<Seed>,
    /// Have a model that can reason do so before it answers [default: the model's]
    #[arg(long)]
    think: bool,
    /// Have it answer at once
    #[arg(long, conflicts_with = "think")]
    no_think: bool,
}

/// Reads a number as the type of a request's field, so that the two have the same range.
fn number<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    // JSON has no `.5`.
    let lenient = |_| text.parse::<f64>().map_or(Value::from(text), Value::from);
    let value: Value = serde_json::from_str(text).unwrap_or_else(lenient);
    T::deserialize(value).map_err(|error| error.to_string().replace("invalid value: value, ", ""))
}

impl AnswerFlags {
    pub fn options(&self) -> Result<GenerationOptions> {
        let schema = self.json_schema.as_deref().map(Schema::read).transpose()?;
        let mut options = GenerationOptions {
            sampling: self.sampling(),
            format: schema.as_ref().map(Schema::format),
            ..GenerationOptions::default()
        };
        // Without the flag an answer may fill the context, whatever the checkpoint's own limit is.
        options.stopping.max_tokens = self.max_tokens;
        options.stopping.texts = self.stop.clone().into();
        Ok(options)
    }

    pub fn thinking(&self) -> Thinking {
        let is_chosen = self.think || self.no_think;
        Thinking {
            enabled: is_chosen.then_some(self.think),
            ..Thinking::default()
        }
    }

    fn sampling(&self) -> SamplingOptions {
        // A filter would have no effect on a greedy answer.
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let default_temperature = if has_filter { None } else { Some(0.0) };
        SamplingOptions {
            temperature: self.temperature.map(Number::get).or(default_temperature),
            top_k: self.top_k.map(Whole::count),
            top_p: self.top_p.map(Positive::get),
            min_p: self.min_p.map(Number::get),
            repetition_penalty: self.repetition_penalty.map(Positive::get),
            presence_penalty: self.presence_penalty.map(Number::get),
            frequency_penalty: self.frequency_penalty.map(Number::get),
            seed: self.seed.map(Seed::get),
            ..SamplingOptions::default()
        }
    }
}
