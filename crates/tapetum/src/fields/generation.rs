//! All that decides how a prompt is answered. Chat, completions and responses share it.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tapetum_engine::{End, Scoring};

use super::formats::FormatFields;
use super::prediction::Prediction;
use super::sampling::SamplingFields;
use super::stopping::{AnswerLength, StoppingFields};
use super::unsupported;
use crate::json::{self, Count, FieldError, FieldResult, Keyword, Number, Whole, Within};
use crate::service::{GenerationOptions, Limits, Truncation};

const MAX_SALT_BYTES: usize = 1024;

#[derive(JsonSchema)]
pub struct GenerationFields {
    #[schemars(flatten)]
    sampling: SamplingFields,
    #[schemars(flatten)]
    stopping: StoppingFields,
    #[schemars(flatten)]
    format: FormatFields,
    #[schemars(flatten)]
    choices: ChoiceFields,
    #[schemars(flatten)]
    prompt: PromptFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct ChoiceFields {
    /// How many answers are returned.
    n: Count,
    /// How many answers are drawn, of which the likeliest are returned. In a beam search it is the number of beams.
    best_of: Count,
    use_beam_search: Option<bool>,
    length_penalty: Option<Number<-10, 10>>,
    /// The reply comes as server-sent events.
    stream: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct PromptFields {
    /// How many of the likeliest tokens to report at each position of the prompt.
    prompt_logprobs: Count,
    /// How many tokens of the prompt are kept. -1 keeps as many as fit.
    truncate_prompt_tokens: Option<KeptTokens>,
    /// `auto` keeps as many tokens as fit.
    truncation: Option<Keyword<TruncationMode>>,
    /// The side that is cut.
    truncation_side: Option<Keyword<Side>>,
    /// Requests share cached work only if this is equal.
    cache_salt: Option<String>,
    /// Text that the answer is likely to repeat in part. It saves steps, and changes no answer.
    prediction: Option<Prediction>,
}

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline)]
pub struct KeptTokens(#[schemars(with = "Whole<-1>")] pub usize);

impl<'de> Deserialize<'de> for KeptTokens {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match json::whole_number(&Value::deserialize(deserializer)?) {
            Some(-1) => Ok(Self(usize::MAX)),
            Some(tokens @ 1..) => Ok(Self(tokens as usize)),
            _ => Err(json::expected("-1, or a whole number from 1 up")),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TruncationMode {
    Auto,
    Disabled,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Left,
    Right,
}

impl PromptFields {
    fn truncation(&self) -> Option<Truncation> {
        let tokens = match self.truncate_prompt_tokens {
            Some(KeptTokens(tokens)) => tokens,
            None if self.truncation == Some(Keyword(TruncationMode::Auto)) => usize::MAX,
            None => return None,
        };
        let keep = match self.truncation_side {
            Some(Keyword(Side::Right)) => End::First,
            Some(Keyword(Side::Left)) | None => End::Last,
        };
        Some(Truncation { tokens, keep })
    }
}

pub fn checked_salt(salt: Option<&str>) -> FieldResult<String> {
    let salt = salt.unwrap_or_default();
    if salt.len() > MAX_SALT_BYTES {
        let allowed = format!("at most {MAX_SALT_BYTES} bytes");
        return Err(FieldError::wrong("cache_salt", &salt.into(), allowed));
    }
    Ok(salt.to_owned())
}

impl GenerationFields {
    pub fn read(body: &Value) -> FieldResult<Self> {
        unsupported::check_generation(json::object(body)?)?;
        Ok(Self {
            sampling: json::read(body)?,
            stopping: json::read(body)?,
            format: json::read(body)?,
            choices: json::read(body)?,
            prompt: json::read(body)?,
        })
    }

    pub fn is_streamed(&self) -> bool {
        self.choices.stream.unwrap_or(false)
    }

    /// The answer's own log-probabilities are left to the caller, since each route asks for them in its own way.
    pub fn into_options(
        self,
        length: AnswerLength,
        limits: &Limits,
    ) -> FieldResult<GenerationOptions> {
        let is_streamed = self.is_streamed();
        let stopping = self.stopping.into_stopping(length, limits)?;

        let fields = self.choices;
        let choices = fields.n.check("n", 1..=limits.choices)?.unwrap_or(1);
        let best_of = fields.best_of.check("best_of", choices..=limits.choices)?;
        let best_of = best_of.unwrap_or(choices);
        let uses_beams = fields.use_beam_search.unwrap_or(false);
        let length_penalty = fields.length_penalty.map_or(1.0, Number::get);
        if is_streamed && best_of > choices && !uses_beams {
            let problem = "is above `n`, so the answers cannot be streamed";
            return Err(FieldError::new("best_of", problem));
        }

        let mut prompt = self.prompt;
        let prediction = prompt.prediction.take().map(Prediction::into_text);
        let prompt_logprobs = prompt
            .prompt_logprobs
            .check("prompt_logprobs", 0..=limits.top_logprobs)?;
        if is_streamed && prompt_logprobs.is_some() {
            let problem = "cannot be streamed; leave out one of the two";
            return Err(FieldError::new("prompt_logprobs", problem));
        }

        Ok(GenerationOptions {
            sampling: self.sampling.into_options()?,
            stopping,
            scoring: Scoring {
                prompt: prompt_logprobs,
                ..Scoring::default()
            },
            choices,
            best_of,
            length_penalty: uses_beams.then_some(length_penalty),
            truncation: prompt.truncation(),
            cache_salt: checked_salt(prompt.cache_salt.as_deref())?,
            prediction: prediction.transpose().within("prediction")?,
            format: self.format.into_format(limits)?,
        })
    }
}
