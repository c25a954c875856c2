//! The matrices that a stack of blocks works in.

use anyhow::Result;
use tapetum_kernels::{ClampSpace, Matrix, Mixture};

use super::config::{BlockConfig, FeedForwardSpec, LayerSpec, MixerSpec};
use crate::checkpoint::Loader;

pub struct Workspace {
    /// The residual stream, which is always in f32. In a model with several, it holds a branch's output.
    pub hidden: Matrix,
    /// A norm's or an attention's output.
    pub narrow: Matrix,
    /// Queries, keys and values, or the hidden layer of an MLP or of each route through an expert.
    pub wide: Matrix,
    /// What a layer needs beside those two: its attention's gates, or a convolution's output.
    pub(super) side: Matrix,
    /// A few values a row in f32: the gates of a delta rule, or a router's logits.
    pub(super) scores: Matrix,
    pub(super) experts: ExpertSpace,
    pub linear: LinearSpace,
    pub streams: StreamSpace,
}

/// Its matrices are empty in a model without experts.
pub struct ExpertSpace {
    /// The weighted sum of the experts' outputs.
    pub result: Matrix,
    /// It has a row for each expert that each token uses.
    pub outputs: Matrix,
}

/// Its matrices are empty in a model with one residual stream.
pub struct StreamSpace {
    /// A row has all of a token's streams, side by side.
    pub values: Matrix,
    pub(super) normed: Matrix,
    /// The middle of the low-rank layer that gates them.
    pub(super) reduced: Matrix,
    pub(super) gated: Matrix,
    /// How much of the current branch's output each stream gains.
    pub(super) shares: Matrix,
}

impl StreamSpace {
    fn reserve(loader: &Loader<'_>, config: &BlockConfig, rows: usize) -> Result<Self> {
        let count = config.streams.map_or(0, |streams| streams.count);
        let rank = config.streams.map_or(0, |streams| streams.rank);
        Ok(Self {
            values: loader.matrix(rows * count * config.width)?,
            normed: loader.activations(rows * count * config.width)?,
            reduced: loader.activations(rows * rank)?,
            gated: loader.activations(rows * count * config.width)?,
            shares: loader.matrix(rows * count)?,
        })
    }
}

/// The most values that one row takes in each matrix.
#[derive(Default)]
struct Widths {
    narrow: usize,
    wide: usize,
    side: usize,
    scores: usize,
    expert_result: usize,
    expert_outputs: usize,
}

fn raise(width: &mut usize, needed: usize) {
    *width = needed.max(*width);
}

impl Widths {
    fn fit(&mut self, stack: &BlockConfig, layer: LayerSpec) {
        let config = layer.block(stack);
        match layer.mixer {
            MixerSpec::Attention { .. } => {
                raise(&mut self.narrow, config.heads.query_width());
                raise(&mut self.wide, config.heads.fused_width());
                if config.has_attention_gate {
                    raise(&mut self.side, config.heads.query_width());
                }
            }
            MixerSpec::DeltaNet(delta_net) => {
                let heads = delta_net.heads;
                raise(&mut self.narrow, heads.value_width());
                raise(&mut self.wide, heads.fused_width() + heads.value_width());
                raise(&mut self.side, heads.fused_width());
                raise(&mut self.scores, 2 * heads.value);
            }
            MixerSpec::Convolution { .. } => {
                raise(&mut self.wide, 2 * config.width);
                raise(&mut self.side, config.width);
            }
        }
        raise(&mut self.wide, config.layer_input_width.unwrap_or(0));
        if !matches!(layer.feed_forward, FeedForwardSpec::Experts(_)) {
            raise(&mut self.wide, config.mlp.width);
        }
        if let Some(experts) = layer.feed_forward.experts() {
            let router = experts.router();
            let routes = router.routes_per_row();
            let widest = experts.width.max(experts.shared_width.unwrap_or(0));
            raise(&mut self.wide, routes * Mixture::hidden_stride(widest));
            raise(&mut self.scores, router.experts());
            raise(&mut self.expert_result, config.width);
            raise(&mut self.expert_outputs, routes * config.width);
        }
    }
}

/// Room for the linear layers that have a LoRA or bounds. Its matrices are empty in a model that has neither.
pub struct LinearSpace {
    /// For each row, its own index if it is a picture's and `ZERO_ROW` if not. It is empty if no row is a picture's.
    pub picture_rows: Vec<u32>,
    /// The product with the LoRA's A matrix.
    pub(super) reduced: Matrix,
    /// That product, with zeros in the rows of text.
    pub(super) masked: Matrix,
    /// An MLP's gate and up projections, before the activation.
    pub(super) gate_and_up: Matrix,
    pub(super) clamps: ClampSpace,
}

impl Workspace {
    /// `widest` is the most columns that the caller itself puts in `wide`.
    pub fn reserve(
        loader: &Loader<'_>,
        config: &BlockConfig,
        layers: &[LayerSpec],
        rows: usize,
        widest: usize,
    ) -> Result<Self> {
        let mut widths = Widths {
            narrow: config.width,
            wide: widest.max(config.width),
            ..Widths::default()
        };
        for &layer in layers {
            widths.fit(config, layer);
        }
        Ok(Self {
            hidden: loader.matrix(rows * config.width)?,
            narrow: loader.activations(rows * widths.narrow)?,
            wide: loader.activations(rows * widths.wide)?,
            side: loader.activations(rows * widths.side)?,
            scores: loader.matrix(rows * widths.scores)?,
            experts: ExpertSpace {
                result: loader.matrix(rows * widths.expert_result)?,
                outputs: loader.matrix(rows * widths.expert_outputs)?,
            },
            linear: LinearSpace::reserve(loader, config, rows)?,
            streams: StreamSpace::reserve(loader, config, rows)?,
        })
    }
}

impl LinearSpace {
    fn reserve(loader: &Loader<'_>, config: &BlockConfig, rows: usize) -> Result<Self> {
        // A gated layer stacks two stored layers.
        let reduced_width = 2 * config.picture_lora_rank.unwrap_or(0);
        let mut gate_and_up_width = 0;
        if config.is_clipped || config.picture_lora_rank.is_some() {
            gate_and_up_width = 2 * config.mlp.width;
        }
        let mut clipped_width = 0;
        if config.is_clipped {
            clipped_width = config.width.max(config.mlp.width);
            raise(&mut clipped_width, config.heads.query_width());
        }
        Ok(Self {
            picture_rows: Vec::new(),
            reduced: loader.matrix(rows * reduced_width)?,
            masked: loader.matrix(rows * reduced_width)?,
            gate_and_up: loader.matrix(rows * gate_and_up_width)?,
            clamps: ClampSpace {
                inputs: loader.activations(rows * clipped_width)?,
                outputs: loader.activations(rows * clipped_width)?,
            },
        })
    }
}
