//! Parsers of flags' values, as users of the other servers type them.

use std::time::Duration;

use clap::builder::{
    BoolishValueParser, PathBufValueParser, PossibleValue, PossibleValuesParser, StringValueParser,
    TypedValueParser,
};
use serde_json::{Map, Value};
use tapetum_kernels::{Choice, DType};
use tapetum_models::LayoutOptions;
use tapetum_models::chat::{CallFormat, ReasoningFormat};
use tapetum_models::checkpoint::is_quantization;
use tapetum_models::template::ContentFormat;
use tracing::level_filters::LevelFilter;

use crate::fields::MediaIoKwargs;
use crate::service;

pub const EVERY_INTERFACE: &str = "0.0.0.0";

/// As in vLLM, `1k` is 1000 and `1K` is 1024.
const SUFFIXES: [(char, f64); 6] = [
    ('k', 1e3),
    ('K', 1024.0),
    ('m', 1e6),
    ('M', 1024.0 * 1024.0),
    ('g', 1e9),
    ('G', 1024.0 * 1024.0 * 1024.0),
];

pub fn text() -> StringValueParser {
    StringValueParser::new()
}

pub fn call_format() -> impl TypedValueParser<Value = &'static CallFormat> {
    let names = CallFormat::NAMED.iter().flat_map(|format| format.names);
    PossibleValuesParser::new(names)
        .try_map(|name| CallFormat::named(&name).ok_or("it is not known"))
}

/// A format of reasoning, or `None` for the checkpoint's.
#[derive(Clone, Copy)]
pub struct ReasoningChoice(pub Option<&'static ReasoningFormat>);

pub fn reasoning_format() -> impl TypedValueParser<Value = ReasoningChoice> {
    let names = ReasoningFormat::NAMED
        .iter()
        .flat_map(|format| format.names);
    // vLLM's launch lines leave the flag unset with either alias.
    let auto = PossibleValue::new("auto").aliases(["None", ""]);
    PossibleValuesParser::new([auto].into_iter().chain(names.map(PossibleValue::new)))
        .map(|name| ReasoningChoice(ReasoningFormat::named(&name)))
}

pub fn path() -> PathBufValueParser {
    PathBufValueParser::new()
}

pub fn boolean() -> BoolishValueParser {
    BoolishValueParser::new()
}

/// Reads the word that may follow a switch. Returns `None` for any other word.
pub fn truth(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Reads a whole number from 1 up, which may have a suffix, as in `1.5K`.
pub fn count(text: &str) -> Result<usize, String> {
    match whole_number(text.trim()) {
        Some(number) if (1.0..=1e12).contains(&number) => Ok(number as usize),
        _ => Err("expected a whole number from 1 up, such as 4096 or 4K".to_owned()),
    }
}

fn whole_number(text: &str) -> Option<f64> {
    for (suffix, unit) in SUFFIXES {
        if let Some(digits) = text.strip_suffix(suffix) {
            let units: f64 = digits.parse().ok()?;
            return Some((units * unit).round());
        }
    }
    text.parse()
        .ok()
        .filter(|number: &f64| number.fract() == 0.0)
}

/// A number of tokens, or `None` for as many as fit.
#[derive(Clone, Copy)]
pub struct ContextLength(pub Option<usize>);

pub fn context_length(text: &str) -> Result<ContextLength, String> {
    match text {
        "auto" | "-1" => Ok(ContextLength(None)),
        _ => Ok(ContextLength(Some(count(text)?))),
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse() {
        Ok(seconds) if (1e-3..=1e6).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected seconds, from 0.001 to 1000000".to_owned()),
    }
}

/// A type of weights, or `None` for `auto`.
#[derive(Clone, Copy)]
pub struct Precision(pub Option<DType>);

pub fn precision(text: &str) -> Result<Precision, String> {
    let dtype = match text.to_lowercase().as_str() {
        "auto" => None,
        "bfloat16" | "bf16" | "b-float16" => Some(DType::Bf16),
        "float16" | "half" | "fp16" | "f16" => Some(DType::F16),
        "float32" | "float" | "fp32" | "f32" => Some(DType::F32),
        _ => return Err("expected auto, bfloat16, float16 or float32".to_owned()),
    };
    Ok(Precision(dtype))
}

pub fn device(text: &str) -> Result<Choice, String> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(Choice::Auto),
        "cpu" => Ok(Choice::Cpu),
        "cuda" | "gpu" => Ok(Choice::Cuda(0)),
        other => match other.strip_prefix("cuda:").map(str::parse) {
            Some(Ok(card)) => Ok(Choice::Cuda(card)),
            _ => Err("expected auto, cpu, cuda or cuda:N".to_owned()),
        },
    }
}

pub fn share(text: &str) -> Result<f64, String> {
    match text.trim().parse() {
        Ok(share) if share > 0.0 && share <= 1.0 => Ok(share),
        _ => Err("expected a share above 0 and at most 1, such as 0.9".to_owned()),
    }
}

pub fn quantization(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    if name == "none" || is_quantization(&name) {
        Ok(name)
    } else {
        Err("is not implemented; remove it, or give int8, int4 or fp8".to_owned())
    }
}

/// Takes Python's names of levels too.
pub fn log_level(text: &str) -> Result<LevelFilter, String> {
    let name = text
        .to_lowercase()
        .replace("warning", "warn")
        .replace("critical", "error");
    name.parse()
        .map_err(|_| "expected error, warning, info, debug or trace".to_owned())
}

/// The most of each kind in a prompt. A kind that the flag does not name is `None`.
#[derive(Clone, Copy, Default)]
pub struct MediaLimits {
    pub pictures: Option<usize>,
    pub clips: Option<usize>,
}

/// Reads `4`, `image=4,video=0`, `{"image": 4}` or `{"image": {"count": 4}}`.
pub fn media_limits(text: &str) -> Result<MediaLimits, String> {
    let kinds = match serde_json::from_str(text) {
        Ok(Value::Object(kinds)) => Some(kinds),
        Ok(number) => Some(Map::from_iter([("image".to_owned(), number)])),
        Err(_) => text.split(',').map(read_pair).collect(),
    };
    kinds
        .and_then(|kinds| limits_by_kind(&kinds))
        .ok_or_else(|| {
            r#"expected numbers of pictures and clips, such as 4, image=4,video=1 or {"image": 4}"#
                .to_owned()
        })
}

fn read_pair(pair: &str) -> Option<(String, Value)> {
    let (kind, count) = pair.split_once('=')?;
    Some((kind.trim().to_owned(), count.trim().into()))
}

fn limits_by_kind(kinds: &Map<String, Value>) -> Option<MediaLimits> {
    let mut limits = MediaLimits::default();
    for (kind, limit) in [
        ("image", &mut limits.pictures),
        ("video", &mut limits.clips),
    ] {
        // The other keys of an object are sizes, with which vLLM measures its memory.
        let count = match kinds.get(kind) {
            Some(Value::Object(options)) => options.get("count"),
            count => count,
        };
        *limit = match count {
            None => None,
            Some(Value::String(digits)) => Some(digits.parse().ok()?),
            Some(number) => Some(number.as_u64()?.try_into().ok()?),
        };
    }
    Some(limits)
}

pub fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object ({error})"))
}

