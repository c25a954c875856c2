//! The decoder's settings.

use crate::block::BlockConfig;
use crate::checkpoint::Loader;
use crate::rope::Rope;

/// The positions and the reach of attention, which several layers share.
#[derive(Clone, Debug)]
pub struct AttentionKind {
    pub rope: Rope,
    /// With a sliding window, a token sees this many tokens back, itself included.
    pub window: Option<usize>,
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
    /// For each layer, an index into `attention_kinds`.
    pub(crate) layers: Vec<usize>,
    pub(crate) embedding_scale: f32,
    /// Past this length, a query is multiplied by the logarithm of its position to this base.
    pub(crate) log_scaled_after: Option<usize>,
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

    /// Where a tied checkpoint ships a head all the same, `transformers` uses it.
    pub(crate) fn is_tied(&self, loader: &Loader<'_>) -> bool {
        let head = loader.at("lm_head");
        let ships_head = ["weight", "qweight", "weight_packed"]
            .iter()
            .any(|name| head.has(name));
        self.tied && !ships_head
    }
}
