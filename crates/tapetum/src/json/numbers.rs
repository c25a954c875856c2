//! Numbers that check their range as they are read, and state it in their schema.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::read::expected;

/// Some clients write a whole number as `100.0`.
pub fn whole_number(value: &Value) -> Option<i64> {
    if let Some(number) = value.as_i64() {
        return Some(number);
    }
    let number = value.as_f64()?;
    (number.fract() == 0.0).then_some(number as i64)
}

pub(super) fn describe_whole_numbers(min: i64, max: i64) -> String {
    if max == i64::MAX {
        format!("a whole number from {min} up")
    } else {
        format!("a whole number from {min} to {max}")
    }
}

/// A number from `MIN` to `MAX`.
#[derive(Clone, Copy)]
pub struct Number<const MIN: i64, const MAX: i64>(f32);

impl<const MIN: i64, const MAX: i64> Number<MIN, MAX> {
    pub fn get(self) -> f32 {
        self.0
    }
}

impl<'de, const MIN: i64, const MAX: i64> Deserialize<'de> for Number<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)?.as_f64() {
            Some(number) if (MIN as f64..=MAX as f64).contains(&number) => Ok(Self(number as f32)),
            _ => Err(expected(&format!("a number from {MIN} to {MAX}"))),
        }
    }
}

impl<const MIN: i64, const MAX: i64> JsonSchema for Number<MIN, MAX> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("Number from {MIN} to {MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "number", "minimum": MIN, "maximum": MAX})
    }
}

/// A number above 0 and at most `MAX`.
#[derive(Clone, Copy)]
pub struct Positive<const MAX: i64>(f32);

impl<const MAX: i64> Positive<MAX> {
    pub fn get(self) -> f32 {
        self.0
    }
}

impl<'de, const MAX: i64> Deserialize<'de> for Positive<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)?.as_f64() {
            // A tiny number must not round to zero.
            Some(number) if number > 0.0 && number <= MAX as f64 => {
                Ok(Self((number as f32).max(f32::MIN_POSITIVE)))
            }
            _ => Err(expected(&format!("a number above 0 and at most {MAX}"))),
        }
    }
}

impl<const MAX: i64> JsonSchema for Positive<MAX> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("Positive up to {MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "number", "exclusiveMinimum": 0, "maximum": MAX})
    }
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy)]
pub struct Whole<const MIN: i64, const MAX: i64 = { i64::MAX }>(i64);

impl<const MIN: i64, const MAX: i64> Whole<MIN, MAX> {
    pub fn unless_negative(self) -> Option<usize> {
        self.0.try_into().ok()
    }

    /// A negative number counts as 0.
    pub fn count(self) -> usize {
        self.0.try_into().unwrap_or(0)
    }

    pub fn is_negative(self) -> bool {
        self.0 < 0
    }
}

impl<'de, const MIN: i64, const MAX: i64> Deserialize<'de> for Whole<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match whole_number(&Value::deserialize(deserializer)?) {
            Some(number) if (MIN..=MAX).contains(&number) => Ok(Self(number)),
            _ => Err(expected(&describe_whole_numbers(MIN, MAX))),
        }
    }
}

impl<const MIN: i64, const MAX: i64> JsonSchema for Whole<MIN, MAX> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("Whole from {MIN} to {MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        if MAX == i64::MAX {
            json_schema!({"type": "integer", "minimum": MIN})
        } else {
            json_schema!({"type": "integer", "minimum": MIN, "maximum": MAX})
        }
    }
}

/// Signed, as in OpenAI's API, or unsigned, as in TGI's.
#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline)]
pub struct Seed(#[schemars(with = "i128")] u64);

impl Seed {
    pub fn get(self) -> u64 {
        self.0
    }
}

impl<'de> Deserialize<'de> for Seed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let signed = whole_number(&value).map(i64::cast_unsigned);
        match value.as_u64().or(signed) {
            Some(seed) => Ok(Self(seed)),
            None => Err(expected(&describe_whole_numbers(i64::MIN, i64::MAX))),
        }
    }
}

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline)]
pub struct TokenId(u32);

impl<'de> Deserialize<'de> for TokenId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Option::<Whole<0, { u32::MAX as i64 }>>::deserialize(deserializer)? {
            Some(token) => Ok(Self(token.0 as u32)),
            None => Err(expected("a token id")),
        }
    }
}

pub fn token_ids(tokens: Vec<TokenId>) -> Vec<u32> {
    tokens.into_iter().map(|token| token.0).collect()
}
