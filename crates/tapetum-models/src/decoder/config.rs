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

/// The settings of the indexer that each layer with attention has, where that is sparse.
#[derive(Clone, Copy, Debug)]
pub struct IndexerConfig {
    pub heads: usize,
    pub size: usize,
    /// The tokens in a group.
    pub group: usize,
    /// The most groups that a token attends to.
    pub budget: usize,
    /// The kind of attention whose angles have the size of its heads. No layer is of that kind.
    pub kind: usize,
}

/// Where a checkpoint may have a layer for multi-token prediction.
#[derive(Clone, Debug)]
pub struct DraftConfig {
    pub layer: LayerSpec,
    /// The prefix of its block's tensors.
    pub block_scope: String,
    /// The prefix of the four names that follow.
    pub scope: String,
    pub embedding_norm: &'static str,
    pub state_norm: &'static str,
    pub projection: &'static str,
    pub output_norm: &'static str,
}

/// What a row of the decoder's outputs holds. They are called logits whatever they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeadKind {
    Vocabulary,
    /// The logits of these tokens alone.
    Tokens(Vec<u32>),
    /// The one output of a layer named `score`.
    Score,
    /// The final state itself, after its norm.
    States,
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
    pub(crate) head: HeadKind,
    /// With this cap, a logit `x` becomes `cap * tanh(x / cap)`.
    pub(crate) logit_cap: Option<f32>,
    /// Whether the output head is the embedding table.
    pub(crate) tied: bool,
    pub(crate) cross: Option<CrossConfig>,
    pub(crate) indexer: Option<IndexerConfig>,
    pub(crate) draft: Option<DraftConfig>,
    /// Tokens that are never generated.
    pub(crate) suppressed: Vec<u32>,
    /// The last this many rows of the vocabulary are stored apart from the others.
    pub(crate) added_vocabulary: usize,
    /// The rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    pub context: usize,
}

impl DecoderConfig {
    /// The length of a token's state, and so of an embedding.
    pub fn width(&self) -> usize {
        self.block.width
    }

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

    /// Returns the widest sliding window that is shorter than `context`. The layers that have such a window take their
    /// pages from a pool of their own.
    pub fn sliding_window(&self, context: usize) -> Option<usize> {
        let windows = self.layers.iter().filter_map(|layer| self.window_of(layer));
        windows.filter(|&window| window < context).max()
    }

    /// The layer for multi-token prediction counts as the one after the last.
    pub(super) fn layer(&self, index: usize) -> LayerSpec {
        match (self.layers.get(index), &self.draft) {
            (Some(&layer), _) => layer,
            (None, Some(draft)) => draft.layer,
            (None, None) => panic!("there is no layer {index}"),
        }
    }

    pub(super) fn window_of(&self, layer: &LayerSpec) -> Option<usize> {
        self.attention_kinds[layer.attention_kind()?].window
    }

    /// Returns how many layers, from the first on, keep something for later tokens. The rest only give logits.
    pub(super) fn stateful_layers(&self) -> usize {
        let from_the_end = self.layers.iter().rev();
        let stateless = from_the_end.take_while(|layer| layer.reads_cached_keys());
        self.layers.len() - stateless.count()
    }

    /// Returns the layer for multi-token prediction, if the checkpoint ships it. One that has been saved again does not.
    pub(super) fn shipped_draft(&self, loader: &Loader<'_>) -> Option<&DraftConfig> {
        let is_shipped =
            |draft: &&DraftConfig| loader.at(&draft.scope).at(draft.state_norm).has("weight");
        self.draft.as_ref().filter(is_shipped)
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
