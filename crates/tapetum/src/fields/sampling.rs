//! How each token is drawn.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::stopping::MAX_STOP_BYTES;
use crate::json::{
    self, FieldError, FieldResult, Number, Positive, Seed, Texts, TokenId, Whole, token_ids,
};
use crate::service::SamplingOptions;

const MAX_BAD_WORDS: usize = 1024;
/// As in OpenAI's API, a bias of this size forces or bans a token.
const MAX_BIAS: f32 = 100.0;

type Bias = Option<Number<-1_000_000_000, 1_000_000_000>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SamplingFields {
    /// For a token id, what is added to its logit. It is clamped to ±100.
    #[schemars(with = "Option<IndexMap<String, Bias>>")]
    logit_bias: Option<Map<String, Value>>,
    /// It counts the tokens of the prompt and of the answer.
    repetition_penalty: Option<Positive<1_000_000>>,
    /// LocalAI's name for `repetition_penalty`.
    repeat_penalty: Option<Positive<1_000_000>>,
    presence_penalty: Option<Number<-2, 2>>,
    frequency_penalty: Option<Number<-2, 2>>,
    allowed_token_ids: Option<Vec<TokenId>>,
    /// Each is banned with and without a space before it.
    bad_words: Texts,
    /// 0 is greedy.
    temperature: Option<Number<0, 2>>,
    /// 0 and -1 turn it off.
    top_k: Option<Whole<-1>>,
    top_p: Option<Positive<1>>,
    min_p: Option<Number<0, 1>>,
    typical_p: Option<Positive<1>>,
    seed: Option<Seed>,
}

/// A key is checked before its value, so that an error repeats no key but a token id.
fn check_logit_bias(biases: Map<String, Value>) -> FieldResult<Vec<(u32, f32)>> {
    let mut checked = Vec::new();
    for (key, value) in biases {
        let Ok(token) = key.parse::<u32>() else {
            let problem = "has a key that is not a token id";
            return Err(FieldError::new("logit_bias", problem));
        };
        let bias: Bias =
            json::read(&value).map_err(|error| error.within(format!("logit_bias.{token}")))?;
        let bias = bias.map_or(0.0, Number::get);
        checked.push((token, bias.clamp(-MAX_BIAS, MAX_BIAS)));
    }
    Ok(checked)
}

fn check_bad_words(field: &Texts) -> FieldResult<Vec<String>> {
    let words = field.check("bad_words", MAX_BAD_WORDS)?;
    if words.iter().any(|word| word.len() > MAX_STOP_BYTES) {
        let problem = format!("has a word of more than {MAX_STOP_BYTES} bytes");
        return Err(FieldError::new("bad_words", problem));
    }
    Ok(words)
}

impl SamplingFields {
    pub fn into_options(self) -> FieldResult<SamplingOptions> {
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            let allowed = "a list of at least one token id";
            return Err(FieldError::wrong_length("allowed_token_ids", 0, allowed));
        }
        let repetition_penalty = self.repetition_penalty.or(self.repeat_penalty);
        Ok(SamplingOptions {
            logit_bias: check_logit_bias(self.logit_bias.unwrap_or_default())?,
            repetition_penalty: repetition_penalty.map(Positive::get),
            presence_penalty: self.presence_penalty.map(Number::get),
            frequency_penalty: self.frequency_penalty.map(Number::get),
            penalty_window: None,
            allowed_tokens: self.allowed_token_ids.map(token_ids),
            bad_words: check_bad_words(&self.bad_words)?,
            temperature: self.temperature.map(Number::get),
            top_k: self.top_k.map(Whole::count),
            top_p: self.top_p.map(Positive::get),
            min_p: self.min_p.map(Number::get),
            typical_p: self.typical_p.map(Positive::get),
            seed: self.seed.map(Seed::get),
        })
    }
}
