//! MiniCPM-V 2.6: SigLIP on an overview and on slices, each in its own shape, pooled to a fixed number of rows.

use anyhow::Result;
use serde_json::json;
use tapetum_media::{Filter, Reframe, Size};

use super::common::{aspect_ratio, grids_of};
use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::ProcessorOption;
use crate::vision::{PixelSettings, Pooling, PoolingConfig, PositionKind, Tower, TowerConfig};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["minicpmv"],
    options: &[MAX_SLICE_NUMS],
    read,
};

pub(super) const MAX_SLICE_NUMS: ProcessorOption = ProcessorOption::tiles("max_slice_nums");

struct MiniCpm {
    markers: Markers,
    tower: TowerConfig,
    pooling: PoolingConfig,
    slicing: Slicing,
}

/// How every version cuts a picture into an overview and slices, and marks them in the prompt.
pub(super) struct Slicing {
    /// A tile has about the pixels of a square with this side.
    pub side: usize,
    /// A tile is made of whole cells, which are squares with this side in pixels.
    pub cell_side: usize,
    /// Only a picture thousands of times longer than wide would have a tile with more, and that tile is squeezed.
    pub max_cells: usize,
    pub is_sliced: bool,
    pub max_slices: usize,
    /// Whether the grid with more rows wins among equally good ones. Otherwise that with fewer slices does.
    pub ties_go_to_more_rows: bool,
    pub numbers_pictures: bool,
    pub filter: Filter,
    /// The slots of every tile. Without it, a tile has one for each cell.
    pub fixed_slots: Option<usize>,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    // Other versions have the same model type, and those that name no version are 2.0.
    config
        .clone()
        .with_defaults(json!({"version": 2.0}))
        .require("version", 2.6)?;
    config.forbid("scale_emb")?;
    let decoder = DecoderConfig::read(&config.clone().without("model_type"), "qwen2")?;
    let image = checkpoint.image_settings()?;
    let mut tower = read_tower(config, &image)?;
    if config.or("drop_vision_last_layer", true)? {
        tower.layers -= 1;
    }
    let queries = config.count_or("query_num", 64)?;
    image.require("patch_size", tower.patch)?;
    image.require("image_feature_size", queries)?;
    image.require("slice_mode", true)?;
    for (key, marker) in [
        ("im_start", "<image>"),
        ("im_end", "</image>"),
        ("slice_start", "<slice>"),
        ("slice_end", "</slice>"),
    ] {
        image.require(key, marker.to_owned())?;
    }
    let vision = MiniCpm {
        markers: Markers {
            keeps_order: true,
            ..Markers::named("(<image>./</image>)", "<unk>")
        },
        pooling: PoolingConfig {
            queries,
            inputs: tower.block.width,
            width: decoder.block.width,
            head_size: 128,
            has_position_table: false,
        },
        slicing: read_slicing(&image, tower.patch, queries)?,
        tower,
    };
    let names = TensorNames::new(&[("llm.", ""), ("model.", "")]);
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|endoftext|>"],
        ..Family::new(decoder, names, vision)
    })
}

fn read_slicing(image: &Settings, patch: usize, queries: usize) -> Result<Slicing> {
    let side = image.count_or("scale_resolution", 448)?;
    Ok(Slicing {
        side,
        cell_side: patch,
        max_cells: 2 * side.div_ceil(patch).pow(2),
        is_sliced: true,
        max_slices: image.count_or("max_slice_nums", 9)?,
        ties_go_to_more_rows: false,
        numbers_pictures: image.or("use_image_id", false)?,
        filter: Filter::Bicubic,
        fixed_slots: Some(queries),
    })
}

fn read_tower(config: &Settings, image: &Settings) -> Result<TowerConfig> {
    // The processor has names of its own for these two, and reads none of the usual settings.
    let statistics = Settings::empty("preprocessor_config.json").with_defaults(json!({
        "image_mean": image.value("norm_mean"), "image_std": image.value("norm_std"),
    }));
    let pixels = PixelSettings::symmetric(Filter::Bicubic).read(&statistics)?;
    let vision = config.section("vision_config");
    TowerConfig::siglip(&vision, json!({}), pixels, PositionKind::SteppedBuckets)
}

