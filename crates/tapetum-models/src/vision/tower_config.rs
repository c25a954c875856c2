//! The vision transformer's settings, and how SigLIP and CLIP spell them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::Heads;
use tapetum_media::Size;

use super::patches::PatchOrder;
use super::pixels::PixelSettings;
use super::positions::{PositionConfig, PositionKind};
use super::window_merger::WindowMergerConfig;
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::Settings;
use crate::rope::{Rope, geometric};

#[derive(Clone, Copy, Debug)]
pub struct TowerNames {
    pub patch_embedding: &'static str,
    pub blocks: &'static str,
}

const SIGLIP_TOWER: TowerNames = TowerNames {
    patch_embedding: "embeddings.patch_embedding",
    blocks: "encoder.layers",
};

const SIGLIP_BLOCK: BlockNames = BlockNames {
    attention_norm: "layer_norm1",
    qkv: QkvNames::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    out: "self_attn.out_proj",
    mlp_norm: "layer_norm2",
};

#[derive(Clone, Debug)]
pub struct TowerConfig {
    pub names: TowerNames,
    pub pixels: PixelSettings,
    /// A patch's side, in pixels.
    pub patch: usize,
    /// The depth of a three-dimensional patch kernel.
    pub frames: Option<usize>,
    pub order: PatchOrder,
    /// Whether the patch kernel is stored as a linear layer, whose inputs have each pixel's channels together.
    pub has_linear_patch_embedding: bool,
    pub patch_bias: bool,
    pub positions: Option<PositionConfig>,
    /// The tensor of a token that goes before the patches. It has the first row of the position table.
    pub class_token: Option<&'static str>,
    /// Whether the position table and the class token are stored as batches of one.
    pub batched_embeddings: bool,
    /// Whether the connector is given only the patches' rows.
    pub drops_class_row: bool,
    /// Axis 0 is a patch's row and axis 1 its column.
    pub rope: Option<Rope>,
    pub first_norm: Option<&'static str>,
    pub block: BlockConfig,
    /// The number of layers that are run, which may be fewer than are stored.
    pub layers: usize,
    /// The layers that attend within the windows of `order`. The others attend to the whole tile.
    pub windowed_layers: Vec<usize>,
    /// It makes the first merge of `order`. A tower that has one has no class token, rotary embedding or windowed
    /// layer.
    pub window_merger: Option<WindowMergerConfig>,
    pub last_norm: Option<&'static str>,
}

impl TowerConfig {
    /// Makes a tower of blocks and a patch projection, with none of the options.
    pub fn new(
        names: TowerNames,
        pixels: PixelSettings,
        patch: usize,
        block: BlockConfig,
        layers: usize,
    ) -> Self {
        Self {
            names,
            pixels,
            patch,
            frames: None,
            order: PatchOrder::merged(1),
            has_linear_patch_embedding: false,
            patch_bias: false,
            positions: None,
            class_token: None,
            batched_embeddings: false,
            drops_class_row: false,
            rope: None,
            first_norm: None,
            block,
            layers,
            windowed_layers: Vec::new(),
            window_merger: None,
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
        let width = vision.count("hidden_size")?;
        let head_count = vision.count("num_attention_heads")?;
        let heads = Heads::new(head_count, head_count, width / head_count);
        let mlp = MlpConfig {
            names: MlpNames::plain("mlp.fc1", "mlp.fc2"),
            width: vision.count("intermediate_size")?,
            activation: vision.activation("hidden_act")?,
            bias: true,
        };
        let norm = NormConfig::layer(vision.get("layer_norm_eps")?);
        let block =
            BlockConfig::new(SIGLIP_BLOCK, width, heads, norm, mlp)?.with_attention_bias(true);
        let patch = vision.count("patch_size")?;
        let layers = vision.count("num_hidden_layers")?;
        let positions = PositionConfig {
            name: "embeddings.position_embedding.weight",
            side: vision.count("image_size")? / patch,
            kind,
        };
        Ok(Self {
            patch_bias: true,
            positions: Some(positions),
            last_norm: Some("post_layernorm"),
            ..Self::new(SIGLIP_TOWER, pixels, patch, block, layers)
        })
    }

    /// CLIP's tower, which is SigLIP's with a class token and a first norm. `defaults` holds those that differ from
    /// CLIP's.
    pub fn clip(vision: &Settings, defaults: Value, pixels: PixelSettings) -> Result<Self> {
        let vision = vision.clone().with_defaults(defaults);
        let clip_defaults =
            json!({"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5});
        Ok(Self {
            patch_bias: false,
            class_token: Some("embeddings.class_embedding"),
            first_norm: Some("pre_layrnorm"),
            ..Self::siglip(&vision, clip_defaults, pixels, PositionKind::Exact)?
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

    /// Adds a rotary embedding in which a patch's row and its column each take half of the pairs, with the same
    /// frequencies.
    pub fn read_axial_rope(&mut self, vision: &Settings) -> Result<()> {
        let head_size = self.block.heads.size;
        let theta = Rope::axial_theta(vision, head_size)?;
        let for_axis = |axis| geometric(theta, head_size / 4, axis);
        self.rope = Some(Rope::new(for_axis(0).chain(for_axis(1))));
        Ok(())
    }

    /// Returns the pixels along the side of one token.
    pub fn token_side(&self) -> usize {
        self.patch * self.order.merge
    }

    /// Returns the entries along a side of the position table, or 0 if there is none.
    pub fn table_side(&self) -> usize {
        self.positions.map_or(0, |positions| positions.side)
    }

    /// Returns 1 if a tile's rows start with a class token, and otherwise 0.
    pub fn class_rows(&self) -> usize {
        usize::from(self.class_token.is_some())
    }

    /// Runs only the first `layers`. Returns the name prefixes of the others, for a tower that is stored under `scope`.
    pub fn keep_layers(&mut self, layers: usize, scope: &str) -> Vec<String> {
        let dropped = layers..self.layers;
        self.layers = layers;
        dropped
            .map(|layer| format!("{scope}.{}.{layer}.", self.names.blocks))
            .collect()
    }

    /// The patches in a tile of `size`, which must be those of the position table.
    pub fn fixed_patches(&self, size: Size) -> Result<usize> {
        let side = self.table_side();
        let fits = side > 0 && size.width / self.patch == side && size.height / self.patch == side;
        ensure!(
            fits,
            "the image processor makes pictures of {size}, but the vision tower takes {side}x{side} patches of {}",
            self.patch
        );
        Ok(side * side)
    }
}
