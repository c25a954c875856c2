//! DeepSeek-VL with one tower: the picture is scaled to fit a square SigLIP tile, and padded in the mean colour.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision, llava};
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
    least_side: usize,
    patches: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig {
        tied: config.or("tie_word_embeddings", true)?,
        ..DecoderConfig::read(&config.section("text_config"), "llama")?
    };
    let (vision, image) = (
        config.section("vision_config"),
        checkpoint.image_settings()?,
    );
    vision.require("model_type", "siglip_vision_model".to_owned())?;
    ["do_resize", "do_pad"]
        .iter()
        .try_for_each(|key| image.require(key, true))?;
    let (side, least_side) = (
        image.section("size").count_or("height", 384)?,
        image.count_or("min_size", 14)?,
    );
    image.section("size").require("width", side)?;
    ensure!(
        least_side <= side,
        "{} must be at most {side}",
        image.name("min_size")
    );

    let pixels = PixelSettings::clip(Filter::Bicubic).read(&image)?;
    let tower = TowerConfig::siglip(&vision, json!({}), pixels, PositionKind::Exact)?;
    // The aligner has no settings of its own, and is LLaVA's default projector.
    let (defaults, aligner) = (
        Settings::empty("config.json"),
        MlpNames::plain("aligner.linear1", "aligner.linear2"),
    );
    let vision = DeepseekVl {
        markers: Markers::causal("<image_placeholder>", config.or("image_token_id", 100_015)?),
        projector: llava::projector(&defaults, aligner, tower.block.width, decoder.block.width)?,
        patches: tower.fixed_patches(Size::square(side))?,
        tower,
        side,
        least_side,
    };
    let names = TensorNames::new(&[
        ("model.", ""),
        ("language_model.", ""),
        ("vision_model.vision_model.", "vision_model."),
    ]);
    Ok(Family::new(
        decoder,
        names.ignoring(["vision_model.head."]),
        vision,
    ))
}

impl Vision for DeepseekVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let scale = self.side as f64 / size.width.max(size.height) as f64;
        let [width, height] = [size.width, size.height].map(|length| {
            ((length as f64 * scale).round_ties_even() as usize).max(self.least_side)
        });
        let (pixels, mut layout) = (&self.tower.pixels, Layout::new(size));
        let fill = pixels.mean_colour();
        let padded = Reframe::centred(
            Size::new(width, height),
            pixels.filter,
            Size::square(self.side),
            fill,
        );
        let tile = layout.tile(Layout::ORIGINAL, padded);
        layout.slots(tile, 0..self.patches);
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.patches)?;
        Tower::load(
            &loader.at("vision_model"),
            &self.tower,
            self.patches,
            projector,
        )
    }
}
