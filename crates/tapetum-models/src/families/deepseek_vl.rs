//! DeepSeek-VL with one tower: the picture is scaled to fit a square SigLIP tile, and padded in the mean colour.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_media::{Filter, Reframe, Size};

use super::common::longer_side;
use super::family::{Family, Registration, Vision};
use super::llava_parts;
use super::markers::Markers;
use crate::block::MlpNames;
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::vision::{PixelSettings, PositionKind, Projector, ProjectorConfig, Tower, TowerConfig};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["deepseek_vl"],
    options: &[],
    read,
};

struct DeepseekVl {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    side: usize,
    /// A thin picture is stretched to this many pixels.
    min_side: usize,
    patches: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig {
        tied: config.or("tie_word_embeddings", true)?,
        ..DecoderConfig::read(&config.section("text_config"), "llama")?
    };
    let vision = config.section("vision_config");
    let image = checkpoint.image_settings()?;
    vision.require("model_type", "siglip_vision_model".to_owned())?;
    image.require("do_resize", true)?;
    image.require("do_pad", true)?;
    let side = image.section("size").count_or("height", 384)?;
    let min_side = image.count_or("min_size", 14)?;
    image.section("size").require("width", side)?;
    ensure!(
        min_side <= side,
        "{} must be at most {side}",
        image.name("min_size")
    );

    let pixels = PixelSettings::clip(Filter::Bicubic).read(&image)?;
    let tower = TowerConfig::siglip(&vision, json!({}), pixels, PositionKind::Exact)?;
    // The aligner has no settings of its own, and is LLaVA's default projector.
    let defaults = Settings::empty("config.json");
    let aligner = MlpNames::plain("aligner.linear1", "aligner.linear2");
    let vision = DeepseekVl {
        markers: Markers::causal("<image_placeholder>", config.or("image_token_id", 100_015)?),
        projector: llava_parts::projector(
            &defaults,
            aligner,
            tower.block.width,
            decoder.block.width,
        )?,
        patches: tower.fixed_patches(Size::square(side))?,
        tower,
        side,
        min_side,
    };
    let names = TensorNames::new(&[
        ("model.", ""),
        ("language_model.", ""),
        ("vision_model.vision_model.", "vision_model."),
    ]);
    let names = names.ignoring(["vision_model.head."]);
    Ok(Family::new(decoder, names, vision))
}

impl Vision for DeepseekVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let scale = self.side as f64 / longer_side(size) as f64;
        let scale_side = |length: usize| {
            let scaled = (length as f64 * scale).round_ties_even() as usize;
            scaled.max(self.min_side)
        };
        let scaled = Size::new(scale_side(size.width), scale_side(size.height));
        let pixels = &self.tower.pixels;
        let square = Size::square(self.side);
        let padded = Reframe::centred(scaled, pixels.filter, square, pixels.mean_colour());

        let mut layout = Layout::new(size);
        let tile = layout.tile(Layout::ORIGINAL, padded);
        layout.slots(tile, 0..self.patches);
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.patches)?;
        let tower = loader.at("vision_model");
        Tower::load(&tower, &self.tower, self.patches, projector)
    }
}
