//! The Llama, Mistral, Qwen and LFM2 decoders on their own.

use anyhow::Result;

use super::family::{Family, Registration};
use super::qwen_rerankers;
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings, TensorNames};

pub const REGISTRATION: Registration = Registration {
    model_types: &[
        "lfm2",
        "llama",
        "ministral3",
        "mistral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
    ],
    options: &[],
    read,
};

fn read(_: &Checkpoint, config: &Settings) -> Result<Family> {
    let model_type: String = config.get("model_type")?;
    let mut names = TensorNames::new(&[("model.", "")]);
    let decoder = if model_type == "lfm2" {
        names.prefixes.extend(DecoderConfig::LFM2_PREFIXES);
        DecoderConfig::lfm2(config)?
    } else {
        DecoderConfig::read(config, "llama")?
    };
    Ok(Family {
        obeys_tokenizer_class: !["mistral", "ministral3"].contains(&model_type.as_str()),
        pair_format: (model_type == "qwen3").then_some(qwen_rerankers::TEXT_ONLY),
        ..Family::text(decoder, names)
    })
}
