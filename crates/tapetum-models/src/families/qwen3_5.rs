//! Qwen3.5, 3.6 and 3.8, with or without experts, and Qwen4: Qwen3-VL's tower in front of a mostly recurrent decoder.

use anyhow::Result;
use serde_json::json;

use super::family::{Family, Registration};
use super::qwen2_vl;
use crate::DecoderConfig;
use crate::block::LayerSpec;
use crate::checkpoint::{Checkpoint, Settings, TensorNames};
use crate::decoder::DraftConfig;

pub const REGISTRATION: Registration = Registration {
    model_types: &[
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen4",
        "qwen4_text",
    ],
    options: &[],
    read,
};

/// The layers for multi-token prediction change no answer, so they need not be read.
const MULTI_TOKEN_PREDICTION: &str = "mtp.";

/// It has attention, and the feed-forward part of the decoder's own layers.
fn draft_layer(decoder: &DecoderConfig) -> DraftConfig {
    DraftConfig {
        layer: LayerSpec {
            feed_forward: decoder.layers[0].feed_forward,
            ..LayerSpec::ATTENTION_AND_MLP
        },
        block_scope: "mtp.layers.0".to_owned(),
        scope: "mtp".to_owned(),
        embedding_norm: "pre_fc_norm_embedding",
        state_norm: "pre_fc_norm_hidden",
        projection: "fc",
        output_norm: "norm",
    }
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let model_type: String = config.get("model_type")?;
    let is_qwen4 = model_type.starts_with("qwen4");
    let read_decoder = if is_qwen4 {
        DecoderConfig::qwen4
    } else if model_type.contains("moe") {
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
    if !is_qwen4 {
        family.decoder.draft = Some(draft_layer(&family.decoder));
    }
    family.names = family.names.ignoring([MULTI_TOKEN_PREDICTION]);
    family.stop_tokens = qwen2_vl::STOP_TOKENS;
    // Its calls are in XML, where `calls_in_tags` means JSON.
    family.calls_in_tags = false;
    Ok(family)
}
