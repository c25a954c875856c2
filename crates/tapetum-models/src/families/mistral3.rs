//! Mistral Small 3, Ministral 3 and LightOnOCR: Pixtral's tower, with each square of patches merged into one token.

use anyhow::Result;
use serde_json::{Value, json};
use tapetum_media::Filter;

use super::family::{Family, Registration};
use super::llava_parts::{self, PROJECTOR_NAMES};
use super::markers::Markers;
use super::pixtral::{self, MergerConfig, Pixtral, Resizing, RowEnds};
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings};
use crate::vision::PixelSettings;

pub const REGISTRATION: Registration = Registration {
    model_types: &["mistral3", "lighton_ocr"],
    options: &[],
    read,
};

const LIGHTON_PREFIXES: [(&str, &str); 2] = [
    ("vision_encoder.", "vision_tower."),
    ("vision_projection.", "multi_modal_projector."),
];

/// What the processor does with a picture and with its placeholder.
struct Processing {
    placeholder: String,
    row_ends: Option<RowEnds>,
    resizing: Resizing,
    pixels: PixelSettings,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    if has_only_consolidated_weights(checkpoint)? {
        return pixtral::read_params(&checkpoint.settings("params.json")?);
    }
    let is_lighton = is_lighton(config)?;
    let config = with_class_defaults(config, is_lighton);
    let text_type = if is_lighton { "qwen3" } else { "mistral" };
    let decoder =
        DecoderConfig::read(&config.section("text_config"), text_type)?.tied_by(&config)?;
    let vision = config
        .section("vision_config")
        .with_defaults(json!({"hidden_act": "gelu", "patch_size": 16, "image_size": 1024}));
    vision.require("model_type", "pixtral".to_owned())?;
    let merge = config.count("spatial_merge_size")?;
    let processing = if is_lighton {
        read_lighton_processing(checkpoint, &vision, merge)?
    } else {
        read_mistral_processing(checkpoint, &vision, merge)?
    };

    let mut tower = pixtral::read_tower(&vision, processing.pixels)?;
    let mut names = llava_parts::select_layer(&config, &mut tower, llava_parts::tensor_names())?;
    names.prefixes.extend(LIGHTON_PREFIXES);
    let default_slot = if is_lighton { 151_655 } else { 10 };
    let slot = llava_parts::image_token(&config, default_slot)?;
    let vision = Pixtral {
        markers: Markers::causal(processing.placeholder, slot),
        row_ends: processing.row_ends,
        resizing: processing.resizing,
        merger: Some(MergerConfig {
            side: merge,
            norm_name: "multi_modal_projector.norm",
            norm: decoder.block.norm,
            layer_name: "multi_modal_projector.patch_merger.merging_layer",
        }),
        projector: llava_parts::projector(
            &config,
            PROJECTOR_NAMES,
            tower.block.width,
            decoder.block.width,
        )?,
        tower,
        tower_name: "vision_tower",
    };
    Ok(Family {
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

/// Mistral publishes the weights in both layouts, so people often download only one of them.
fn has_only_consolidated_weights(checkpoint: &Checkpoint) -> Result<bool> {
    Ok(!checkpoint.holds_weights("model")?
        && checkpoint.holds_weights("consolidated")?
        && checkpoint.file("params.json")?.is_some())
}

/// LightOnOCR's published files give Mistral 3's model type, and their own architecture.
fn is_lighton(config: &Settings) -> Result<bool> {
    let architectures: Vec<String> = config.or("architectures", Vec::new())?;
    let is_named = |name: &String| name.to_lowercase().starts_with("lightonocr");
    Ok(config.get::<String>("model_type")? == "lighton_ocr" || architectures.iter().any(is_named))
}

/// The defaults of a part count only where the whole of its section is missing.
fn with_class_defaults(config: &Settings, is_lighton: bool) -> Settings {
    let parts = if is_lighton {
        json!({
            "vision_config": {"patch_size": 14, "image_size": 1540, "hidden_act": "silu"},
            "text_config": {
                "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16,
                "num_key_value_heads": 8, "max_position_embeddings": 40960, "rope_theta": 1e6,
            },
        })
    } else {
        json!({
            "vision_config": {"patch_size": 14, "image_size": 1540},
            "text_config": {
                "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40, "head_dim": 128,
                "vocab_size": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": null,
            },
        })
    };
    config.clone().with_defaults(parts).with_defaults(json!({
        "vision_feature_layer": -1, "multimodal_projector_bias": false, "spatial_merge_size": 2,
        "tie_word_embeddings": true,
    }))
}

/// Reads the processor's own settings, whose sizes must be the model's.
fn read_processor(checkpoint: &Checkpoint, vision: &Settings, merge: usize) -> Result<Settings> {
    let processor = checkpoint.settings("processor_config.json")?;
    processor.require("patch_size", vision.count("patch_size")?)?;
    processor.require("spatial_merge_size", merge)?;
    Ok(processor)
}

fn read_resizing(image: &Settings, multiple: usize) -> Result<Resizing> {
    let size = image.section("size");
    if !size.has("longest_edge") {
        image.forbid("size")?;
    }
    Ok(Resizing {
        longest_edge: size.count_or("longest_edge", 1024)?,
        multiple,
        as_mistral_common: false,
    })
}

fn read_mistral_processing(
    checkpoint: &Checkpoint,
    vision: &Settings,
    merge: usize,
) -> Result<Processing> {
    let processor = read_processor(checkpoint, vision, merge)?;
    let token_side = vision.count("patch_size")? * merge;
    let mut pixels = PixelSettings::clip(Filter::Bicubic);
    // Mistral Small 3.2 has no image processor, and leaves pictures to `mistral-common`.
    let resizing = if !checkpoint.has_image_settings()? && checkpoint.file("tekken.json")?.is_some()
    {
        Resizing {
            longest_edge: vision.count("image_size")?,
            multiple: token_side,
            as_mistral_common: true,
        }
    } else {
        let image = checkpoint.image_settings()?;
        pixels = pixels.read(&image)?;
        read_resizing(&image, token_side)?
    };
    Ok(Processing {
        placeholder: processor.or("image_token", "[IMG]".to_owned())?,
        row_ends: Some(RowEnds::read(&processor)?),
        resizing,
        pixels,
    })
}

/// `transformers` stretches LightOnOCR's pictures to whole patches, and not to whole tokens.
fn read_lighton_processing(
    checkpoint: &Checkpoint,
    vision: &Settings,
    merge: usize,
) -> Result<Processing> {
    let processor = read_processor(checkpoint, vision, merge)?;
    let image = checkpoint.image_settings()?;
    let patch = match image.value("patch_size") {
        Some(Value::Object(_)) => {
            let sides = image.section("patch_size");
            sides.require("width", sides.count("height")?)?;
            sides.count("height")?
        }
        _ => image.count_or("patch_size", 16)?,
    };
    Ok(Processing {
        placeholder: processor.or("image_token", "<|image_pad|>".to_owned())?,
        row_ends: None,
        resizing: read_resizing(&image, patch)?,
        pixels: PixelSettings::clip(Filter::Bicubic).read(&image)?,
    })
}
