//! Tells an answer that was cut off in the middle of its format or of a loop from one that may be used as it is.

use serde_json::Value;

/// What a request says that its answer must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FormatKind {
    Text,
    /// A regular expression, a choice or a grammar.
    Pattern,
    /// JSON, or a call to a tool.
    Json,
}

/// How an answer ended. Each is worse than the one before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// The model ended it, or it is a whole JSON value.
    Whole,
    /// One of the request's stop texts or tokens ended it.
    AtStop,
    AtLimit,
    /// The limit came in the middle of what is plainly JSON, whether or not a format was asked for.
    InJson,
    /// The limit came while the model was reasoning, so there is no answer at all.
    InReasoning,
    InLoop,
}

impl Ending {
    /// Judges an answer that a stop text or a stop token has ended.
    pub fn at_stop(text: &str) -> Self {
        match serde_json::from_str::<Value>(text) {
            Ok(_) => Self::Whole,
            Err(_) => Self::AtStop,
        }
    }

    /// Judges an answer that has run into the limit on tokens.
    pub fn at_limit(text: &str) -> Self {
        if text.contains("<tool_call>") || text.contains("[TOOL_CALLS]") {
            return Self::InJson;
        }
        let unfenced = text.trim_start().trim_start_matches("```json");
        match serde_json::from_str::<Value>(unfenced) {
            // More digits might have followed.
            Ok(Value::Number(_)) => Self::AtLimit,
            Ok(_) => Self::Whole,
            // A key shows that it is JSON, and no prose that happens to begin with a quote or a bracket.
            Err(error) if error.is_eof() && text.contains("\":") => Self::InJson,
            Err(_) => Self::AtLimit,
        }
    }

    /// Says why an answer that ended like this cannot be used, if it cannot.
    pub fn problem(self, format: FormatKind) -> Option<&'static str> {
        match (self, format) {
            (Self::InLoop, _) => Some(
                "the answer fell into a loop, and was cut off; if the input really repeats itself so, give \
                 --no-repetition-detection",
            ),
            (Self::InReasoning, _) => Some(
                "the limit on tokens came while the model was reasoning; raise --max-tokens, or the request's own limit",
            ),
            (Self::InJson, _) | (Self::AtLimit, FormatKind::Json) => Some(
                "the answer's JSON was cut off at the limit on tokens; raise --max-tokens, or the request's own limit",
            ),
            (Self::AtLimit, FormatKind::Pattern) => Some(
                "the answer was cut off before its format was complete; raise the request's limit on tokens",
            ),
            (Self::AtStop, FormatKind::Json) => {
                Some("the answer's JSON was cut off by one of the request's stop texts or tokens")
            }
            _ => None,
        }
    }
}
