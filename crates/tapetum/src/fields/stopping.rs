//! When an answer ends, and what its text shows.

use schemars::JsonSchema;
use serde::Deserialize;
use tapetum_engine::{RepetitionDetection, Stopping};

use super::unsupported::OtherFields;
use crate::json::{Count, FieldError, FieldResult, Texts, TokenId, Within, required, token_ids};
use crate::service::Limits;

/// Holding back text that may begin a stop text takes time in proportion to this.
pub const MAX_STOP_BYTES: usize = 4096;

/// What a route says about the number of tokens in an answer.
#[derive(Clone, Copy)]
pub struct AnswerLength {
    /// It applies if the request sets no limit. `None` is the rest of the context.
    pub default: Option<usize>,
    /// The lowest limit that a request may set.
    pub minimum: usize,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StoppingFields {
    /// The most tokens in an answer. Of its four names, the first that is set counts.
    max_completion_tokens: Count,
    max_tokens: Count,
    max_output_tokens: Count,
    max_new_tokens: Count,
    min_tokens: Count,
    ignore_eos: Option<bool>,
    stop_token_ids: Option<Vec<TokenId>>,
    stop: Texts,
    /// Another name for `stop`.
    stop_sequences: Texts,
    include_stop_str_in_output: Option<bool>,
    /// Unset, it skips all but the special tokens that a model writes as content.
    skip_special_tokens: Option<bool>,
    /// Ends an answer that has fallen into a loop, with the `finish_reason` `repetition`.
    repetition_detection: Option<RepetitionFields>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "RepetitionDetection")]
struct RepetitionFields {
    /// The most tokens in a pattern. 0 turns the detection off.
    max_pattern_size: Count,
    /// The fewest tokens in a pattern.
    min_pattern_size: Count,
    /// How many times in a row a pattern must stand at the answer's end. It is at least 2.
    min_count: Count,
    #[serde(flatten)]
    _other: OtherFields,
}

impl RepetitionFields {
    fn into_detection(self) -> FieldResult<Option<RepetitionDetection>> {
        let longest = self
            .max_pattern_size
            .check("max_pattern_size", 0..=usize::MAX)?;
        let longest = longest.unwrap_or(0);
        let shortest = self
            .min_pattern_size
            .check("min_pattern_size", 0..=longest)?;
        if longest == 0 {
            return Ok(None);
        }
        let count = self.min_count.check("min_count", 2..=usize::MAX)?;
        Ok(Some(RepetitionDetection {
            min_pattern_size: shortest.unwrap_or(0),
            max_pattern_size: longest,
            min_count: required(count, "min_count", "a whole number from 2 up")?,
        }))
    }
}

/// Reads `stop` or, if that is not set, `stop_sequences`.
pub fn check_stop_texts(
    stop: &Texts,
    stop_sequences: &Texts,
    limits: &Limits,
) -> FieldResult<Vec<String>> {
    let (path, field) = if stop.is_set() {
        ("stop", stop)
    } else {
        ("stop_sequences", stop_sequences)
    };
    let texts = field.check(path, limits.stop_texts)?;
    if texts.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        let problem = format!("has a text of more than {MAX_STOP_BYTES} bytes");
        return Err(FieldError::new(path, problem));
    }
    Ok(texts)
}

impl StoppingFields {
    fn max_tokens(&self, length: AnswerLength) -> FieldResult<Option<usize>> {
        let spellings = [
            ("max_completion_tokens", &self.max_completion_tokens),
            ("max_tokens", &self.max_tokens),
            ("max_output_tokens", &self.max_output_tokens),
            ("max_new_tokens", &self.max_new_tokens),
        ];
        match spellings.into_iter().find(|(_, field)| field.is_set()) {
            Some((path, field)) => field.check(path, length.minimum..=usize::MAX),
            None => Ok(length.default),
        }
    }

    pub fn into_stopping(self, length: AnswerLength, limits: &Limits) -> FieldResult<Stopping> {
        let max_tokens = self.max_tokens(length)?;
        let min_tokens = self
            .min_tokens
            .check("min_tokens", 0..=max_tokens.unwrap_or(usize::MAX))?;
        let keeps_stop = self.include_stop_str_in_output.unwrap_or(false);
        let repetition = self.repetition_detection.unwrap_or_default();
        Ok(Stopping {
            max_tokens,
            min_tokens: min_tokens.unwrap_or(0),
            ignore_end_tokens: self.ignore_eos.unwrap_or(false),
            tokens: token_ids(self.stop_token_ids.unwrap_or_default()),
            texts: check_stop_texts(&self.stop, &self.stop_sequences, limits)?.into(),
            keep_stop_text: keeps_stop,
            keep_stop_token: keeps_stop,
            skip_special_tokens: self.skip_special_tokens,
            markers: Vec::new(),
            repetition: repetition.into_detection().within("repetition_detection")?,
        })
    }
}
