//! Pixtral in the layout of `transformers`, whose model type is LLaVA's.

use anyhow::Result;
use serde_json::json;
use tapetum_media::Filter;

use super::vision::{Pixtral, Resizing, RowEnds, read_tower};
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings};
use crate::families::family::Family;
use crate::families::llava_parts::{self, PROJECTOR_NAMES};
use crate::families::markers::Markers;
use crate::vision::PixelSettings;

pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder =
        DecoderConfig::read(&config.section("text_config"), "mistral")?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    config.require("vision_feature_select_strategy", "full".to_owned())?;
    let vision = config
        .section("vision_config")
        .with_defaults(json!({"hidden_act": "gelu"}));
    let pixels = PixelSettings::clip(Filter::Bicubic).read(&image)?;
    let mut tower = read_tower(&vision, pixels)?;
    let names = llava_parts::select_layer(config, &mut tower, llava_parts::tensor_names())?;
    let vision = Pixtral {
        markers: Markers::causal("[IMG]", llava_parts::image_token(config, 10)?),
        row_ends: Some(RowEnds::default()),
        resizing: Resizing {
            longest_edge: image.section("size").count_or("longest_edge", 1024)?,
            multiple: tower.patch,
            as_mistral_common: false,
        },
        merger: None,
        projector: llava_parts::projector(
            config,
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
