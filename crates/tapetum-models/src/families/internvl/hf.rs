//! InternVL as `transformers` lays it out, in the checkpoints whose names end in `-hf`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_media::Filter;

use super::vision::{self, EmbeddingNames, InternVl};
use crate::block::{
    BlockConfig, BlockNames, HeadNormKind, HeadNorms, MlpConfig, NormConfig, QkvNames,
};
use crate::checkpoint::{Checkpoint, Settings};
use crate::families::family::Family;
use crate::families::llava_parts::{self, PROJECTOR_NAMES};
use crate::families::markers::Markers;
use crate::vision::{PixelSettings, TowerConfig, TowerNames};
use crate::{DecoderConfig, ProcessorOption};

pub const MAX_PATCHES: ProcessorOption = ProcessorOption::tiles("max_patches");

const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "embeddings.patch_embeddings.projection",
    blocks: "encoder.layer",
};

const EMBEDDING_NAMES: EmbeddingNames = EmbeddingNames {
    positions: "embeddings.position_embeddings",
    class_token: "embeddings.cls_token",
};

const BLOCK_NAMES: BlockNames = BlockNames {
    attention_norm: "layernorm_before",
    qkv: QkvNames::Separate(["attention.q_proj", "attention.k_proj", "attention.v_proj"]),
    out: "attention.projection_layer",
    mlp_norm: "layernorm_after",
};

pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let config = config.clone().with_defaults(json!({
        "vision_feature_layer": -1, "projector_hidden_act": "gelu", "tie_word_embeddings": true,
    }));
    config.require("downsample_ratio", 0.5)?;
    config.require("vision_feature_select_strategy", "default".to_owned())?;
    let decoder = DecoderConfig::read(&config.section("text_config"), "qwen2")?.tied_by(&config)?;
    let image = checkpoint.image_settings()?;
    let vision = config.section("vision_config").with_defaults(json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 448, "patch_size": 14, "norm_type": "layer_norm", "layer_norm_eps": 1e-6, "hidden_act": "gelu",
    }));
    let mut tower = read_tower(&vision, &image)?;
    let mut names = llava_parts::select_layer(&config, &mut tower, llava_parts::tensor_names())?
        .ignoring(["embeddings.mask_token"]);
    if !vision.or("use_mean_pooling", true)? {
        // Only the index -1 stands for the states after the last norm, which is a layer norm whatever the others are.
        if config.get::<i64>("vision_feature_layer")? == -1 {
            vision.require("norm_type", "layer_norm".to_owned())?;
            tower.last_norm = Some("layernorm");
        } else {
            names = names.ignoring(["vision_tower.layernorm."]);
        }
    }

    let mlp = MlpConfig {
        names: PROJECTOR_NAMES,
        width: decoder.block.width,
        activation: config.activation("projector_hidden_act")?,
        bias: true,
    };
    let slot = config.or("image_token_id", 151_667)?;
    // The processor always asks for tiles, whatever `crop_to_patches` is in the image processor's file.
    let vision = InternVl {
        markers: Markers::causal("<IMG_CONTEXT>", slot),
        projector: vision::projector(
            "multi_modal_projector.layer_norm",
            mlp,
            tower.block.width,
            decoder.block.width,
        ),
        side: tower.table_side() * tower.patch,
        min_tiles: image.count_or("min_patches", 1)?,
        max_tiles: image.count_or("max_patches", 12)?,
        tiles_option: MAX_PATCHES,
        is_dynamic: true,
        has_thumbnail: true,
        tower,
        tower_name: "vision_tower",
        is_nvlm: false,
    };
    checkpoint
        .settings("processor_config.json")?
        .require("image_seq_length", vision.tile_tokens())?;
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|endoftext|>"],
        ..Family::new(decoder, names, vision)
    })
}

/// Reads the side of a square, which is written once or twice.
fn square_side(vision: &Settings, key: &str) -> Result<usize> {
    if !vision.value(key).is_some_and(Value::is_array) {
        return vision.count(key);
    }
    let [height, width]: [u16; 2] = vision.get(key)?;
    ensure!(height == width && width > 0, vision.unsupported(key));
    Ok(width.into())
}

fn read_tower(vision: &Settings, image: &Settings) -> Result<TowerConfig> {
    vision.require("use_absolute_position_embeddings", true)?;
    let side = square_side(vision, "image_size")?;
    let patch = square_side(vision, "patch_size")?;
    // Tiles of another size would need the position table to be resampled.
    let tile = image
        .section("size")
        .with_defaults(json!({"height": 384, "width": 384}));
    tile.require("height", side)?;
    tile.require("width", side)?;
    let pixels = PixelSettings::clip(Filter::Bicubic).read(image)?;
    let layers = vision.count("num_hidden_layers")?;
    let tower = TowerConfig::new(TOWER_NAMES, pixels, patch, read_block(vision)?, layers);
    vision::with_embeddings(tower, EMBEDDING_NAMES, side, vision)
}

fn read_block(vision: &Settings) -> Result<BlockConfig> {
    let mut block = vision::read_block(vision, BLOCK_NAMES)?;
    block.qkv_bias = vision.or("attention_bias", false)?;
    block.output_scales = Some(["lambda_1", "lambda_2"]);
    if vision.or("use_qk_norm", false)? {
        // These two do not follow `layer_norm_eps`.
        block.head_norms = Some(HeadNorms {
            names: ["attention.q_norm", "attention.k_norm"],
            norm: NormConfig::rms(1e-6),
            kind: HeadNormKind::AllHeads,
        });
    }
    Ok(block)
}
