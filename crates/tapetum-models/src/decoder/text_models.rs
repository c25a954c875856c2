//! Reads the decoder's settings as the text models of the Llama line spell them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::{Heads, MAX_EXPERTS};

use super::config::{AttentionKind, DecoderConfig, HeadKind, QueryScaling};
use crate::block::{
    BlockConfig, BlockNames, HeadNormKind, HeadNorms, LayerSpec, MixerSpec, MlpConfig, MlpNames,
    NormConfig, QkvNames,
};
use crate::checkpoint::Settings;
use crate::rope::Rope;

const LLAMA_BLOCK: BlockNames = BlockNames {
    attention_norm: "input_layernorm",
    qkv: QkvNames::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
};

impl DecoderConfig {
    /// Reads any text model that `model_type` can name. `fallback` is assumed where that key is missing.
    pub(crate) fn read(text: &Settings, fallback: &str) -> Result<Self> {
        let qwen_defaults = json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_window_layers": 28,
            "max_position_embeddings": 32768,
        });
        match text.or("model_type", fallback.to_owned())?.as_str() {
            "llama" => Self::llama(text, json!({})),
            "mistral" => Self::mistral(text),
            "ministral3" => Self::ministral3(text),
            "qwen2" => Self::qwen2(text, qwen_defaults),
            "qwen3" => Self::qwen3(text, qwen_defaults),
            "qwen3_moe" => {
                let defaults = json!({
                    "intermediate_size": 6144, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                    "moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_experts": 128,
                });
                Self::qwen3_moe(text, defaults, text.or("norm_topk_prob", false)?)
            }
            _ => Err(text.unsupported("model_type")),
        }
    }

    fn mistral(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096,
        }));
        let mut config = Self::llama(&text, json!({}))?;
        config.attention_kinds[0].window = text.optional("sliding_window")?;
        Ok(config)
    }

    fn ministral3(text: &Settings) -> Result<Self> {
        let mut text = text.clone().with_defaults(json!({
            "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5, "sliding_window": null,
        }));
        if !text.has("rope_parameters") {
            text = text.without("rope_parameters").with_defaults(json!({"rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384,
                "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
            }}));
        }
        let mut config = Self::mistral(&text)?;
        let parameters = Rope::parameters(&text);
        config.query_scaling = Some(QueryScaling::Stepped {
            trained_length: parameters.count("original_max_position_embeddings")?,
            beta: parameters.get("llama_4_scaling_beta")?,
        });
        Ok(config)
    }

    /// `defaults` holds those that differ from Llama's.
    pub(crate) fn llama(text: &Settings, defaults: Value) -> Result<Self> {
        let text = text.clone().with_defaults(defaults).with_defaults(json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
        }));
        text.require("partial_rotary_factor", 1.0)?;
        let width = text.count("hidden_size")?;
        let query_heads = text.count("num_attention_heads")?;
        let head_size = text.count_or("head_dim", width / query_heads)?;
        let key_value_heads = text.count_or("num_key_value_heads", query_heads)?;
        let heads = Heads::new(query_heads, key_value_heads, head_size);
        let mlp = MlpConfig {
            names: MlpNames::LLAMA,
            width: text.count("intermediate_size")?,
            activation: text.activation("hidden_act")?,
            bias: text.or("mlp_bias", false)?,
        };
        let norm = NormConfig::rms(text.get("rms_norm_eps")?);
        let block = BlockConfig::new(LLAMA_BLOCK, width, heads, norm, mlp)?;
        let context = text.count("max_position_embeddings")?;
        let theta = text.or("rope_theta", 1e4)?;
        let rope = Rope::read(&Rope::parameters(&text), theta, head_size, context)?;
        Ok(Self {
            block: block.with_attention_bias(text.or("attention_bias", false)?),
            attention_kinds: vec![AttentionKind { rope, window: None }],
            layers: vec![LayerSpec::ATTENTION_AND_MLP; text.count("num_hidden_layers")?],
            embedding_scale: 1.0,
            aliases: None,
            query_scaling: None,
            global_layers_are_causal: false,
            head: HeadKind::Vocabulary,
            logit_cap: None,
            cross: None,
            indexer: None,
            draft: None,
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
        config.block = config.block.with_attention_bias(text.or("bias", true)?);
        Ok(config)
    }

    /// The names in Meta's own Llama code, which Mistral and InternLM2 follow.
    pub(crate) const META_PREFIXES: [(&'static str, &'static str); 2] = [
        ("tok_embeddings.", "embed_tokens."),
        ("output.", "lm_head."),
    ];

    pub(crate) fn phi3(text: &Settings) -> Result<Self> {
        let text = text.clone().with_defaults(json!({
            "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }));
        let without_rope = text
            .clone()
            .without("rope_scaling")
            .without("rope_parameters");
        let mut config = Self::llama(&without_rope, json!({}))?;
        config.block.names.qkv = QkvNames::Fused("self_attn.qkv_proj");
        config.block.mlp.names =
            MlpNames::gated("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj");
        config.attention_kinds[0] = AttentionKind {
            rope: Rope::read_long(&text, config.block.heads.size, config.context)?,
            window: text.optional("sliding_window")?,
        };
        Ok(config)
    }

    pub(crate) fn qwen2(text: &Settings, defaults: Value) -> Result<Self> {
        let mut config = Self::qwen(&text.clone().with_defaults(defaults))?;
        config.block.qkv_bias = true;
        config.block.out_bias = false;
        Ok(config)
    }

    pub(crate) fn qwen3(text: &Settings, defaults: Value) -> Result<Self> {
        let text = text
            .clone()
            .with_defaults(defaults)
            .with_defaults(json!({"head_dim": 128}));
        let mut config = Self::qwen(&text)?;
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
            kind: HeadNormKind::Head,
        });
    }

    /// Returns for each layer whether `layer_types` has `wanted` for it. Each of the rest must have one of `others`.
    pub(super) fn layers_of_type(
        text: &Settings,
        count: usize,
        wanted: &str,
        others: &[&str],
    ) -> Result<Vec<bool>> {
        let types: Vec<String> = text.get("layer_types")?;
        ensure!(
            types.len() == count,
            "{} does not have one entry for each layer",
            text.name("layer_types")
        );
        if types
            .iter()
            .any(|name| name != wanted && !others.contains(&name.as_str()))
        {
            return Err(text.unsupported("layer_types"));
        }
        Ok(types.iter().map(|name| name == wanted).collect())
    }

    /// Gives `mixer` to each layer that is marked as recurrent. At least one must keep its attention.
    pub(super) fn add_recurrent_layers(
        &mut self,
        text: &Settings,
        mixer: MixerSpec,
        recurrent: Vec<bool>,
    ) -> Result<()> {
        ensure!(
            recurrent.contains(&false),
            "{} has no layer with attention, which tapetum does not implement",
            text.name("layer_types")
        );
        for (layer, is_recurrent) in self.layers.iter_mut().zip(recurrent) {
            if is_recurrent {
                layer.mixer = mixer;
            }
        }
        Ok(())
    }

    /// Reads how many of `count` experts each token uses.
    pub(super) fn chosen_experts(text: &Settings, key: &str, count: usize) -> Result<usize> {
        ensure!(
            count <= MAX_EXPERTS,
            "the model has {count} experts in a layer, and tapetum takes at most {MAX_EXPERTS}"
        );
        let chosen = text.count(key)?;
        ensure!(
            chosen <= count,
            "{} is {chosen}, but there are only {count} experts",
            text.name(key)
        );
        Ok(chosen)
    }

    /// Gives `kind` to the layers that `layer_types` calls sliding or, without that list, to those that `rule` picks.
    pub(crate) fn add_sliding_layers(
        &mut self,
        text: &Settings,
        kind: AttentionKind,
        rule: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let count = self.layers.len();
        let sliding = if text.has("layer_types") {
            Self::layers_of_type(text, count, "sliding_attention", &["full_attention"])?
        } else {
            (0..count).map(rule).collect()
        };
        for (layer, slides) in self.layers.iter_mut().zip(sliding) {
            if slides {
                layer.mixer = MixerSpec::Attention {
                    kind: self.attention_kinds.len(),
                };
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
