//! Reads the settings of Qwen4's decoder, which is Qwen3.5's with several residual streams and sparse attention.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, MAX_TAPS, PAGE_TOKENS};

use super::config::{AttentionKind, DecoderConfig, IndexerConfig};
use crate::block::StreamsConfig;
use crate::checkpoint::Settings;

const GROUP: &str = "indexer_compress_ratio";

impl DecoderConfig {
    pub(crate) fn qwen4(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "partial_rotary_factor": 1.0,
            "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 2048,
            GROUP: 4, "hidden_act": "silu",
        }));
        let gate_key = if text.has("output_gate_type") {
            "output_gate_type"
        } else {
            "hidden_act"
        };
        let output_gate = match text.get::<String>(gate_key)?.as_str() {
            "silu" => Activation::Silu,
            "sigmoid" => Activation::Sigmoid,
            _ => return Err(text.unsupported(gate_key)),
        };
        let attention_types = ["indexed_attention", "full_attention"];
        let mut config = Self::with_delta_net(&text, output_gate, &attention_types)?;
        config.block.streams = Some(StreamsConfig {
            count: text.count("hc_count")?,
            rank: text.count("hc_lowrank")?,
        });
        config.block.names.attention_norm = "attn_hyper_connection";
        config.block.names.mlp_norm = "mlp_hyper_connection";
        config.read_indexer(&text)?;
        Ok(config)
    }

    fn read_indexer(&mut self, text: &Settings) -> Result<()> {
        text.require("indexer_kv_heads", 1)?;
        let group = text.count(GROUP)?;
        if group > MAX_TAPS || !PAGE_TOKENS.is_multiple_of(group) {
            return Err(text.unsupported(GROUP));
        }
        let tokens = text.count("indexer_budget")?;
        ensure!(
            tokens.is_multiple_of(group),
            "{} is {tokens}, which is no whole number of groups of {group}",
            text.name("indexer_budget")
        );
        let size = text.count("indexer_head_dim")?;
        let rotated = self.block.rotary_size.unwrap_or(self.block.heads.size);
        ensure!(
            size >= rotated && size.is_multiple_of(2),
            "{} is {size}, but must be even and hold the {rotated} values that are rotated",
            text.name("indexer_head_dim")
        );
        self.indexer = Some(IndexerConfig {
            heads: text.count("indexer_n_heads")?,
            size,
            group,
            budget: tokens / group,
            kind: self.attention_kinds.len(),
        });
        let rope = self.attention_kinds[0].rope.clone().padded_to(size);
        self.attention_kinds
            .push(AttentionKind { rope, window: None });
        Ok(())
    }
}
