//! Reads the settings of Gemma 4's decoder, whose global layers have larger heads than its sliding ones.

use anyhow::{Context, Result};
use serde_json::json;
use tapetum_kernels::Heads;

use super::config::{AttentionKind, DecoderConfig};
use crate::block::{
    BlockConfig, ExpertNames, ExpertsConfig, FeedForwardSpec, KeySource, MixerSpec,
};
use crate::checkpoint::Settings;
use crate::rope::Rope;

/// The indices of the two kinds of attention.
const GLOBAL: usize = 0;
const SLIDING: usize = 1;

/// Reads the heads that `layer`, a global one, has in place of `sliding`.
fn read_global_heads(text: &Settings, sliding: Heads, layer: usize) -> Result<Heads> {
    let mut heads = sliding;
    if !text.has("per_layer_config") {
        heads.size = text.count_or("global_head_dim", 512)?;
        if text.or("attention_k_eq_v", false)? {
            heads.key_value = text.count_or("num_global_key_value_heads", heads.key_value)?;
        }
        return Ok(heads);
    }
    // `transformers` saves the same settings by layer, under indices that it may pad with zeros.
    let by_layer = text.section("per_layer_config");
    let Some(index) = by_layer.keys().find(|key| key.parse() == Ok(layer)) else {
        return Ok(heads);
    };
    let own = by_layer.section(index);
    let is_known = |key: &&str| ["head_dim", "num_key_value_heads"].contains(key);
    if let Some(key) = own.keys().find(|key| !is_known(key)) {
        return Err(own.unsupported(key));
    }
    heads.size = own.count_or("head_dim", heads.size)?;
    heads.key_value = own.count_or("num_key_value_heads", heads.key_value)?;
    Ok(heads)
}

fn read_experts(text: &Settings) -> Result<ExpertsConfig> {
    let count = text.count("num_experts")?;
    let chosen = DecoderConfig::chosen_experts(text, "top_k_experts", count)?;
    Ok(ExpertsConfig {
        names: ExpertNames {
            router: "router.proj",
            experts: "experts",
            scales: Some("router.per_expert_scale"),
        },
        count,
        chosen,
        normalizes_chosen: true,
        width: text.count("moe_intermediate_size")?,
        shared_width: None,
    })
}

impl BlockConfig {
    /// Gemma 4's decoder and its tower have these in common: norms on both sides of each branch and on every head, and
    /// scores that are not scaled.
    pub(crate) fn into_gemma4(mut self) -> Self {
        self.names.mlp_norm = "pre_feedforward_layernorm";
        self.output_norms = Some(["post_attention_layernorm", "post_feedforward_layernorm"]);
        self.normalizes_values = true;
        self.heads.scale = 1.0;
        self
    }
}

impl DecoderConfig {
    pub(crate) fn gemma4(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 512,
            "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
        }));
        text.require("use_bidirectional_attention", "vision".to_owned())?;
        let mut config = Self::llama(&text.clone().without("rope_parameters"), json!({}))?;
        config.add_head_norms();
        config.block = config.block.into_gemma4();
        config.block.mlp.activation = text.activation("hidden_activation")?;
        config.block.layer_scale = Some("layer_scalar");
        config.embedding_scale = (config.block.width as f32).sqrt();
        config.global_layers_are_causal = true;
        config.logit_cap = text.optional("final_logit_softcapping")?;

        if text.or("hidden_size_per_layer_input", 0)? != 0 {
            text.require("vocab_size_per_layer_input", config.vocabulary)?;
            config.block.layer_input_width = Some(text.count("hidden_size_per_layer_input")?);
        }
        if text.or("enable_moe_block", false)? {
            let experts = read_experts(&text)?;
            for layer in &mut config.layers {
                layer.feed_forward = FeedForwardSpec::MlpAndExperts(experts);
            }
        }
        config.read_gemma4_attention(&text)?;
        config.share_keys(&text)?;
        Ok(config)
    }

    fn read_gemma4_attention(&mut self, text: &Settings) -> Result<()> {
        let by_kind = if text.has("rope_parameters") {
            text.section("rope_parameters")
        } else {
            text.section("rope_parameters").with_defaults(json!({
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            }))
        };
        let context = self.context;
        let rope =
            |kind, heads: Heads| Rope::read(&by_kind.section(kind), 1e4, heads.size, context);
        let sliding = AttentionKind {
            rope: rope("sliding_attention", self.block.heads)?,
            window: Some(text.count("sliding_window")?),
        };
        self.add_sliding_layers(text, sliding, |layer| (layer + 1) % 6 != 0)?;

        // `transformers` makes the last layer a global one, whatever the settings say.
        let last = self.layers.len() - 1;
        self.layers[last].mixer = MixerSpec::Attention { kind: GLOBAL };
        let heads = read_global_heads(text, self.block.heads, last)?;
        BlockConfig::check_heads(heads)?;
        self.attention_kinds[GLOBAL].rope = rope("full_attention", heads)?;
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if layer.attention_kind() == Some(SLIDING) {
                continue;
            }
            if read_global_heads(text, self.block.heads, index)? != heads {
                return Err(text.unsupported("per_layer_config"));
            }
            layer.heads = Some(heads);
            if text.or("attention_k_eq_v", false)? {
                layer.keys = KeySource::OneProjection;
            }
        }
        Ok(())
    }

    /// Each of the last layers reads the keys and values of the last earlier one of its kind.
    fn share_keys(&mut self, text: &Settings) -> Result<()> {
        const SHARED: &str = "num_kv_shared_layers";
        let first_shared = self.layers.len().saturating_sub(text.or(SHARED, 0)?);
        let (earlier, shared) = self.layers.split_at_mut(first_shared);
        for layer in shared {
            let kind = layer.attention_kind();
            let source = earlier
                .iter()
                .rposition(|other| other.attention_kind() == kind);
            let source = source.with_context(|| {
                format!(
                    "{} leaves no layer to give the keys of some kind of attention",
                    text.name(SHARED)
                )
            })?;
            layer.keys = KeySource::Layer(source);
            if text.or("use_double_wide_mlp", false)? {
                layer.mlp_width = Some(2 * self.block.mlp.width);
            }
        }
        Ok(())
    }

    /// Returns the names of the key and value projections that published files have, but no layer uses.
    pub(crate) fn unused_key_tensors(&self) -> Vec<String> {
        let mut names = Vec::new();
        for layer in self.stateful_layers()..self.layers.len() {
            for tensor in ["k_proj", "v_proj", "k_norm", "v_norm"] {
                names.push(format!("layers.{layer}.self_attn.{tensor}."));
            }
        }
        names
    }
}
