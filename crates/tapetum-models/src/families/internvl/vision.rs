//! InternViT on the grid of tiles that is nearest to the picture's shape, and on a thumbnail.

use anyhow::{Result, ensure};
use tapetum_kernels::Heads;
use tapetum_media::{Reframe, Size};

use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Loader, Settings};
use crate::families::common::nearest_grid;
use crate::families::family::Vision;
use crate::families::markers::Markers;
use crate::vision::{
    PatchOrder, PositionConfig, PositionKind, Projection, Projector, ProjectorConfig,
    ProjectorNorm, Tower, TowerConfig,
};
use crate::{Encoder, Layout, LayoutOptions, ProcessorOption};

/// A pixel shuffle merges each square of 2x2 patches.
const PATCHES_PER_TOKEN: usize = 4;

pub struct InternVl {
    pub markers: Markers,
    pub tower: TowerConfig,
    pub tower_name: &'static str,
    pub projector: ProjectorConfig,
    /// A tile's side, in pixels.
    pub side: usize,
    pub min_tiles: usize,
    pub max_tiles: usize,
    /// The option with which a request replaces `max_tiles`.
    pub tiles_option: ProcessorOption,
    /// Whether a picture may have more than one tile.
    pub is_dynamic: bool,
    pub has_thumbnail: bool,
    pub is_nvlm: bool,
}

/// The tensors that InternViT adds to its patches.
pub struct EmbeddingNames {
    pub positions: &'static str,
    pub class_token: &'static str,
}

/// Reads the settings of a block that both layouts spell alike.
pub fn read_block(vision: &Settings, names: BlockNames) -> Result<BlockConfig> {
    let width = vision.count("hidden_size")?;
    let head_count = vision.count("num_attention_heads")?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let epsilon = vision.get("layer_norm_eps")?;
    let norm = match vision.get::<String>("norm_type")?.as_str() {
        "rms_norm" => NormConfig::rms(epsilon),
        "layer_norm" => NormConfig::layer(epsilon),
        _ => return Err(vision.unsupported("norm_type")),
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("mlp.fc1", "mlp.fc2"),
        width: vision.count("intermediate_size")?,
        activation: vision.activation("hidden_act")?,
        bias: true,
    };
    let mut block = BlockConfig::new(names, width, heads, norm, mlp)?;
    block.out_bias = true;
    Ok(block)
}

/// Gives a plain tower InternViT's embeddings, for tiles of `side` pixels.
pub fn with_embeddings(
    tower: TowerConfig,
    names: EmbeddingNames,
    side: usize,
    vision: &Settings,
) -> Result<TowerConfig> {
    ensure!(
        side.is_multiple_of(2 * tower.patch),
        "{} must be an even number of patches",
        vision.name("image_size")
    );
    Ok(TowerConfig {
        order: PatchOrder::merged(2),
        patch_bias: true,
        positions: Some(PositionConfig {
            name: names.positions,
            side: side / tower.patch,
            kind: PositionKind::Exact,
        }),
        class_token: Some(names.class_token),
        batched_embeddings: true,
        drops_class_row: true,
        ..tower
    })
}

pub fn projector(
    norm_name: &'static str,
    mlp: MlpConfig,
    tower_width: usize,
    outputs: usize,
) -> ProjectorConfig {
    let inputs = PATCHES_PER_TOKEN * tower_width;
    let norm = ProjectorNorm {
        name: norm_name,
        width: inputs,
        config: NormConfig::layer(1e-5),
    };
    ProjectorConfig {
        norm: Some(norm),
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    }
}

impl InternVl {
    fn patches(&self) -> usize {
        (self.side / self.tower.patch).pow(2)
    }

    pub fn tile_tokens(&self) -> usize {
        self.patches() / PATCHES_PER_TOKEN
    }

    /// Returns the columns and rows of tiles whose shape is nearest to the picture's.
    fn grid(&self, size: Size, options: &LayoutOptions) -> Size {
        if !self.is_dynamic {
            return Size::square(1);
        }
        let asked = options.count(self.tiles_option).unwrap_or(self.max_tiles);
        let max_tiles = options.limit_tiles(asked, self.side);
        let min_tiles = self.min_tiles.min(max_tiles);
        nearest_grid(size, self.side, min_tiles..=max_tiles)
    }

    fn add_internvl_pieces(&self, layout: &mut Layout, tiles: &[usize]) {
        layout.text("<img>");
        for &tile in tiles {
            layout.slots(tile, 0..self.tile_tokens());
        }
        layout.text("</img>");
    }

    /// NVLM tags each tile, and calls the last one the thumbnail even where it is the only one.
    fn add_nvlm_pieces(&self, layout: &mut Layout, tiles: &[usize]) {
        layout.text("<Image>");
        for (&tile, number) in tiles.iter().zip(1..) {
            if number == tiles.len() {
                layout.text("<tile_global_thumbnail>");
            } else {
                layout.text(format!("<tile_{number}>"));
            }
            layout.slots(tile, 0..self.tile_tokens());
        }
        layout.text("</Image>");
    }
}

impl Vision for InternVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let grid = self.grid(size, options);
        let scaled = Size::new(grid.width * self.side, grid.height * self.side);
        let square = Size::square(self.side);
        let filter = self.tower.pixels.filter;

        let mut layout = Layout::new(size);
        let canvas = layout.step(Layout::ORIGINAL, Reframe::resize(scaled, filter));
        let mut tiles = layout.cut_evenly(canvas, square);
        if self.has_thumbnail && tiles.len() > 1 {
            tiles.push(layout.tile(Layout::ORIGINAL, Reframe::resize(square, filter)));
        }
        if self.is_nvlm {
            self.add_nvlm_pieces(&mut layout, &tiles);
        } else {
            self.add_internvl_pieces(&mut layout, &tiles);
        }
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.tile_tokens())?;
        let tower = loader.at(self.tower_name);
        Tower::load(&tower, &self.tower, self.patches(), projector)
    }
}
