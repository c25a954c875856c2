//! The decoder's settings, and how the Llama line of text models spells them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::Heads;

use super::{CrossConfig, Rope};
use crate::block::{
    BlockConfig, BlockNames, HeadNorms, MlpConfig, MlpNames, NormConfig, NormReach, QkvNames,
};
use crate::checkpoint::{Loader, Settings};

/// What the layers of one kind see.
#[derive(Clone, Debug)]
pub struct AttentionKind {
    pub rope: Rope,
    /// A token sees this many tokens back, itself included.
    pub window: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub(crate) block: BlockConfig,
    pub(crate) attention_kinds: Vec<AttentionKind>,
    /// For each layer, an index into `attention_kinds`.
    pub(crate) layers: Vec<usize>,
    pub(crate) embedding_scale: f32,
    /// Past this length, a query is multiplied by the logarithm of its position to this base.
    pub(crate) log_scaled_after: Option<usize>,
    /// The output head is the embedding table.
    pub(crate) tied: bool,
    pub(crate) cross: Option<CrossConfig>,
    /// Tokens that are never generated.
    pub(crate) suppressed: Vec<u32>,
    /// The last this many rows of the vocabulary are stored apart from the others.
    pub(crate) added_vocabulary: usize,
    /// Rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    pub context: usize,
}

impl DecoderConfig {
    /// Which rotary frequencies a sequence has, where they depend on its length. If the number changes during an
    /// answer, everything must be computed again.
    pub fn frequency_set(&self, prompt_length: usize, length: usize) -> usize {
        let rope = &self.attention_kinds[0].rope;
        let length = if rope.stretches_in_answers {
            length
        } else {
            prompt_length
        };
        rope.stretched
            .iter()
            .take_while(|(longer_than, _)| length > *longer_than)
            .count()
    }

    /// Where a tied checkpoint ships a head all the same, `transformers` uses it.
    pub(crate) fn is_tied(&self, loader: &Loader<'_>) -> bool {
        self.tied
            && !["weight", "qweight", "weight_packed"]
                .iter()
                .any(|name| loader.at("lm_head").has(name))
    }

