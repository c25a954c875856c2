//! Tells an answer that was cut off in the middle of its format from one that may be used as it is.

use serde_json::Value;

/// What a request says that its answer must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    /// A regular expression, a choice or a grammar.
    Pattern,
    /// JSON, or a call to a tool.
    Json,
}

impl Format {
    pub fn of(request: &Value) -> Self {
        let has = |pointer: &&str| {
            request
                .pointer(pointer)
                .is_some_and(|value| !value.is_null() && value != false && value != "")
        };
        let kinds = [
            &request["response_format"]["type"],
            &request["text"]["format"]["type"],
        ];
        let is_json_kind =
            |kind: &&Value| kind.as_str().is_some_and(|kind| kind.starts_with("json"));
        let json_fields = [
            "/guided_json",
            "/structured_outputs/json",
            "/structured_outputs/json_object",
        ];
        let pattern_fields = [
            "/guided_regex",
            "/guided_choice",
            "/guided_grammar",
            "/grammar",
            "/structured_outputs/regex",
            "/structured_outputs/choice",
            "/structured_outputs/grammar",
        ];
        let forces_call =
            request["tool_choice"] == "required" || request["tool_choice"].is_object();
        if forces_call || kinds.iter().any(is_json_kind) || json_fields.iter().any(has) {
            Self::Json
        } else if kinds.iter().any(|kind| *kind == "regex") || pattern_fields.iter().any(has) {
            Self::Pattern
        } else {
            Self::Text
        }
    }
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
}

impl Ending {
    /// The worst among the answers in the reply of any route.
    pub fn of(reply: &Value) -> Self {
        if reply["status"] == "incomplete" {
            let items = reply["output"].as_array().map_or(&[][..], Vec::as_slice);
            let text: String = items
                .iter()
                .filter_map(|item| item["content"][0]["text"].as_str())
                .collect();
            return Self::at_limit(
                &text,
                items.iter().any(|item| item["type"] == "function_call"),
            );
        }
        reply["choices"]
            .as_array()
            .into_iter()
            .flatten()
            .map(Self::of_choice)
            .max()
            .unwrap_or(Self::Whole)
    }

    fn of_choice(choice: &Value) -> Self {
        let calls = &choice["message"]["tool_calls"];
        let text = choice["message"]["content"]
            .as_str()
            .or(choice["text"].as_str())
            .unwrap_or_default();
        if choice["finish_reason"] == "length" {
            Self::at_limit(text, calls.is_array())
        } else if choice["stop_reason"].is_null() {
            Self::Whole
        } else {
            let text = calls[0]["function"]["arguments"].as_str().unwrap_or(text);
            if serde_json::from_str::<Value>(text).is_ok() {
                Self::Whole
            } else {
                Self::AtStop
            }
        }
    }

    fn at_limit(text: &str, has_calls: bool) -> Self {
        if has_calls || text.contains("<tool_call>") || text.contains("[TOOL_CALLS]") {
            return Self::InJson;
        }
        match serde_json::from_str::<Value>(text.trim_start().trim_start_matches("```json")) {
            // More digits might have followed.
            Ok(Value::Number(_)) => Self::AtLimit,
            Ok(_) => Self::Whole,
            // A key shows that it is JSON, and no prose that happens to begin with a quote or a bracket.
            Err(error) if error.is_eof() && text.contains("\":") => Self::InJson,
            Err(_) => Self::AtLimit,
        }
    }

    /// Why an answer that ended like this cannot be used, if it cannot.
    pub fn problem(self, format: Format) -> Option<&'static str> {
        match (self, format) {
            (Self::InJson, _) | (Self::AtLimit, Format::Json) => Some(
                "the answer's JSON was cut off at the limit on tokens; raise --max-tokens, or the request's own limit",
            ),
            (Self::AtLimit, Format::Pattern) => Some(
                "the answer was cut off before its format was complete; raise the request's limit on tokens",
            ),
            (Self::AtStop, Format::Json) => {
                Some("the answer's JSON was cut off by one of the request's stop texts or tokens")
            }
            _ => None,
        }
    }
}