pub fn layout_options(text: &str) -> Result<LayoutOptions, String> {
    let options = LayoutOptions::default().with_kwargs(&json_object(text)?);
    options.map_err(|error| format!("`{}` {}", error.key, error.complaint))
}

pub fn media_io_kwargs(text: &str) -> Result<MediaIoKwargs, String> {
    MediaIoKwargs::read(&json_object(text)?.into())
        .map_err(|error| service::Error::from(error).message)
}

/// A form of messages' content, or `None` for `auto`.
#[derive(Clone, Copy)]
pub struct ContentChoice(pub Option<ContentFormat>);

pub fn content_format(text: &str) -> Result<ContentChoice, String> {
    match text {
        "auto" => Ok(ContentChoice(None)),
        "string" => Ok(ContentChoice(Some(ContentFormat::String))),
        "openai" => Ok(ContentChoice(Some(ContentFormat::List))),
        _ => Err("expected auto, string or openai".to_owned()),
    }
}

/// Gives the path with a slash before each of its segments, and none after the last. It is empty for `/`.
pub fn root_path(text: &str) -> Result<String, String> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/-._~%:@+=,".contains(letter);
    if !text.chars().all(is_plain) || text.contains("://") {
        return Err("expected the path of a URL, such as /models/vision".to_owned());
    }
    let segments = text.split('/').filter(|segment| !segment.is_empty());
    let path: String = segments.map(|segment| format!("/{segment}")).collect();
    if path == "/v1" {
        return Err(
            "the routes begin with /v1 already, so it could not be told from them".to_owned(),
        );
    }
    Ok(path)
}

/// Reads `host:port`, `[IPv6]:port`, or `:port` for every interface.
pub fn host_and_port(address: &str) -> Option<(&str, &str)> {
    match address.rsplit_once(':')? {
        ("", port) => Some((EVERY_INTERFACE, port)),
        (host, port) => Some((host.trim_matches(['[', ']']), port)),
    }
}

/// Flattens a flag's values, each of which may be a JSON list or have commas between its items.
pub fn list(values: &[String]) -> Vec<String> {
    let mut items = Vec::new();
    for value in values {
        match serde_json::from_str::<Vec<String>>(value) {
            Ok(json_items) => items.extend(json_items),
            Err(_) => items.extend(value.split(',').map(|item| item.trim().to_owned())),
        }
    }
    items.retain(|item| !item.is_empty());
    items
}