    /// The text models that `model_type` can name; `fallback` is assumed where it is missing.
    pub(crate) fn read(text: &Settings, fallback: &str) -> Result<Self> {
        let qwen = json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_window_layers": 28,
            "max_position_embeddings": 32768,
        });
        match text.or("model_type", fallback.to_owned())?.as_str() {
            "llama" => Self::llama(text, json!({})),
            "mistral" => {
                let defaults = json!({
                    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                    "sliding_window": 4096,
                });
                let text = text.clone().with_defaults(defaults);
                let mut config = Self::llama(&text, json!({}))?;
                config.attention_kinds[0].window = text.optional("sliding_window")?;
                Ok(config)
            }
            "qwen2" => Self::qwen2(text, qwen),
            "qwen3" => Self::qwen3(text, qwen),
            _ => Err(text.unsupported("model_type")),
        }
    }

    /// `defaults` holds those that differ from Llama's.
    pub(crate) fn llama(text: &Settings, defaults: Value) -> Result<Self> {
        let text = text.clone().with_defaults(defaults).with_defaults(json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
        }));
        text.require("partial_rotary_factor", 1.0)?;
        let (width, query_heads) = (
            text.count("hidden_size")?,
            text.count("num_attention_heads")?,
        );
        let head_size = text.count_or("head_dim", width / query_heads)?;
        let heads = Heads::new(
            query_heads,
            text.count_or("num_key_value_heads", query_heads)?,
            head_size,
        );
        let names = BlockNames {
            attention_norm: "input_layernorm",
            qkv: QkvNames::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            out: "self_attn.o_proj",
            mlp_norm: "post_attention_layernorm",
        };
        let mlp = MlpConfig {
            names: MlpNames::LLAMA,
            width: text.count("intermediate_size")?,
            activation: text.activation("hidden_act")?,
            bias: text.or("mlp_bias", false)?,
        };
        let block = BlockConfig::new(
            names,
            width,
            heads,
            NormConfig::rms(text.get("rms_norm_eps")?),
            mlp,
        )?;
        let context = text.count("max_position_embeddings")?;
        let rope = Rope::read(
            &Rope::parameters(&text),
            text.or("rope_theta", 1e4)?,
            head_size,
            context,
        )?;
        Ok(Self {
            block: block.with_attention_bias(text.or("attention_bias", false)?),
            attention_kinds: vec![AttentionKind { rope, window: None }],
            layers: vec![0; text.count("num_hidden_layers")?],
            embedding_scale: 1.0,
            log_scaled_after: None,
            cross: None,
            suppressed: Vec::new(),
            added_vocabulary: 0,
            tied: text.or("tie_word_embeddings", false)?,
            vocabulary: text.count("vocab_size")?,
            context,
        })
    }

    /// Its tensors need [`DecoderConfig::META_PREFIXES`].
    pub(crate) fn internlm2(text: &Settings) -> Result<Self> {
        let mut config = Self::llama(text, json!({"vocab_size": 103168}))?;
        config.block.names = BlockNames {
            attention_norm: "attention_norm",
            qkv: QkvNames::Grouped("attention.wqkv"),
            out: "attention.wo",
            mlp_norm: "ffn_norm",
        };
        config.block.mlp.names = MlpNames::META;
        Ok(Self {
            block: config.block.with_attention_bias(text.or("bias", true)?),
            ..config
        })
    }

    /// As in Meta's own Llama code, which Mistral and InternLM2 follow.
    pub(crate) const META_PREFIXES: [(&'static str, &'static str); 2] = [
        ("tok_embeddings.", "embed_tokens."),
        ("output.", "lm_head."),
    ];

    pub(crate) fn phi3(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }));
        let mut config = Self::llama(
            &text
                .clone()
                .without("rope_scaling")
                .without("rope_parameters"),
            json!({}),
        )?;
        config.block.names.qkv = QkvNames::Fused("self_attn.qkv_proj");
        config.block.mlp.names =
            MlpNames::gated("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj");
        let rope = Rope::read_long(&text, config.block.heads.size, config.context)?;
        Ok(Self {
            attention_kinds: vec![AttentionKind {
                rope,
                window: text.optional("sliding_window")?,
            }],
            ..config
        })
    }

    pub(crate) fn qwen2(text: &Settings, defaults: Value) -> Result<Self> {
        let mut config = Self::qwen(&text.clone().with_defaults(defaults))?;
        (config.block.qkv_bias, config.block.out_bias) = (true, false);
        Ok(config)
    }

    pub(crate) fn qwen3(text: &Settings, defaults: Value) -> Result<Self> {
        let mut config = Self::qwen(
            &text
                .clone()
                .with_defaults(defaults)
                .with_defaults(json!({"head_dim": 128})),
        )?;
        config.add_head_norms();
        Ok(config)
    }

    fn qwen(text: &Settings) -> Result<Self> {
        let mut config = Self::llama(text, json!({}))?;
        let window = text
            .clone()
            .with_defaults(json!({"sliding_window": 4096}))
            .optional("sliding_window")?;
        if text.or("use_sliding_window", false)? && window.is_some() {
            let first_sliding: usize = text.or("max_window_layers", usize::MAX)?;
            let sliding = AttentionKind {
                window,
                ..config.attention_kinds[0].clone()
            };
            config.add_sliding_layers(text, sliding, |layer| layer >= first_sliding)?;
        }
        Ok(config)
    }

    pub(crate) fn add_head_norms(&mut self) {
        let names = ["self_attn.q_norm", "self_attn.k_norm"];
        self.block.head_norms = Some(HeadNorms {
            names,
            norm: self.block.norm,
            reach: NormReach::Head,
        });
    }

    /// Gives `kind` to the layers that `layer_types` calls sliding or, without that list, to those that `rule` picks.
    pub(crate) fn add_sliding_layers(
        &mut self,
        text: &Settings,
        kind: AttentionKind,
        rule: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let types: Option<Vec<String>> = text.optional("layer_types")?;
        let complete = types
            .as_ref()
            .is_none_or(|types| types.len() == self.layers.len());
        ensure!(
            complete,
            "{} does not have one entry for each layer",
            text.name("layer_types")
        );
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let slides = match types.as_ref().map(|types| types[index].as_str()) {
                None => rule(index),
                Some("sliding_attention") => true,
                Some("full_attention") => false,
                Some(_) => return Err(text.unsupported("layer_types")),
            };
            if slides {
                *layer = self.attention_kinds.len();
            }
        }
        self.attention_kinds.push(kind);
        Ok(())
    }

    /// A vision-language model may tie the head in its own settings or in the text model's.
    pub(crate) fn tied_by(self, config: &Settings) -> Result<Self> {
        Ok(Self {
            tied: self.tied || config.or("tie_word_embeddings", false)?,
            ..self
        })
    }
}
