//! MiniCPM-V 2.6: SigLIP on an overview and on slices, each in its own shape, pooled to a fixed number of rows.

use anyhow::Result;
use serde_json::json;
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::ProcessorOption;
use crate::vision::{PixelSettings, Pooling, PoolingConfig, PositionKind, Tower, TowerConfig};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["minicpmv"],
    options: &[MAX_SLICE_NUMS],
    read,
};

const MAX_SLICE_NUMS: ProcessorOption = ProcessorOption::tiles("max_slice_nums");

struct MiniCpm {
    markers: Markers,
    tower: TowerConfig,
    pooling: PoolingConfig,
    /// A tile has about the pixels of a square with this side.
    side: usize,
    most_slices: usize,
    numbers_pictures: bool,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    // Other versions have the same model type.
    config
        .clone()
        .with_defaults(json!({"version": 2.0}))
        .require("version", 2.6)?;
    config.forbid("scale_emb")?;
    let decoder = DecoderConfig::read(&config.clone().without("model_type"), "qwen2")?;
    let image = checkpoint.image_settings()?;
    let statistics =
        json!({"image_mean": image.value("norm_mean"), "image_std": image.value("norm_std")});
    let pixels = PixelSettings::symmetric(Filter::Bicubic)
        .read(&Settings::empty("preprocessor_config.json").with_defaults(statistics))?;
    let mut tower = TowerConfig::siglip(
        &config.section("vision_config"),
        json!({}),
        pixels,
        PositionKind::SteppedBuckets,
    )?;
    if config.or("drop_vision_last_layer", true)? {
        tower.windowed.pop();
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
        side: image.count_or("scale_resolution", 448)?,
        most_slices: image.count_or("max_slice_nums", 9)?,
        numbers_pictures: image.or("use_image_id", false)?,
        tower,
    };
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|endoftext|>"],
        ..Family::new(
            decoder,
            TensorNames::new(&[("llm.", ""), ("model.", "")]),
            vision,
        )
    })
}

/// The nearest multiple of `unit`, from one up.
fn snap(length: f64, unit: usize) -> usize {
    ((length / unit as f64).round_ties_even() as usize).max(1) * unit
}

impl MiniCpm {
    /// Only a picture thousands of times longer than wide has a tile with more, and that is squeezed.
    fn most_patches(&self) -> usize {
        2 * self.side.div_ceil(self.tower.patch).pow(2)
    }

    fn tile_size(&self, width: f64, height: f64) -> Size {
        let (ratio, patch) = (width / height, self.tower.patch);
        let height = (self.side as f64 / ratio.sqrt()).trunc();
        let (across, down) = (
            snap((height * ratio).trunc(), patch) / patch,
            snap(height, patch) / patch,
        );
        let longest = (self.most_patches() / across.min(down)).max(1);
        Size::new(across.min(longest) * patch, down.min(longest) * patch)
    }

    fn grid(&self, size: Size, options: &LayoutOptions) -> Option<Size> {
        let most = options.limit_tiles(
            options.count(MAX_SLICE_NUMS).unwrap_or(self.most_slices),
            self.side,
        );
        let ideal = size.pixels().div_ceil(self.side * self.side).min(most);
        let shape = |size: &Size| (size.width as f64 / size.height as f64).ln();
        let grids = (ideal.max(3) - 1..=most.min(ideal + 1))
            .filter(|_| ideal > 1)
            .flat_map(super::grids_of);
        grids.min_by(|a, b| {
            (shape(&size) - shape(a))
                .abs()
                .total_cmp(&(shape(&size) - shape(b)).abs())
        })
    }
}

impl Vision for MiniCpm {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, index: usize, options: &LayoutOptions) -> Layout {
        let (mut layout, [width, height]) =
            (Layout::new(size), [size.width as f64, size.height as f64]);
        let overview = layout.tile(
            Layout::ORIGINAL,
            Reframe::resize(self.tile_size(width, height), Filter::Bicubic),
        );
        let number = if self.numbers_pictures {
            format!("<image_id>{index}</image_id>")
        } else {
            String::new()
        };
        layout.text(number + "<image>");
        layout.slots(overview, 0..self.pooling.queries);
        layout.text("</image>");
        let Some(grid) = self.grid(size, options) else {
            return layout;
        };
        let slice = self.tile_size(
            (snap(width, grid.width) / grid.width) as f64,
            (snap(height, grid.height) / grid.height) as f64,
        );
        let canvas = layout.step(
            Layout::ORIGINAL,
            Reframe::resize(
                Size::new(grid.width * slice.width, grid.height * slice.height),
                Filter::Bicubic,
            ),
        );
        for (place, tile) in layout.cut_evenly(canvas, slice).into_iter().enumerate() {
            layout.text(if place > 0 && place % grid.width == 0 {
                "\n<slice>"
            } else {
                "<slice>"
            });
            layout.slots(tile, 0..self.pooling.queries);
            layout.text("</slice>");
        }
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let scope = loader.at("resampler");
        let pooling = Pooling::load(&scope, &scope, self.pooling, self.most_patches())?;
        Tower::load(&loader.at("vpm"), &self.tower, self.most_patches(), pooling)
    }
}
