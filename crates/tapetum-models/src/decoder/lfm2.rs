//! Reads the settings of LFM2, which has a gated convolution in most layers and attention in the others.

use anyhow::Result;
use serde_json::json;
use tapetum_kernels::MAX_TAPS;

use super::config::DecoderConfig;
use crate::block::{HeadNormKind, HeadNorms, MixerSpec, MlpNames};
use crate::checkpoint::Settings;

/// The stated width is that of an MLP without a gate, unless the settings say that it is the real one.
fn read_mlp_width(text: &Settings) -> Result<usize> {
    let stated = text.count_or("block_ff_dim", text.count("intermediate_size")?)?;
    if !text.or("block_auto_adjust_ff_dim", true)? {
        return Ok(stated);
    }
    let width = 2 * stated / 3;
    let Some(factor) = text.optional::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(width);
    };
    let unit = text.count_or("block_multiple_of", 256)?;
    Ok(((factor * width as f64) as usize).next_multiple_of(unit))
}

/// Returns for each layer whether it is a convolution.
fn read_recurrent_layers(text: &Settings, count: usize) -> Result<Vec<bool>> {
    if !text.has("layer_types") {
        let listed = text.or("full_attn_idxs", (0..count).collect::<Vec<_>>())?;
        return Ok((0..count).map(|layer| !listed.contains(&layer)).collect());
    }
    DecoderConfig::layers_of_type(text, count, "conv", &["full_attention"])
}

impl DecoderConfig {
    /// They apply once a checkpoint's own prefixes are gone.
    pub(crate) const LFM2_PREFIXES: [(&'static str, &'static str); 1] =
        [("embedding_norm.", "norm.")];

    pub(crate) fn lfm2(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
            "max_position_embeddings": 128000, "rope_theta": 1e6, "block_ffn_dim_multiplier": 1.0,
        }));
        text.require("conv_bias", false)?;
        let mut config = Self::llama(&text, json!({}))?;
        config.tied = text.or("tie_embedding", text.or("tie_word_embeddings", true)?)?;
        let block = &mut config.block;
        block.norm.epsilon = text.or("norm_eps", 1e-5)?;
        block.names.attention_norm = "operator_norm";
        block.names.out = "self_attn.out_proj";
        block.names.mlp_norm = "ffn_norm";
        block.mlp.names = MlpNames::META;
        block.mlp.width = read_mlp_width(&text)?;
        block.head_norms = Some(HeadNorms {
            names: ["self_attn.q_layernorm", "self_attn.k_layernorm"],
            norm: block.norm,
            kind: HeadNormKind::Head,
        });

        let taps = text.count_or("conv_L_cache", 3)?;
        if taps > MAX_TAPS {
            return Err(text.unsupported("conv_L_cache"));
        }
        let recurrent = read_recurrent_layers(&text, config.layers.len())?;
        config.add_recurrent_layers(&text, MixerSpec::Convolution { taps }, recurrent)?;
        Ok(config)
    }
}
