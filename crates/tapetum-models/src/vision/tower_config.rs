//! The vision transformer's settings, and how SigLIP and CLIP spell them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::Heads;
use tapetum_media::Size;

use super::{PatchOrder, PixelSettings, PositionKind};
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::Settings;
use crate::decoder::Rope;

#[derive(Clone, Debug)]
pub struct TowerConfig {
    pub pixels: PixelSettings,
    /// A patch's side, in pixels.
    pub patch: usize,
    /// The depth of a three-dimensional patch kernel.
    pub frames: Option<usize>,
    pub order: PatchOrder,
    pub patch_name: &'static str,
    pub patch_bias: bool,
    /// The table's tensor, its entries along a side, and how they are spread over a tile.
    pub positions: Option<(&'static str, usize, PositionKind)>,
    /// The tensor of a token that goes before the patches. It has the first row of the position table.
    pub class_token: Option<&'static str>,
    /// Whether those two tensors are stored as batches of one.
    pub batched_embeddings: bool,
    /// Whether the connector is given only the patches' rows.
    pub drops_class_row: bool,
    /// Axis 0 is a patch's row and axis 1 its column.
    pub rope: Option<Rope>,
    pub first_norm: Option<&'static str>,
    pub blocks_name: &'static str,
    pub block: BlockConfig,
    /// For each layer that is run, whether it attends within windows.
    pub windowed: Vec<bool>,
    pub last_norm: Option<&'static str>,
}

impl TowerConfig {
    /// Blocks and a patch projection, with none of the options.
    pub fn new(
        pixels: PixelSettings,
        patch: (&'static str, usize),
        blocks: (&'static str, usize),
        block: BlockConfig,
    ) -> Self {
        Self {
            pixels,
            patch: patch.1,
            frames: None,
            order: PatchOrder::merged(1),
            patch_name: patch.0,
            patch_bias: false,
            positions: None,
            class_token: None,
            batched_embeddings: false,
            drops_class_row: false,
            rope: None,
            first_norm: None,
            blocks_name: blocks.0,
            block,
            windowed: vec![false; blocks.1],
            last_norm: None,
        }
    }

    /// SigLIP's tower, as `transformers` names it. `defaults` holds those that differ from SigLIP's.
    pub fn siglip(
        vision: &Settings,
        defaults: Value,
        pixels: PixelSettings,
        kind: PositionKind,
    ) -> Result<Self> {
        let vision = vision.clone().with_defaults(defaults).with_defaults(json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
            "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
        }));
        let (width, heads) = (
            vision.count("hidden_size")?,
            vision.count("num_attention_heads")?,
        );
        let names = BlockNames {
            attention_norm: "layer_norm1",
            qkv: QkvNames::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            out: "self_attn.out_proj",
            mlp_norm: "layer_norm2",
        };
        let mlp = MlpConfig {
            names: MlpNames::plain("mlp.fc1", "mlp.fc2"),
            width: vision.count("intermediate_size")?,
            activation: vision.activation("hidden_act")?,
            bias: true,
        };
        let norm = NormConfig::layer(vision.get("layer_norm_eps")?);
        let block = BlockConfig::new(
            names,
            width,
            Heads::new(heads, heads, width / heads),
            norm,
            mlp,
        )?;
        let (patch, blocks) = (
            vision.count("patch_size")?,
            ("encoder.layers", vision.count("num_hidden_layers")?),
        );
        Ok(Self {
            patch_bias: true,
            positions: Some((
                "embeddings.position_embedding.weight",
                vision.count("image_size")? / patch,
                kind,
            )),
            last_norm: Some("post_layernorm"),
            ..Self::new(
                pixels,
                ("embeddings.patch_embedding", patch),
                blocks,
                block.with_attention_bias(true),
            )
        })
    }

    /// CLIP's tower, which is SigLIP's with a class token and a first norm. `defaults` holds those that differ from CLIP's.
    pub fn clip(vision: &Settings, defaults: Value, pixels: PixelSettings) -> Result<Self> {
        let clip = json!({"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5});
        Ok(Self {
            patch_bias: false,
            class_token: Some("embeddings.class_embedding"),
            first_norm: Some("pre_layrnorm"),
            ..Self::siglip(
                &vision.clone().with_defaults(defaults),
                clip,
                pixels,
                PositionKind::Exact,
            )?
        })
    }

    /// CLIP's large tower at 336 pixels, which publishers' own code fixes. Its last states go on as they are.
    pub fn clip_large(vision: &Settings, pixels: PixelSettings) -> Result<Self> {
        let large = json!({
            "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
            "patch_size": 14, "image_size": 336,
        });
        Ok(Self {
            last_norm: None,
            drops_class_row: true,
            ..Self::clip(vision, large, pixels)?
        })
    }

    /// The patches in a tile of `size`, which must be those of the position table.
    pub fn fixed_patches(&self, size: Size) -> Result<usize> {
        let side = self.positions.map_or(0, |(_, side, _)| side);
        let fits = side > 0 && (size.width / self.patch, size.height / self.patch) == (side, side);
        ensure!(
            fits,
            "the image processor makes pictures of {size}, but the vision tower takes {side}x{side} patches of {}",
            self.patch
        );
        Ok(side * side)
    }
}
