//! A block's sizes, options and tensor names.

use anyhow::{Result, ensure};
use tapetum_kernels::{Activation, Heads, NormKind};

#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub kind: NormKind,
    pub epsilon: f32,
    /// Added to the stored weights. Gemma stores them as differences from 1.
    pub weight_offset: f32,
}

impl NormConfig {
    pub fn rms(epsilon: f32) -> Self {
        Self {
            kind: NormKind::Rms,
            epsilon,
            weight_offset: 0.0,
        }
    }

    pub fn layer(epsilon: f32) -> Self {
        Self {
            kind: NormKind::Layer,
            ..Self::rms(epsilon)
        }
    }

    pub fn has_bias(self) -> bool {
        self.kind == NormKind::Layer
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MlpNames {
    /// If it is the same as `up`, the one tensor has the gates first.
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
}

impl MlpNames {
    pub const LLAMA: Self = Self::gated("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");
    /// As in Meta's own Llama code, which Mistral and InternLM2 follow.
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
    pub names: [&'static str; 2],
    pub norm: NormConfig,
    pub reach: NormReach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormReach {
    /// Each head alone, and all with the same weights.
    Head,
    HeadWithOwnWeights,
    /// All the queries together, and all the keys. Such a block cannot be split among ranks.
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
    /// The rank of the updates that every linear layer has for picture rows.
    pub picture_rank: Option<usize>,
    /// Empty heads that are stored after the queries, the keys and the values. They are dropped at load.
    pub padding_heads: usize,
}

impl BlockConfig {
    /// With no bias in the attention, and none of the options.
    pub fn new(
        names: BlockNames,
        width: usize,
        heads: Heads,
        norm: NormConfig,
        mlp: MlpConfig,
    ) -> Result<Self> {
        let Heads {
            query,
            key_value,
            size,
            ..
        } = heads;
        ensure!(
            query.is_multiple_of(key_value),
            "{query} attention heads cannot share {key_value} key heads evenly"
        );
        ensure!(
            (1..=512).contains(&size),
            "the attention heads have size {size}, which is not from 1 to 512"
        );
        let (head_norms, output_norms, output_scales, picture_rank) = (None, None, None, None);
        let (qkv_bias, out_bias, adjacent_rotary_pairs) = (false, false, false);
        Ok(Self {
            names,
            width,
            heads,
            norm,
            mlp,
            qkv_bias,
            out_bias,
            head_norms,
            output_norms,
            adjacent_rotary_pairs,
            output_scales,
            picture_rank,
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
