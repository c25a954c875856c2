//! The decoder's settings.

use crate::block::{BlockConfig, LayerSpec};
use crate::checkpoint::Loader;
use crate::rope::Rope;

/// The positions and the reach of attention, which several layers share.
#[derive(Clone, Debug)]
pub struct AttentionKind {
    pub rope: Rope,
    /// With a sliding window, a token sees this many tokens back, itself included.
    pub window: Option<usize>,
}

/// How queries are lengthened at positions past the length that a model was trained on.
#[derive(Clone, Copy, Debug)]
pub enum QueryScaling {
    /// The factor is the logarithm of the position, to the base of that length.
    LogN { trained_length: usize },
    /// The factor grows by `beta` times the logarithm of how many such lengths have begun.
    Stepped { trained_length: usize, beta: f64 },
}

impl QueryScaling {
    pub fn factor(self, position: u32) -> f32 {
        let factor = match self {
            Self::LogN { trained_length } => {
                f64::from(position + 1).log(trained_length as f64).max(1.0)
            }
            Self::Stepped {
                trained_length,
                beta,
            } => 1.0 + beta * ((position as usize / trained_length) as f64).ln_1p(),
        };
        factor as f32
    }
}

/// Tokens that are embedded as another token is.
#[derive(Clone, Debug)]
pub struct TokenAliases {
    pub tokens: Vec<u32>,
    pub embedded_as: u32,
}

/// The settings of gated cross-attention layers.
#[derive(Clone, Copy, Debug)]
pub struct CrossConfig {
    /// A cross-attention layer goes before the first of the decoder's layers, and then before every this many.
    pub interval: usize,
    pub head_norms: bool,
    /// Whether a gate has a value for each column, or one for all.
    pub gate_per_column: bool,
    /// The number of keys that one picture has.
    pub keys: usize,
}

#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub(crate) block: BlockConfig,
    pub(crate) attention_kinds: Vec<AttentionKind>,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) embedding_scale: f32,
    pub(crate) aliases: Option<TokenAliases>,
    pub(crate) query_scaling: Option<QueryScaling>,
    /// Whether the layers without a sliding window are causal even among a picture's tokens.
    pub(crate) global_layers_are_causal: bool,
    /// With this cap, a logit `x` becomes `cap * tanh(x / cap)`.
    pub(crate) logit_cap: Option<f32>,
    /// Whether the output head is the embedding table.
    pub(crate) tied: bool,
    pub(crate) cross: Option<CrossConfig>,
    /// Tokens that are never generated.
    pub(crate) suppressed: Vec<u32>,
    /// The last this many rows of the vocabulary are stored apart from the others.
    pub(crate) added_vocabulary: usize,
    /// The rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    pub context: usize,
}

impl DecoderConfig {
    /// Returns which set of rotary frequencies a sequence has, where that depends on its length. If the number changes
    /// during an answer, the whole sequence must be prefilled again.
    pub fn frequency_set(&self, prompt_length: usize, length: usize) -> usize {
        let rope = &self.attention_kinds[0].rope;
        let length = if rope.length_includes_answer {
            length
        } else {
            prompt_length
        };
        rope.long
            .iter()
            .take_while(|set| length > set.longer_than)
            .count()
    }

    pub(crate) fn has_experts(&self) -> bool {
        let has_experts = |layer: &LayerSpec| layer.feed_forward.experts().is_some();
        self.layers.iter().any(has_experts)
    }

    /// Returns how many layers, from the first on, keep something for later tokens. The rest only give logits.
    pub(super) fn stateful_layers(&self) -> usize {
        let from_the_end = self.layers.iter().rev();
        let stateless = from_the_end.take_while(|layer| layer.reads_cached_keys());
        self.layers.len() - stateless.count()
    }

    /// Where a tied checkpoint ships a head all the same, `transformers` uses it.
    pub(crate) fn is_tied(&self, loader: &Loader<'_>) -> bool {
        let head = loader.at("lm_head");
        let ships_head = ["weight", "qweight", "weight_packed"]
            .iter()
            .any(|name| head.has(name));
        self.tied && !ships_head
    }
}
