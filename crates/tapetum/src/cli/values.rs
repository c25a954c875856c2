//! The values of flags, as users of the other servers type them.

use std::time::Duration;

use serde_json::Value;
use tapetum_kernels::{Choice, DType};
use tapetum_models::LayoutOptions;
use tapetum_models::checkpoint::is_quantization;
use tracing::level_filters::LevelFilter;

/// At least 1. As in vLLM, `1k` is 1000 and `1K` is 1024.
pub fn count(text: &str) -> Result<usize, String> {
    let units = [
        ('k', 1e3),
        ('K', 1024.0),
        ('m', 1e6),
        ('M', 1048576.0),
        ('g', 1e9),
        ('G', 1073741824.0),
    ];
    let suffixed = units
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.trim().strip_suffix(suffix)?, unit)));
    let (digits, unit) = suffixed.unwrap_or((text.trim(), 1.0));
    let number = digits
        .parse::<f64>()
        .ok()
        .filter(|number| unit > 1.0 || number.fract() == 0.0)
        .map(|number| (number * unit).round());
    let number = number.filter(|number| (1.0..=1e12).contains(number));
    number
        .map(|number| number as usize)
        .ok_or_else(|| "expected a whole number from 1 up, such as 4096 or 4K".to_owned())
}

/// A count, or what vLLM takes for "as many as fit".
#[derive(Clone, Copy)]
pub struct Context(pub Option<usize>);

pub fn context(text: &str) -> Result<Context, String> {
    if ["auto", "-1"].contains(&text) {
        Ok(Context(None))
    } else {
        count(text).map(|tokens| Context(Some(tokens)))
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .filter(|seconds| (1e-3..=1e6).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected seconds, from 0.001 to 1000000".to_owned())
}

#[derive(Clone, Copy)]
pub struct Precision(pub Option<DType>);

pub fn precision(text: &str) -> Result<Precision, String> {
    Ok(Precision(match text.to_lowercase().as_str() {
        "auto" => None,
        "bfloat16" | "bf16" | "b-float16" => Some(DType::Bf16),
        "float16" | "half" | "fp16" | "f16" => Some(DType::F16),
        "float32" | "float" | "fp32" | "f32" => Some(DType::F32),
        _ => return Err("expected auto, bfloat16, float16 or float32".to_owned()),
    }))
}

pub fn device(text: &str) -> Result<Choice, String> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(Choice::Auto),
        "cpu" => Ok(Choice::Cpu),
        "cuda" | "gpu" => Ok(Choice::Cuda(0)),
        other => other
            .strip_prefix("cuda:")
            .and_then(|number| number.parse().ok())
            .map(Choice::Cuda)
            .ok_or("expected auto, cpu, cuda or cuda:N".to_owned()),
    }
}

pub fn share(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .ok_or("expected a share above 0 and at most 1, such as 0.9".to_owned())
}

pub fn quantization(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    (name == "none" || is_quantization(&name))
        .then_some(name)
        .ok_or("is not implemented; remove it, or give int8, int4 or fp8".to_owned())
}

pub fn log_level(text: &str) -> Result<LevelFilter, String> {
    let name = text
        .to_lowercase()
        .replace("warning", "warn")
        .replace("critical", "error");
    name.parse()
        .map_err(|_| "expected error, warning, info, debug or trace".to_owned())
}

/// `None` where only other kinds of media are named.
#[derive(Clone, Copy)]
pub struct PictureLimit(pub Option<usize>);

/// `4`, `image=4,video=0`, `{"image": 4}` or `{"image": {"count": 4}}`.
pub fn picture_limit(text: &str) -> Result<PictureLimit, String> {
    let wrong =
        || r#"expected a number of pictures, such as 4, image=4 or {"image": 4}"#.to_owned();
    let number = |value: &Value| {
        value
            .get("count")
            .unwrap_or(value)
            .to_string()
            .trim_matches('"')
            .parse()
            .map_err(|_| wrong())
    };
    let limit = match serde_json::from_str::<Value>(text) {
        Ok(Value::Object(kinds)) => kinds.get("image").map(number).transpose()?,
        Ok(other) => Some(number(&other)?),
        Err(_) => {
            let pairs: Vec<(&str, &str)> = text
                .split(',')
                .map(|pair| pair.split_once('='))
                .collect::<Option<_>>()
                .ok_or_else(wrong)?;
            let pictures = pairs.iter().find(|(kind, _)| kind.trim() == "image");
            pictures
                .map(|(_, count)| count.trim().parse().map_err(|_| wrong()))
                .transpose()?
        }
    };
    Ok(PictureLimit(limit))
}

pub fn layout_options(text: &str) -> Result<LayoutOptions, String> {
    let value: Value =
        serde_json::from_str(text).map_err(|error| format!("expected a JSON object ({error})"))?;
    let kwargs = value.as_object().ok_or("expected a JSON object")?;
    let options = LayoutOptions::default().with_kwargs(kwargs);
    options.map_err(|error| format!("`{}` {}", error.key, error.complaint))
}

/// Each value may itself be a JSON list, or be separated by commas.
pub fn list(values: &[String]) -> Vec<String> {
    let split = |value: &String| {
        serde_json::from_str(value).unwrap_or_else(|_| {
            value
                .split(',')
                .map(|item| item.trim().to_owned())
                .collect::<Vec<_>>()
        })
    };
    values
        .iter()
        .flat_map(split)
        .filter(|item| !item.is_empty())
        .collect()
}