/// Returns the nearest whole number of `unit`s in `length`, which is at least 1.
fn nearest_count(length: f64, unit: usize) -> usize {
    ((length / unit as f64).round_ties_even() as usize).max(1)
}

impl Slicing {
    pub fn layout(&self, size: Size, index: usize, options: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let scaled = self.tile_size(size);
        let overview = layout.tile(Layout::ORIGINAL, Reframe::resize(scaled, self.filter));
        if self.numbers_pictures {
            layout.text(format!("<image_id>{index}</image_id><image>"));
        } else {
            layout.text("<image>");
        }
        layout.slots(overview, 0..self.slot_count(scaled));
        layout.text("</image>");
        if let Some(grid) = self.grid(size, options) {
            self.add_slices(&mut layout, size, grid);
        }
        layout
    }

    fn slot_count(&self, tile: Size) -> usize {
        let cells = tile.pixels() / self.cell_side.pow(2);
        self.fixed_slots.unwrap_or(cells)
    }

    /// Returns a size in whole cells that has about the shape of `size` and the area of a tile.
    fn tile_size(&self, size: Size) -> Size {
        let cell = self.cell_side;
        let ratio = aspect_ratio(size);
        let height = (self.side as f64 / ratio.sqrt()).trunc();
        let width = (height * ratio).trunc();
        let across = nearest_count(width, cell);
        let down = nearest_count(height, cell);
        let longest = (self.max_cells / across.min(down)).max(1);
        Size::new(across.min(longest) * cell, down.min(longest) * cell)
    }

    /// Returns the columns and rows of slices, or `None` if the overview is all that the picture gets.
    fn grid(&self, size: Size, options: &LayoutOptions) -> Option<Size> {
        let asked = options.count(MAX_SLICE_NUMS).unwrap_or(self.max_slices);
        let max_slices = options.limit_tiles(asked, self.side);
        let ideal = size
            .pixels()
            .div_ceil(self.side * self.side)
            .min(max_slices);
        if !self.is_sliced || ideal <= 1 {
            return None;
        }
        let counts = (ideal - 1).max(2)..=(ideal + 1).min(max_slices);
        let distortion = |grid: &Size| (aspect_ratio(size).ln() - aspect_ratio(*grid).ln()).abs();
        counts.flat_map(grids_of).min_by(|a, b| {
            let order = distortion(a).total_cmp(&distortion(b));
            if self.ties_go_to_more_rows {
                order.then(b.height.cmp(&a.height))
            } else {
                order
            }
        })
    }

    fn add_slices(&self, layout: &mut Layout, size: Size, grid: Size) {
        let part_width = nearest_count(size.width as f64, grid.width);
        let part_height = nearest_count(size.height as f64, grid.height);
        let slice = self.tile_size(Size::new(part_width, part_height));
        let scaled = Size::new(grid.width * slice.width, grid.height * slice.height);
        let canvas = layout.step(Layout::ORIGINAL, Reframe::resize(scaled, self.filter));
        for (index, tile) in layout.cut_evenly(canvas, slice).into_iter().enumerate() {
            let follows_row = index > 0 && index % grid.width == 0;
            layout.text(if follows_row { "\n<slice>" } else { "<slice>" });
            layout.slots(tile, 0..self.slot_count(slice));
            layout.text("</slice>");
        }
    }
}

impl Vision for MiniCpm {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, index: usize, options: &LayoutOptions) -> Layout {
        self.slicing.layout(size, index, options)
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let scope = loader.at("resampler");
        let patches = self.slicing.max_cells;
        let pooling = Pooling::load(&scope, &scope, self.pooling, patches)?;
        Tower::load(&loader.at("vpm"), &self.tower, patches, pooling)
    }
}
