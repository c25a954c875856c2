//! Idefics3 and SmolVLM: a grid of square tiles and one of the whole picture, SigLIP, and a pixel shuffle.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_media::{Filter, Reframe, Size};

use super::common::longer_side;
use super::family::{Family, Registration, Vision};
use super::idefics3_parts::{MAX_EDGE, WRAPPER, with_long_side};
use super::markers::Markers;
use super::smolvlm_video::SmolVlmVideo;
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::{DO_IMAGE_SPLITTING, LONGEST_EDGE};
use crate::video::{VideoForm, video_settings};
use crate::vision::{
    PatchOrder, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, Tower,
    TowerConfig,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["idefics3", "smolvlm"],
    options: &[],
    read,
};

struct Idefics3 {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    longest_edge: usize,
    /// A tile's side, in pixels.
    tile: usize,
    tile_tokens: usize,
    splits: bool,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig::read(&config.section("text_config"), "llama")?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    let image = image.with_defaults(
        json!({"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}),
    );

    let pixels = PixelSettings::symmetric(Filter::Lanczos).read(&image)?;
    let defaults = json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32});
    let vision = config.section("vision_config");
    let mut tower = TowerConfig::siglip(&vision, defaults, pixels, PositionKind::Buckets)?;
    let merge = config.count_or("scale_factor", 2)?;
    let tile = image.section("max_image_size").count("longest_edge")?;
    tower.order = PatchOrder::merged(merge);

    let patches = tile / tower.patch;
    let tile_tokens = checkpoint
        .settings("processor_config.json")?
        .count_or("image_seq_len", (patches / merge).pow(2))?;
    ensure!(
        patches > 0 && patches * patches == tile_tokens * merge * merge,
        "image_seq_len is {tile_tokens}, but a tile has {patches}x{patches} patches, merged {merge}x{merge}"
    );
    let projector = ProjectorConfig {
        norm: None,
        inputs: tower.block.width * merge * merge,
        projection: Projection::Linear("model.connector.modality_projection.proj"),
        outputs: decoder.block.width,
    };
    let slot = config.or("image_token_id", 128_257)?;
    let is_smolvlm2 = config.get::<String>("model_type")? == "smolvlm";
    let video = if is_smolvlm2 {
        let read = |video| SmolVlmVideo::read(video, &tower.pixels, tile, tile_tokens, slot);
        VideoForm::new(video_settings(checkpoint).and_then(read))
    } else {
        VideoForm::Pictures
    };
    let vision = Idefics3 {
        markers: Markers::causal("<image>", slot),
        longest_edge: image.section("size").count("longest_edge")?,
        splits: image.or("do_image_splitting", true)?,
        tower,
        projector,
        tile,
        tile_tokens,
    };
    let names = TensorNames::new(&[("model.text_model.", "")]);
    Ok(Family {
        stop_tokens: &["<end_of_utterance>"],
        obeys_tokenizer_class: !is_smolvlm2,
        video,
        ..Family::new(decoder, names, vision)
    })
}

impl Idefics3 {
    /// Returns the size to which the processor first scales the picture.
    fn scaled_size(&self, size: Size, options: &LayoutOptions) -> Size {
        let asked = options.count(LONGEST_EDGE).unwrap_or(self.longest_edge);
        // A side limit below one tile would lose detail and save no tokens.
        let longest_edge = options.limit(asked).max(asked.min(self.tile));
        let scaled = with_long_side(size, longest_edge, |side| side.next_multiple_of(2));
        if longest_edge > MAX_EDGE {
            return with_long_side(scaled, MAX_EDGE, |side| side);
        }
        scaled
    }

    /// Cuts a canvas into tiles, each of which is introduced by its row and column.
    fn add_grid(&self, layout: &mut Layout, canvas: usize) {
        let columns = layout.size(canvas).width / self.tile;
        let tiles = layout.cut_evenly(canvas, Size::square(self.tile));
        for (row, tiles) in tiles.chunks(columns).enumerate() {
            for (column, &tile) in tiles.iter().enumerate() {
                layout.text(format!("{WRAPPER}<row_{}_col_{}>", row + 1, column + 1));
                layout.slots(tile, 0..self.tile_tokens);
            }
            layout.text("\n");
        }
        layout.text("\n");
    }
}

impl Vision for Idefics3 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let resize = |size| Reframe::resize(size, self.tower.pixels.filter);
        let tile_size = Size::square(self.tile);
        let scaled = self.scaled_size(size, options);
        let mut layout = Layout::new(size);
        let mut canvas = layout.step(Layout::ORIGINAL, resize(scaled));

        if options.flag(DO_IMAGE_SPLITTING).unwrap_or(self.splits) {
            let whole_tiles = |side: usize| side.max(1).next_multiple_of(self.tile);
            let grid = with_long_side(scaled, whole_tiles(longer_side(scaled)), whole_tiles);
            canvas = layout.step(canvas, resize(grid));
            if grid != tile_size {
                self.add_grid(&mut layout, canvas);
            }
        }
        let whole = layout.tile(canvas, resize(tile_size));
        layout.text(format!("{WRAPPER}<global-img>"));
        layout.slots(whole, 0..self.tile_tokens);
        layout.text(WRAPPER);
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.tile_tokens)?;
        let patches = (self.tile / self.tower.patch).pow(2);
        let tower = loader.at("model.vision_model");
        Tower::load(&tower, &self.tower, patches, projector)
    }
}
