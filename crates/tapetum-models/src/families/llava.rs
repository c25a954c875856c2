//! LLaVA 1.5, which sees one square of the picture, and LLaVA-NeXT, which adds a grid of tiles at a finer scale.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::Matrix;
use tapetum_media::{Filter, Reframe, Size};

use super::common::{aspect_ratio, longer_side};
use super::family::{Family, Registration, Vision};
use super::llava_parts::{self, PROJECTOR_NAMES};
use super::markers::Markers;
use super::pixtral;
use crate::checkpoint::{Checkpoint, Loader, Settings};
use crate::options::DO_IMAGE_SPLITTING;
use crate::vision::{
    Connector, Framing, PixelSettings, PositionKind, Projector, ProjectorConfig, TileContext,
    Tower, TowerConfig, append_rows,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["llava", "llava_next"],
    options: &[],
    read,
};

struct Llava {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    framing: Framing,
    /// Whether the picture is first padded to a square, in the mean colour.
    pads: bool,
    /// The rows of the tower's output that become tokens.
    rows: Range<usize>,
    /// LLaVA-NeXT's canvases, each a whole number of tiles.
    grids: Option<Vec<Size>>,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let is_next = config.get::<String>("model_type")? == "llava_next";
    let vision = config.section("vision_config");
    let tower_type = vision.or("model_type", "clip_vision_model".to_owned())?;
    if tower_type == "pixtral" && !is_next {
        return pixtral::read(checkpoint, config);
    }
    let decoder = DecoderConfig::read(&config.section("text_config"), "llama")?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    let mut tower = read_tower(&vision, &tower_type, &image)?;
    let names = llava_parts::select_layer(config, &mut tower, llava_parts::tensor_names())?;
    let framing = Framing::read(&image, tower.pixels.filter, 224)?;
    let patches = tower.fixed_patches(framing.size())?;
    let rows = read_feature_rows(config, tower.class_rows() + patches)?;
    let grids = if is_next {
        let has_one_token_a_patch = rows.len() == patches;
        Some(read_grids(
            config,
            &image,
            framing.size().width,
            has_one_token_a_patch,
        )?)
    } else {
        None
    };
    let vision = Llava {
        markers: Markers::causal("<image>", llava_parts::image_token(config, 32_000)?),
        projector: llava_parts::projector(
            config,
            PROJECTOR_NAMES,
            tower.block.width,
            decoder.block.width,
        )?,
        pads: pads_to_square(&image)?,
        grids,
        tower,
        framing,
        rows,
    };
    Ok(Family {
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

fn read_tower(vision: &Settings, tower_type: &str, image: &Settings) -> Result<TowerConfig> {
    match tower_type {
        "clip_vision_model" => {
            let pixels = PixelSettings::clip(Filter::Bicubic).read(image)?;
            TowerConfig::clip(vision, json!({}), pixels)
        }
        "siglip_vision_model" => {
            let pixels = PixelSettings::symmetric(Filter::Bicubic).read(image)?;
            TowerConfig::siglip(vision, json!({}), pixels, PositionKind::Exact)
        }
        _ => Err(vision.unsupported("model_type")),
    }
}

/// The default drops the tower's first row, whether or not that is a class token's.
fn read_feature_rows(config: &Settings, tower_rows: usize) -> Result<Range<usize>> {
    const KEY: &str = "vision_feature_select_strategy";
    match config.or(KEY, "default".to_owned())?.as_str() {
        "default" => Ok(1..tower_rows),
        "full" => Ok(0..tower_rows),
        _ => Err(config.unsupported(KEY)),
    }
}

/// `do_pad` means something else to other processors.
fn pads_to_square(image: &Settings) -> Result<bool> {
    if !image.or("do_pad", false)? {
        return Ok(false);
    }
    let processor = image.or("image_processor_type", String::new())?;
    Ok(processor.starts_with("LlavaImageProcessor"))
}

fn read_grids(
    config: &Settings,
    image: &Settings,
    side: usize,
    has_one_token_a_patch: bool,
) -> Result<Vec<Size>> {
    const KEY: &str = "image_grid_pinpoints";
    let default = vec![[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]];
    let listed: Vec<[usize; 2]> = config.or(KEY, default)?;
    image.require(KEY, listed.clone())?;
    let is_whole_tiles =
        |length: &usize| length.is_multiple_of(side) && (1..=64).contains(&(length / side));
    ensure!(
        listed.iter().flatten().all(is_whole_tiles) && has_one_token_a_patch,
        "{} must hold multiples of {side}, with one token a patch",
        config.name(KEY)
    );
    Ok(listed
        .into_iter()
        .map(|[height, width]| Size::new(width, height))
        .collect())
}

/// Returns the canvas that keeps the most of the picture's pixels and, among those, wastes the fewest.
fn best_grid(size: Size, grids: impl Iterator<Item = Size>) -> Option<Size> {
    let width = size.width as f64;
    let height = size.height as f64;
    grids.min_by_key(|grid| {
        let scale = (grid.width as f64 / width).min(grid.height as f64 / height);
        let scaled = Size::new((width * scale) as usize, (height * scale) as usize);
        let kept = scaled.pixels().min(size.pixels());
        (Reverse(kept), grid.pixels() - kept)
    })
}

/// Scales the picture to touch the canvas's sides, and puts it in the middle, on black.
fn letterbox(size: Size, canvas: Size, filter: Filter) -> Reframe {
    let width_scale = canvas.width as f64 / size.width as f64;
    let height_scale = canvas.height as f64 / size.height as f64;
    let scaled = if width_scale < height_scale {
        let height = (size.height as f64 * width_scale).ceil() as usize;
        Size::new(canvas.width, height.min(canvas.height))
    } else {
        let width = (size.width as f64 * height_scale).ceil() as usize;
        Size::new(width.min(canvas.width), canvas.height)
    };
    Reframe::centred(scaled, filter, canvas, [0; 3])
}

/// Returns the columns and the rows of `patches` that are not the letterbox's padding.
fn unpadded(size: Size, patches: Size) -> [Range<usize>; 2] {
    let middle = |covered: f64, all: usize| {
        // The reference rounds to seven places before it truncates.
        let covered = ((covered * 1e7).round() / 1e7) as usize;
        let padding = all.saturating_sub(covered) / 2;
        padding..all - padding
    };
    if aspect_ratio(size) > aspect_ratio(patches) {
        let scale = patches.width as f64 / size.width as f64;
        [
            0..patches.width,
            middle(size.height as f64 * scale, patches.height),
        ]
    } else {
        let scale = patches.height as f64 / size.height as f64;
        [
            middle(size.width as f64 * scale, patches.width),
            0..patches.height,
        ]
    }
}

impl Llava {
    fn single_tile_layout(&self, size: Size) -> Layout {
        let mut layout = Layout::new(size);
        let mut canvas = Layout::ORIGINAL;
        if self.pads {
            let square = Size::square(longer_side(size));
            let fill = self.tower.pixels.mean_colour();
            canvas = layout.step(
                canvas,
                Reframe::centred(size, Filter::Nearest, square, fill),
            );
        }
        let tile = layout.tile(canvas, self.framing.step(layout.size(canvas)));
        layout.slots(tile, self.rows.clone());
        layout
    }

    /// The whole picture comes first, then the grid's patches in reading order, with a break after each row.
    fn grid_layout(&self, size: Size, grid: Option<Size>) -> Layout {
        let tile_size = self.framing.size();
        let filter = self.tower.pixels.filter;
        // Each tile's features end with the row-break vector.
        let row_break = self.rows.end..self.rows.end + 1;

        let mut layout = Layout::new(size);
        let whole = layout.tile(Layout::ORIGINAL, Reframe::resize(tile_size, filter));
        layout.slots(whole, self.rows.clone());
        let Some(grid) = grid else {
            layout.slots(whole, row_break);
            return layout;
        };
        let canvas = layout.step(Layout::ORIGINAL, letterbox(size, grid, filter));
        let tiles = layout.cut_evenly(canvas, tile_size);
        let tiles_across = grid.width / tile_size.width;
        let tiles_down = grid.height / tile_size.height;

        // From here on, lengths count patches.
        let side = tile_size.width / self.tower.patch;
        let [columns, rows] = unpadded(size, Size::new(tiles_across * side, tiles_down * side));
        for row in rows {
            for tile_column in 0..tiles_across {
                let first = columns.start.max(tile_column * side);
                let end = columns.end.min((tile_column + 1) * side);
                if first < end {
                    let tile = tiles[row / side * tiles_across + tile_column];
                    let first_feature = self.rows.start + row % side * side + first % side;
                    layout.slots(tile, first_feature..first_feature + end - first);
                }
            }
            layout.slots(whole, row_break.clone());
        }
        layout
    }
}

impl Vision for Llava {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let Some(grids) = &self.grids else {
            return self.single_tile_layout(size);
        };
        if options.flag(DO_IMAGE_SPLITTING) == Some(false) {
            return self.grid_layout(size, None);
        }
        let side_limit = options.side_limit.unwrap_or(usize::MAX);
        let allowed = grids
            .iter()
            .copied()
            .filter(|&grid| longer_side(grid) <= side_limit);
        self.grid_layout(size, best_grid(size, allowed))
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let tower_rows = self.rows.end;
        let projector = Projector::load(loader, self.projector, tower_rows)?;
        let tower = loader.at("vision_tower");
        if self.grids.is_none() {
            return Tower::load(&tower, &self.tower, tower_rows, projector);
        }
        let width = self.projector.outputs;
        let row_break = loader.values("image_newline", &[width])?;
        let connector = WithRowBreak {
            projector,
            row_break: loader.constant(&row_break, width)?,
            joined: loader.matrix((tower_rows + 1) * width)?,
        };
        Tower::load(&tower, &self.tower, tower_rows, connector)
    }
}

/// Projects a tile's rows, and appends the learned vector that ends each row of the grid.
struct WithRowBreak {
    projector: Projector,
    row_break: Matrix,
    joined: Matrix,
}

impl Connector for WithRowBreak {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let projected = self.projector.project(tile.backend, states);
        append_rows(tile.backend, 0, projected, &mut self.joined);
        append_rows(
            tile.backend,
            projected.rows(),
            &self.row_break,
            &mut self.joined,
        );
        tile.keep(&self.joined)
    }
}
