//! LLaVA 1.5, which sees one square of the picture, and LLaVA-NeXT, which adds a grid of tiles at a finer scale.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::Matrix;
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision};
use crate::block::{MlpConfig, MlpNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::DO_IMAGE_SPLITTING;
use crate::vision::{
    Connector, Framing, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig,
    TileContext, Tower, TowerConfig, join_rows,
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

/// The published names and the current ones, for every model that is built as LLaVA is.
pub fn tensor_names() -> TensorNames {
    TensorNames::new(&[
        ("model.", ""),
        ("language_model.", ""),
        ("model.", ""),
        ("vision_tower.vision_model.", "vision_tower."),
    ])
}

/// Cuts the tower after the layer whose states are used, and lists the rest as ignored.
pub fn select_layer(
    config: &Settings,
    tower: &mut TowerConfig,
    names: TensorNames,
) -> Result<TensorNames> {
    let layers = tower.windowed.len();
    let used = super::layers_up_to(config, "vision_feature_layer", -2, layers)?;
    tower.windowed.truncate(used);
    tower.last_norm = None;
    let unused = (used..layers).map(|layer| format!("vision_tower.{}.{layer}.", tower.blocks_name));
    Ok(names
        .ignoring(unused)
        .ignoring(["vision_tower.post_layernorm.", "vision_tower.head."]))
}

pub fn projector(
    config: &Settings,
    names: MlpNames,
    inputs: usize,
    outputs: usize,
) -> Result<ProjectorConfig> {
    let activation = config
        .clone()
        .with_defaults(json!({"projector_hidden_act": "gelu"}))
        .activation("projector_hidden_act")?;
    let mlp = MlpConfig {
        names,
        width: outputs,
        activation,
        bias: config.or("multimodal_projector_bias", true)?,
    };
    Ok(ProjectorConfig {
        norm: None,
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    })
}

pub const PROJECTOR_NAMES: MlpNames = MlpNames::plain(
    "multi_modal_projector.linear_1",
    "multi_modal_projector.linear_2",
);

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let (vision, is_next) = (
        config.section("vision_config"),
        config.get::<String>("model_type")? == "llava_next",
    );
    let kind = vision.or("model_type", "clip_vision_model".to_owned())?;
    if kind == "pixtral" && !is_next {
        return super::pixtral::read(checkpoint, config);
    }
    let (decoder, image) = (
        DecoderConfig::read(&config.section("text_config"), "llama")?.tied_by(config)?,
        checkpoint.image_settings()?,
    );
    let mut tower = match kind.as_str() {
        "clip_vision_model" => TowerConfig::clip(
            &vision,
            json!({}),
            PixelSettings::clip(Filter::Bicubic).read(&image)?,
        )?,
        "siglip_vision_model" => TowerConfig::siglip(
            &vision,
            json!({}),
            PixelSettings::symmetric(Filter::Bicubic).read(&image)?,
            PositionKind::Exact,
        )?,
        _ => return Err(vision.unsupported("model_type")),
    };
    let names = select_layer(config, &mut tower, tensor_names())?;
    let framing = Framing::read(&image, tower.pixels.filter, 224)?;
    let all_rows =
        usize::from(tower.class_token.is_some()) + tower.fixed_patches(framing.size())?;
    let rows = match config
        .or("vision_feature_select_strategy", "default".to_owned())?
        .as_str()
    {
        "default" => 1..all_rows,
        "full" => 0..all_rows,
        _ => return Err(config.unsupported("vision_feature_select_strategy")),
    };

    let grids = is_next.then(|| {
        let listed = config.or(
            "image_grid_pinpoints",
            vec![[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
        )?;
        image.require("image_grid_pinpoints", listed.clone())?;
        let (side, patches) = (framing.size().width, tower.fixed_patches(framing.size())?);
        let whole_tiles = listed.iter().flatten().all(|length: &usize| {
            (1..=64).contains(&(length / side)) && length.is_multiple_of(side)
        });
        ensure!(
            whole_tiles && rows.len() == patches,
            "{} must hold multiples of {side}, with one token a patch",
            config.name("image_grid_pinpoints")
        );
        Ok(listed
            .into_iter()
            .map(|[height, width]| Size::new(width, height))
            .collect())
    });
    let vision = Llava {
        markers: Markers::causal(
            "<image>",
            config.or("image_token_index", config.or("image_token_id", 32_000)?)?,
        ),
        projector: projector(
            config,
            PROJECTOR_NAMES,
            tower.block.width,
            decoder.block.width,
        )?,
        pads: image.or("do_pad", false)?
            && image
                .or("image_processor_type", String::new())?
                .starts_with("LlavaImageProcessor"),
        grids: grids.transpose()?,
        tower,
        framing,
        rows,
    };
    Ok(Family {
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

/// The canvas that keeps the most of the picture's pixels and, among those, wastes the fewest.
fn best_grid(size: Size, grids: impl Iterator<Item = Size>) -> Option<Size> {
    grids.min_by_key(|grid| {
        let scale =
            (grid.width as f64 / size.width as f64).min(grid.height as f64 / size.height as f64);
        let kept = ((size.width as f64 * scale) as usize * (size.height as f64 * scale) as usize)
            .min(size.pixels());
        (Reverse(kept), grid.pixels() - kept)
    })
}

/// The picture scaled to touch the canvas's sides, in the middle of it, on black.
fn letterbox(size: Size, canvas: Size, filter: Filter) -> Reframe {
    let (across, down) = (
        canvas.width as f64 / size.width as f64,
        canvas.height as f64 / size.height as f64,
    );
    let scaled = if across < down {
        Size::new(
            canvas.width,
            ((size.height as f64 * across).ceil() as usize).min(canvas.height),
        )
    } else {
        Size::new(
            ((size.width as f64 * down).ceil() as usize).min(canvas.width),
            canvas.height,
        )
    };
    Reframe::centred(scaled, filter, canvas, [0; 3])
}

/// The columns and rows of patches that are not padding. The reference rounds to seven places before it truncates.
fn unpadded(size: Size, patches: Size) -> [Range<usize>; 2] {
    let inside = |length: usize, other: usize, all: usize, all_other: usize| {
        let covered =
            ((length as f64 * (all_other as f64 / other as f64) * 1e7).round() / 1e7) as usize;
        let padding = all.saturating_sub(covered) / 2;
        padding..all - padding
    };
    if size.width as f64 / size.height as f64 > patches.width as f64 / patches.height as f64 {
        [
            0..patches.width,
            inside(size.height, size.width, patches.height, patches.width),
        ]
    } else {
        [
            inside(size.width, size.height, patches.width, patches.height),
            0..patches.height,
        ]
    }
}

impl Llava {
    /// The whole picture, then the grid's patches in reading order. Each tile's features end with the row-break vector.
    fn grid_layout(&self, size: Size, grid: Option<Size>) -> Layout {
        let (tile, filter, mut layout) = (
            self.framing.size(),
            self.tower.pixels.filter,
            Layout::new(size),
        );
        let (whole, row_break) = (
            layout.tile(Layout::ORIGINAL, Reframe::resize(tile, filter)),
            self.rows.end..self.rows.end + 1,
        );
        layout.slots(whole, self.rows.clone());
        let Some(grid) = grid else {
            layout.slots(whole, row_break);
            return layout;
        };
        let canvas = layout.step(Layout::ORIGINAL, letterbox(size, grid, filter));
        let (across, down, side) = (
            grid.width / tile.width,
            grid.height / tile.height,
            tile.width / self.tower.patch,
        );
        let tiles = layout.cut_evenly(canvas, tile);
        let [columns, rows] = unpadded(size, Size::new(across * side, down * side));
        for row in rows {
            for column in 0..across {
                let (first, end) = (
                    columns.start.max(column * side),
                    columns.end.min((column + 1) * side),
                );
                if first < end {
                    let start = self.rows.start + row % side * side + first % side;
                    layout.slots(
                        tiles[row / side * across + column],
                        start..start + end - first,
                    );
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
        if let Some(grids) = &self.grids {
            let allowed = |grid: &Size| {
                options.flag(DO_IMAGE_SPLITTING) != Some(false)
                    && grid.width.max(grid.height) <= options.limit(usize::MAX)
            };
            return self.grid_layout(size, best_grid(size, grids.iter().copied().filter(allowed)));
        }
        let (mut layout, mut canvas) = (Layout::new(size), Layout::ORIGINAL);
        if self.pads {
            let fill = self.tower.pixels.mean_colour();
            canvas = layout.step(
                canvas,
                Reframe::centred(
                    size,
                    Filter::Nearest,
                    Size::square(size.width.max(size.height)),
                    fill,
                ),
            );
        }
        let tile = layout.tile(canvas, self.framing.step(layout.size(canvas)));
        layout.slots(tile, self.rows.clone());
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.rows.end)?;
        let tower = loader.at("vision_tower");
        if self.grids.is_none() {
            return Tower::load(&tower, &self.tower, self.rows.end, projector);
        }
        let width = self.projector.outputs;
        let connector = WithRowBreak {
            projector,
            row_break: loader.constant(&loader.values("image_newline", &[width])?, width)?,
            joined: loader.matrix((self.rows.end + 1) * width)?,
        };
        Tower::load(&tower, &self.tower, self.rows.end, connector)
    }
}

/// The break after a row of the grid follows a tile's rows.
struct WithRowBreak {
    projector: Projector,
    row_break: Matrix,
    joined: Matrix,
}

impl Connector for WithRowBreak {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let projected = self.projector.project(tile.backend, states);
        join_rows(tile.backend, 0, projected, &mut self.joined);
        join_rows(
            tile.backend,
            projected.rows(),
            &self.row_break,
            &mut self.joined,
        );
        tile.keep(&self.joined)
    }
}
