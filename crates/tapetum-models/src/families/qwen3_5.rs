//! Qwen3.5, 3.6 and 3.8, with or without experts: Qwen3-VL's tower in front of a mostly recurrent decoder.

use anyhow::Result;
use serde_json::json;

use super::family::{Family, Registration};
use super::qwen2_vl;
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings, TensorNames};

pub const REGISTRATION: Registration = Registration {
    model_types: &["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"],
    options: &[],
    read,
};

/// The layers for multi-token prediction change no answer, and `transformers` ignores them too.
const MULTI_TOKEN_PREDICTION: &str = "mtp.";

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let model_type: String = config.get("model_type")?;
    let read_decoder = if model_type.contains("moe") {
        DecoderConfig::qwen3_5_moe
    } else {
        DecoderConfig::qwen3_5
    };
    let mut family = if model_type.ends_with("_text") {
        let names = TensorNames::new(&[("model.", ""), ("language_model.", "")]);
        Family::text(read_decoder(config)?, names.ignoring(["visual."]))
    } else {
        let text = config.section("text_config");
        let mut decoder = read_decoder(&text)?.tied_by(config)?;
        qwen2_vl::interleave_rotary_axes(&mut decoder, &text, [11, 11, 10])?;
        let config = config
            .clone()
            .with_defaults(json!({"image_token_id": 248_056, "video_token_id": 248_057}));
        qwen2_vl::with_qwen3_tower(checkpoint, &config, decoder, Vec::new())?
    };
    family.names = family.names.ignoring([MULTI_TOKEN_PREDICTION]);
    family.stop_tokens = qwen2_vl::STOP_TOKENS;
    // Its calls are in XML, where `calls_in_tags` means JSON.
    family.calls_in_tags = false;
    Ok(family)
}
