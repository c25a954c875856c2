//! PaddleOCR-VL: SigLIP with rotary positions on the whole picture, in front of ERNIE 4.5 with positions on three axes.

use anyhow::Result;
use serde_json::json;
use tapetum_kernels::Activation;
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use super::qwen2_vl;
use crate::block::{MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::vision::{
    PatchOrder, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, ProjectorNorm,
    ShortSide, SmartResize, Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["paddleocr_vl"],
    options: &[],
    read,
};

const PLACEHOLDER: &str = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>";

/// The published checkpoints' most tokens a picture. There is always room for this, whatever a fine-tune has set.
const PUBLISHED_MAX_TOKENS: usize = 3600;

struct PaddleOcrVl {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    resize: SmartResize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = read_decoder(config)?;
    let image = checkpoint.image_settings()?;
    let tower = read_tower(&config.section("vision_config"), &image)?;
    let default_resize = SmartResize {
        token_side: tower.token_side(),
        min_pixels: 384 * 384,
        max_pixels: 1536 * 1536,
        frames: 1,
        short_side: ShortSide::EnlargedAndRounded,
        capacity: PUBLISHED_MAX_TOKENS,
    };
    let vision = PaddleOcrVl {
        markers: Markers::causal(PLACEHOLDER, config.or("image_token_id", 100_295)?),
        projector: projector(&tower, decoder.block.width),
        resize: default_resize.read(&image)?,
        tower,
    };
    let names = TensorNames::new(&[
        ("model.", ""),
        ("language_model.", ""),
        ("mlp_AR.", "projector."),
    ]);
    // The published tower has a pooling head and a second position table, and the model reads neither.
    let names = names.ignoring(["vision_model.head.", "packing_position_embedding."]);
    Ok(Family {
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

/// The published config.json is flat, and one that `save_pretrained` has written is nested.
fn read_decoder(config: &Settings) -> Result<DecoderConfig> {
    let text = if config.has("text_config") {
        config.section("text_config")
    } else {
        config.clone()
    };
    let defaults = json!({
        "vocab_size": 103424, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 18,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": true,
    });
    let mut decoder = DecoderConfig::llama(&text, defaults)?;
    let has_bias = text.or("use_bias", false)?;
    decoder.block = decoder.block.with_attention_bias(has_bias);
    decoder.block.mlp.bias = has_bias;
    qwen2_vl::section_rotary_axes(&mut decoder, &text, [16, 24, 24])?;
    decoder.tied_by(config)
}

fn read_tower(vision: &Settings, image: &Settings) -> Result<TowerConfig> {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
        "image_size": 384, "patch_size": 14,
    });
    let pixels = PixelSettings::clip(Filter::Bicubic).read(image)?;
    let mut tower = TowerConfig::siglip(vision, defaults, pixels, PositionKind::CentredBilinear)?;
    tower.order = PatchOrder::merged(vision.count_or("spatial_merge_size", 2)?);
    tower.read_axial_rope(vision)?;
    image.require("patch_size", tower.patch)?;
    image.require("merge_size", tower.order.merge)?;
    image.require("temporal_patch_size", 1)?;
    Ok(tower)
}

fn projector(tower: &TowerConfig, outputs: usize) -> ProjectorConfig {
    let inputs = tower.block.width * tower.order.merge.pow(2);
    let norm = ProjectorNorm {
        name: "pre_norm",
        width: tower.block.width,
        config: NormConfig::layer(1e-5),
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("linear_1", "linear_2"),
        width: inputs,
        activation: Activation::Gelu,
        bias: true,
    };
    ProjectorConfig {
        norm: Some(norm),
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    }
}

impl Vision for PaddleOcrVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let markers = ["<|IMAGE_START|>", "<|IMAGE_END|>"];
        self.resize
            .layout(size, options, self.tower.pixels.filter, markers)
    }

    fn max_tile_pixels(&self) -> usize {
        self.resize.max_tile_pixels()
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let tokens = self.resize.capacity.min(context);
        let patches = tokens * self.tower.order.merge.pow(2);
        let projector = Projector::load(&loader.at("projector"), self.projector, tokens)?;
        let scope = loader.at("visual.vision_model");
        Tower::load(&scope, &self.tower, patches, projector)
    }
}
