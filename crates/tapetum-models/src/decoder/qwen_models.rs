//! Reads the settings of Qwen's later decoders: Qwen3's mixtures of experts, and Qwen3.5.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::{Activation, DeltaHeads, MAX_DELTA_HEAD_SIZE, MAX_TAPS};

use super::config::DecoderConfig;
use crate::block::{DeltaNetConfig, ExpertNames, ExpertsConfig, FeedForwardSpec, MixerSpec};
use crate::checkpoint::Settings;
use crate::rope::Rope;

const PARTIAL_ROTARY: &str = "partial_rotary_factor";

fn read_experts(text: &Settings, normalizes_chosen: bool) -> Result<ExpertsConfig> {
    // `transformers` saves the number under another name than the published files have.
    let count = text.count_or("num_local_experts", text.count("num_experts")?)?;
    let chosen = DecoderConfig::chosen_experts(text, "num_experts_per_tok", count)?;
    Ok(ExpertsConfig {
        names: ExpertNames {
            router: "mlp.gate",
            experts: "mlp.experts",
            scales: None,
        },
        count,
        chosen,
        normalizes_chosen,
        width: text.count("moe_intermediate_size")?,
        shared_width: None,
    })
}

fn count_up_to(text: &Settings, key: &str, most: usize) -> Result<usize> {
    let count = text.count(key)?;
    if count > most {
        return Err(text.unsupported(key));
    }
    Ok(count)
}

fn read_delta_net(text: &Settings, output_gate: Activation) -> Result<DeltaNetConfig> {
    let heads = DeltaHeads {
        key: text.count("linear_num_key_heads")?,
        value: text.count("linear_num_value_heads")?,
        key_size: count_up_to(text, "linear_key_head_dim", MAX_DELTA_HEAD_SIZE)?,
        value_size: count_up_to(text, "linear_value_head_dim", MAX_DELTA_HEAD_SIZE)?,
    };
    ensure!(
        heads.value.is_multiple_of(heads.key),
        "{} value heads cannot share {} key heads evenly",
        heads.value,
        heads.key
    );
    Ok(DeltaNetConfig {
        heads,
        taps: count_up_to(text, "linear_conv_kernel_dim", MAX_TAPS)?,
        activation: text.activation("hidden_act")?,
        output_gate,
    })
}

/// Returns for each layer whether it is recurrent.
fn read_recurrent_layers(
    text: &Settings,
    count: usize,
    attention_types: &[&str],
) -> Result<Vec<bool>> {
    if !text.has("layer_types") {
        let interval = text.count_or("full_attention_interval", 4)?;
        return Ok((1..=count).map(|number| number % interval != 0).collect());
    }
    DecoderConfig::layers_of_type(text, count, "linear_attention", attention_types)
}

impl DecoderConfig {
    /// `defaults` holds those that differ from Llama's. Qwen3-VL always normalises its experts' weights.
    pub(crate) fn qwen3_moe(text: &Settings, defaults: Value, normalizes: bool) -> Result<Self> {
        let text = text.clone().with_defaults(defaults).with_defaults(json!({
            "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24,
        }));
        text.require("use_sliding_window", false)?;
        let mut config = Self::llama(&text, json!({}))?;
        config.add_head_norms();

        let experts = read_experts(&text, normalizes)?;
        let interval = text.count_or("decoder_sparse_step", 1)?;
        let dense_layers: Vec<usize> = text.or("mlp_only_layers", Vec::new())?;
        for (index, layer) in config.layers.iter_mut().enumerate() {
            if (index + 1).is_multiple_of(interval) && !dense_layers.contains(&index) {
                layer.feed_forward = FeedForwardSpec::Experts(experts);
            }
        }
        Ok(config)
    }

    pub(crate) fn qwen3_5(text: &Settings) -> Result<Self> {
        if text.has("output_gate_type") && text.activation("output_gate_type")? != Activation::Silu
        {
            return Err(text.unsupported("output_gate_type"));
        }
        Self::with_delta_net(text, Activation::Silu, &["full_attention"])
    }

    /// Most layers have a Gated DeltaNet. The others have gated attention, which rotates only a part of each head.
    /// `attention_types` are the names that `layer_types` may give those.
    pub(super) fn with_delta_net(
        text: &Settings,
        output_gate: Activation,
        attention_types: &[&str],
    ) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 32768, "hidden_act": "silu", "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
        }));
        text.require("attn_output_gate", true)?;
        let rotary_keys = [PARTIAL_ROTARY, "rope_scaling", "rope_parameters"];
        let without_rope = rotary_keys
            .into_iter()
            .fold(text.clone(), Settings::without);
        let mut config = Self::llama(&without_rope, json!({}))?;
        config.block.norm.weight_offset = 1.0;
        config.block.has_attention_gate = true;
        config.add_head_norms();
        config.read_partial_rope(&text, 0.25)?;

        let delta_net = read_delta_net(&text, output_gate)?;
        let recurrent = read_recurrent_layers(&text, config.layers.len(), attention_types)?;
        config.add_recurrent_layers(&text, MixerSpec::DeltaNet(delta_net), recurrent)?;
        Ok(config)
    }

    /// Every layer has experts, with a shared one beside them.
    pub(crate) fn qwen3_5_moe(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8, "num_experts": 256,
        }));
        let mut config = Self::qwen3_5(&text)?;
        let experts = ExpertsConfig {
            shared_width: Some(text.count("shared_expert_intermediate_size")?),
            ..read_experts(&text, true)?
        };
        for layer in &mut config.layers {
            layer.feed_forward = FeedForwardSpec::Experts(experts);
        }
        Ok(config)
    }

    /// `default_share` of a head is rotated, unless the settings give another.
    fn read_partial_rope(&mut self, text: &Settings, default_share: f64) -> Result<()> {
        let parameters = Rope::parameters(text);
        let share = parameters.or(PARTIAL_ROTARY, text.or(PARTIAL_ROTARY, default_share)?)?;
        let head_size = self.block.heads.size;
        let rotated = (head_size as f64 * share) as usize;
        ensure!(
            (1..=head_size).contains(&rotated),
            "{} is {share}, but must be above 0 and at most 1",
            parameters.name(PARTIAL_ROTARY)
        );
        let theta = text.or("rope_theta", 1e4)?;
        let rope = Rope::read(
            &parameters.without(PARTIAL_ROTARY),
            theta,
            rotated,
            self.context,
        )?;
        self.attention_kinds[0].rope = rope.padded_to(head_size);
        self.block.rotary_size = Some(rotated);
        Ok(())
    }
}
