//! A block's sizes, options and tensor names.

use anyhow::{Result, ensure};
use tapetum_kernels::{Activation, DeltaHeads, Heads, Router};

use super::norm::NormConfig;

#[derive(Clone, Copy, Debug)]
pub struct MlpNames {
    /// If it equals `up`, both are stored in one tensor, with the gate's rows first.
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
}

impl MlpNames {
    pub const LLAMA: Self = Self::gated("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");
    /// The names in Meta's own Llama code, which Mistral and InternLM2 follow.
    pub const META: Self = Self::gated("feed_forward.w1", "feed_forward.w3", "feed_forward.w2");

    pub const fn plain(up: &'static str, down: &'static str) -> Self {
        Self {
            gate: None,
            up,
            down,
        }
    }

    pub const fn gated(gate: &'static str, up: &'static str, down: &'static str) -> Self {
        Self {
            gate: Some(gate),
            up,
            down,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MlpConfig {
    pub names: MlpNames,
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum QkvNames {
    Separate([&'static str; 3]),
    /// One tensor of queries, keys and values, in that order.
    Fused(&'static str),
    /// One tensor in which each key head has its query heads, then its key, then its value.
    Grouped(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct BlockNames {
    pub attention_norm: &'static str,
    pub qkv: QkvNames,
    pub out: &'static str,
    pub mlp_norm: &'static str,
}

/// Norms on each query head and each key head, before they are rotated.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorms {
    /// The names of the queries' norm and of the keys' norm.
    pub names: [&'static str; 2],
    pub norm: NormConfig,
    pub kind: HeadNormKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadNormKind {
    /// Each head is normalised alone, and all have the same weights.
    Head,
    /// Each head is normalised alone, with weights of its own.
    HeadWithOwnWeights,
    /// All the queries are normalised together, and so are all the keys. Such a block cannot be split among ranks.
    AllHeads,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetConfig {
    pub heads: DeltaHeads,
    /// The queries, keys and values first go through a convolution over this many tokens.
    pub taps: usize,
    /// It follows that convolution.
    pub activation: Activation,
    /// The activation of the gate that multiplies the heads' outputs.
    pub output_gate: Activation,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertNames {
    pub router: &'static str,
    pub experts: &'static str,
    /// A vector with a factor for each expert's output.
    pub scales: Option<&'static str>,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub names: ExpertNames,
    pub count: usize,
    /// How many of them each token uses.
    pub chosen: usize,
    /// Whether the router's softmax is taken over the chosen experts alone.
    pub normalizes_chosen: bool,
    /// The width of an expert's hidden layer.
    pub width: usize,
    /// That of one more expert, which every token uses through a gate of its own.
    pub shared_width: Option<usize>,
}

impl ExpertsConfig {
    pub fn router(&self) -> Router {
        Router {
            count: self.count,
            chosen: self.chosen,
            normalizes_chosen: self.normalizes_chosen,
            has_shared: self.shared_width.is_some(),
        }
    }
}

/// The settings of several residual streams side by side.
#[derive(Clone, Copy, Debug)]
pub struct StreamsConfig {
    pub count: usize,
    /// The rank of the layer that gates them as they are read.
    pub rank: usize,
}

/// The part of a layer through which a token reads the others.
#[derive(Clone, Copy, Debug)]
pub enum MixerSpec {
    /// In a decoder, `kind` is an index into its kinds of attention.
    Attention {
        kind: usize,
    },
    DeltaNet(DeltaNetConfig),
    /// A gated convolution over this many tokens.
    Convolution {
        taps: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum FeedForwardSpec {
    Mlp,
    Experts(ExpertsConfig),
    /// Each of the two has norms of its own, and their outputs are added.
    MlpAndExperts(ExpertsConfig),
}

impl FeedForwardSpec {
    pub fn experts(self) -> Option<ExpertsConfig> {
        match self {
            Self::Mlp => None,
            Self::Experts(experts) | Self::MlpAndExperts(experts) => Some(experts),
        }
    }
}

/// Where a layer's attention has its keys and values from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    /// Each has a projection of its own.
    Own,
    /// The keys' projection also gives the values.
    OneProjection,
    /// It reads those that this earlier layer has cached.
    Layer(usize),
}

/// What may differ from one layer of a stack to the next.
#[derive(Clone, Copy, Debug)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub feed_forward: FeedForwardSpec,
    pub keys: KeySource,
    /// They replace the stack's heads.
    pub heads: Option<Heads>,
    /// It replaces the width of the stack's MLP.
    pub mlp_width: Option<usize>,
}

impl LayerSpec {
    pub const ATTENTION_AND_MLP: Self = Self {
        mixer: MixerSpec::Attention { kind: 0 },
        feed_forward: FeedForwardSpec::Mlp,
        keys: KeySource::Own,
        heads: None,
        mlp_width: None,
    };

    /// Returns the settings of this layer, given those of its stack.
    pub fn block(&self, stack: &BlockConfig) -> BlockConfig {
        let mut block = *stack;
        block.heads = self.heads.unwrap_or(stack.heads);
        block.mlp.width = self.mlp_width.unwrap_or(stack.mlp.width);
        if self.keys == KeySource::OneProjection
            && let QkvNames::Separate([_, keys, values]) = &mut block.names.qkv
        {
            *values = *keys;
        }
        block
    }

    pub fn attention_kind(&self) -> Option<usize> {
        match self.mixer {
            MixerSpec::Attention { kind } => Some(kind),
            MixerSpec::DeltaNet(_) | MixerSpec::Convolution { .. } => None,
        }
    }

    pub fn reads_cached_keys(&self) -> bool {
        matches!(self.keys, KeySource::Layer(_))
    }
}

/// What all the layers of a stack share.
#[derive(Clone, Copy, Debug)]
pub struct BlockConfig {
    pub names: BlockNames,
    pub width: usize,
    pub heads: Heads,
    pub norm: NormConfig,
    pub mlp: MlpConfig,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub head_norms: Option<HeadNorms>,
    /// Norms on the attention's and the MLP's output, before each joins the residual stream.
    pub output_norms: Option<[&'static str; 2]>,
    /// Rotary pairs are neighbours, as in Mistral's own layout. They are moved half a head apart at load.
    pub adjacent_rotary_pairs: bool,
    /// How many of a head's values are rotated, from the first on, if not all are.
    pub rotary_size: Option<usize>,
    /// The rotated values of a head are this many runs, and each value's partner is in its own run.
    pub rotary_sections: usize,
    /// Whether each value head goes through an RMS norm that has no weights.
    pub normalizes_values: bool,
    /// Whether each linear layer has bounds that clamp its inputs and its outputs.
    pub is_clipped: bool,
    /// The width of the input that each layer has of its own, and adds after its MLP.
    pub layer_input_width: Option<usize>,
    /// A scalar that multiplies the residual stream at the end of each layer.
    pub layer_scale: Option<&'static str>,
    /// Whether each query head is stored with a gate for that head's output after it.
    pub has_attention_gate: bool,
    /// Vectors that multiply the attention's and the MLP's output. They are folded into the weights.
    pub output_scales: Option<[&'static str; 2]>,
    /// The rank of the LoRA that every linear layer applies to picture rows alone (XComposer's partial LoRA).
    pub picture_lora_rank: Option<usize>,
    /// Empty heads that are stored after the queries, the keys and the values. They are dropped at load.
    pub padding_heads: usize,
    /// With these, the names of the two norms are those of hyper-connections.
    pub streams: Option<StreamsConfig>,
}

impl BlockConfig {
    /// Makes a block with no bias in its attention, and with none of the options.
    pub fn new(
        names: BlockNames,
        width: usize,
        heads: Heads,
        norm: NormConfig,
        mlp: MlpConfig,
    ) -> Result<Self> {
        Self::check_heads(heads)?;
        Ok(Self {
            names,
            width,
            heads,
            norm,
            mlp,
            qkv_bias: false,
            out_bias: false,
            head_norms: None,
            output_norms: None,
            adjacent_rotary_pairs: false,
            rotary_size: None,
            rotary_sections: 1,
            normalizes_values: false,
            is_clipped: false,
            layer_input_width: None,
            layer_scale: None,
            has_attention_gate: false,
            output_scales: None,
            picture_lora_rank: None,
            padding_heads: 0,
            streams: None,
        })
    }

    pub fn check_heads(heads: Heads) -> Result<()> {
        ensure!(
            heads.query.is_multiple_of(heads.key_value),
            "{} attention heads cannot share {} key heads evenly",
            heads.query,
            heads.key_value
        );
        ensure!(
            (1..=512).contains(&heads.size),
            "the attention heads have size {}, which is not from 1 to 512",
            heads.size
        );
        Ok(())
    }

    pub fn with_attention_bias(self, bias: bool) -> Self {
        Self {
            qkv_bias: bias,
            out_bias: bias,
            ..self
        }
    }
}
