//! LFM2-VL: SigLIP 2 on a small picture in its own shape, or on a large one's tiles and thumbnail, in front of LFM2.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_media::{Filter, Reframe, Size};

use super::common::nearest_grid;
use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::block::{MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::{DO_IMAGE_SPLITTING, ProcessorOption};
use crate::vision::{
    PatchOrder, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, ProjectorNorm,
    ShortSide, SmartResize, Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["lfm2_vl"],
    options: &[MAX_TILES, MIN_IMAGE_TOKENS, MAX_IMAGE_TOKENS],
    read,
};

const MAX_TILES: ProcessorOption = ProcessorOption::tiles("max_tiles");
const MIN_IMAGE_TOKENS: ProcessorOption = ProcessorOption::tokens("min_image_tokens");
const MAX_IMAGE_TOKENS: ProcessorOption = ProcessorOption::tokens("max_image_tokens");

/// There is always room for a tile of this many tokens, so that a request can ask for more than the published 256.
const MIN_CAPACITY: usize = 1024;

struct Lfm2Vl {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    /// How a picture that is not split is scaled, and the thumbnail of one that is.
    resize: SmartResize,
    tiling: Tiling,
}

struct Tiling {
    is_enabled: bool,
    /// A tile's side, in pixels.
    side: usize,
    min_tiles: usize,
    max_tiles: usize,
    /// A picture is split if it has more than this many times the pixels of the largest thumbnail.
    tolerance: f64,
    has_thumbnail: bool,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let text = config.section("text_config");
    text.require("model_type", "lfm2".to_owned())?;
    let mut decoder = DecoderConfig::lfm2(&text)?;
    decoder.tied = config.or("tie_embedding", config.or("tie_word_embeddings", true)?)?;

    let processor = checkpoint.settings("processor_config.json")?;
    processor.require("use_image_special_tokens", true)?;
    let image = checkpoint.image_settings()?;
    let tower = read_tower(config, &image)?;
    let tiling = read_tiling(&image, tower.token_side())?;
    let vision = Lfm2Vl {
        markers: Markers::causal("<image>", config.or("image_token_id", 396)?),
        projector: read_projector(config, &tower, decoder.block.width)?,
        resize: read_resize(&image, tower.token_side(), tiling.side)?,
        tiling,
        tower,
    };
    let mut names = TensorNames::new(&[
        ("model.", ""),
        ("language_model.", ""),
        ("vision_tower.vision_model.", "vision_tower."),
    ]);
    names.prefixes.extend(DecoderConfig::LFM2_PREFIXES);
    Ok(Family {
        stop_tokens: &["<|im_end|>"],
        ..Family::new(decoder, names.ignoring(["vision_tower.head."]), vision)
    })
}

fn read_tower(config: &Settings, image: &Settings) -> Result<TowerConfig> {
    let vision = config.section("vision_config");
    vision.require("model_type", "siglip2_vision_model".to_owned())?;
    // The published files switch `do_resize` off, and the processor resizes all the same.
    let pixel_steps = image.clone().without("do_resize");
    let pixels = PixelSettings::symmetric(Filter::Bilinear).read(&pixel_steps)?;
    let mut tower = TowerConfig::siglip(&vision, json!({}), pixels, PositionKind::Antialiased)?;
    if let Some(positions) = &mut tower.positions {
        positions.side = vision.count_or("num_patches", 256)?.isqrt();
    }
    tower.has_linear_patch_embedding = true;
    tower.order = PatchOrder::merged(config.count_or("downsample_factor", 2)?);
    image.require("encoder_patch_size", tower.patch)?;
    image.require("downsample_factor", tower.order.merge)?;
    Ok(tower)
}

fn read_projector(
    config: &Settings,
    tower: &TowerConfig,
    outputs: usize,
) -> Result<ProjectorConfig> {
    let config = config.clone().with_defaults(json!({
        "projector_hidden_size": 2560, "projector_hidden_act": "gelu", "projector_bias": true,
        "projector_use_layernorm": true,
    }));
    let inputs = tower.block.width * tower.order.merge.pow(2);
    let has_norm: bool = config.get("projector_use_layernorm")?;
    let norm = ProjectorNorm {
        name: "layer_norm",
        width: inputs,
        config: NormConfig::layer(1e-5),
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("linear_1", "linear_2"),
        width: config.count("projector_hidden_size")?,
        activation: config.activation("projector_hidden_act")?,
        bias: config.get("projector_bias")?,
    };
    Ok(ProjectorConfig {
        norm: has_norm.then_some(norm),
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    })
}

fn read_tiling(image: &Settings, token_side: usize) -> Result<Tiling> {
    let side = image.count_or("tile_size", 512)?;
    ensure!(
        side.is_multiple_of(token_side),
        "{} must be a multiple of {token_side}, the side of one token",
        image.name("tile_size")
    );
    Ok(Tiling {
        is_enabled: image.or("do_image_splitting", true)?,
        side,
        min_tiles: image.count_or("min_tiles", 2)?,
        max_tiles: image.count_or("max_tiles", 10)?,
        tolerance: image.or("max_pixels_tolerance", 2.0)?,
        has_thumbnail: image.or("use_thumbnail", true)?,
    })
}

fn read_resize(image: &Settings, token_side: usize, tile_side: usize) -> Result<SmartResize> {
    let min_tokens = image.count_or("min_image_tokens", 64)?;
    let max_tokens = image.count_or("max_image_tokens", 256)?;
    let tile_tokens = (tile_side / token_side).pow(2);
    Ok(SmartResize {
        token_side,
        min_pixels: min_tokens * token_side.pow(2),
        max_pixels: max_tokens * token_side.pow(2),
        frames: 1,
        short_side: ShortSide::CountsAsOneToken,
        capacity: MIN_CAPACITY.max(max_tokens).max(tile_tokens),
    })
}

impl Lfm2Vl {
    fn resize_for(&self, options: &LayoutOptions) -> SmartResize {
        let token_area = self.resize.token_side.pow(2);
        let pixels = |option| options.count(option).map(|tokens| tokens * token_area);
        SmartResize {
            min_pixels: pixels(MIN_IMAGE_TOKENS).unwrap_or(self.resize.min_pixels),
            max_pixels: pixels(MAX_IMAGE_TOKENS).unwrap_or(self.resize.max_pixels),
            ..self.resize
        }
    }

    /// Returns the columns and rows of tiles, or `None` if the picture stays whole.
    fn grid(&self, size: Size, max_pixels: usize, options: &LayoutOptions) -> Option<Size> {
        let tiling = &self.tiling;
        let unit = self.resize.token_side as f64;
        let rounded = |side: usize| {
            let nearest = (side as f64 / unit).round_ties_even() * unit;
            nearest.max(self.tower.patch as f64)
        };
        let area = rounded(size.width) * rounded(size.height);
        let is_large = area > max_pixels as f64 * tiling.tolerance;
        let is_enabled = options.flag(DO_IMAGE_SPLITTING);
        if !is_large || !is_enabled.unwrap_or(tiling.is_enabled) {
            return None;
        }
        let asked = options.count(MAX_TILES).unwrap_or(tiling.max_tiles);
        let max_tiles = options.limit_tiles(asked, tiling.side);
        let grid = nearest_grid(size, tiling.side, tiling.min_tiles..=max_tiles);
        (grid.pixels() > 1).then_some(grid)
    }

    fn add_tiles(&self, layout: &mut Layout, grid: Size) {
        let side = self.tiling.side;
        let scaled = Size::new(grid.width * side, grid.height * side);
        let resize = Reframe::resize(scaled, self.tower.pixels.filter);
        let canvas = layout.step(Layout::ORIGINAL, resize);
        let tiles = layout.cut_evenly(canvas, Size::square(side));
        for (index, tile) in tiles.into_iter().enumerate() {
            let row = index / grid.width + 1;
            let column = index % grid.width + 1;
            layout.text(format!("<|img_row_{row}_col_{column}|>"));
            layout.slots(tile, 0..(side / self.resize.token_side).pow(2));
        }
    }
}

impl Vision for Lfm2Vl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let resize = self.resize_for(options);
        let tokens = resize.token_grid(size, options.side_limit);
        let filter = self.tower.pixels.filter;

        let mut layout = Layout::new(size);
        layout.text("<|image_start|>");
        if let Some(grid) = self.grid(size, resize.max_pixels, options) {
            self.add_tiles(&mut layout, grid);
            if self.tiling.has_thumbnail {
                layout.text("<|img_thumbnail|>");
                resize.add_tile(&mut layout, tokens, filter);
            }
        } else {
            resize.add_tile(&mut layout, tokens, filter);
        }
        layout.text("<|image_end|>");
        layout
    }

    fn max_tile_pixels(&self) -> usize {
        self.resize.max_tile_pixels()
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let tokens = self.resize.capacity.min(context);
        let patches = tokens * self.tower.order.merge.pow(2);
        let scope = loader.at("multi_modal_projector");
        let projector = Projector::load(&scope, self.projector, tokens)?;
        Tower::load(&loader.at("vision_tower"), &self.tower, patches, projector)
    }
}
