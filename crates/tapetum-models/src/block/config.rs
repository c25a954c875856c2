//! A block's sizes, options and tensor names.

use anyhow::{Result, ensure};
use tapetum_kernels::{Activation, Heads};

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
    /// Vectors that multiply the attention's and the MLP's output. They are folded into the weights.
    pub output_scales: Option<[&'static str; 2]>,
    /// The rank of the LoRA that every linear layer applies to picture rows alone (XComposer's partial LoRA).
    pub picture_lora_rank: Option<usize>,
    /// Empty heads that are stored after the queries, the keys and the values. They are dropped at load.
    pub padding_heads: usize,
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
            output_scales: None,
            picture_lora_rank: None,
            padding_heads: 0,
        })
    }

    pub fn with_attention_bias(self, bias: bool) -> Self {
        Self {
            qkv_bias: bias,
            out_bias: bias,
            ..self
        }
    }
}
