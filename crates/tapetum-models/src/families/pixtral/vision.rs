//! Pixtral's way of seeing: a picture at its own shape, as one tile, with its tokens in rows.

use anyhow::Result;
use tapetum_kernels::Heads;
use tapetum_media::{Reframe, Size};

use super::merger::{Merger, MergerConfig};
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Loader, Settings};
use crate::families::common::longer_side;
use crate::families::family::Vision;
use crate::families::markers::Markers;
use crate::options::LONGEST_EDGE;
use crate::rope::{Rope, geometric};
use crate::vision::{PixelSettings, Projector, ProjectorConfig, Tower, TowerConfig, TowerNames};
use crate::{Encoder, Layout, LayoutOptions};

const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "patch_conv",
    blocks: "transformer.layers",
};

pub const MISTRAL_BLOCK: BlockNames = BlockNames {
    attention_norm: "attention_norm",
    qkv: QkvNames::Separate(["attention.wq", "attention.wk", "attention.wv"]),
    out: "attention.wo",
    mlp_norm: "ffn_norm",
};

/// How a picture is brought to the size that the tower sees.
#[derive(Clone, Copy)]
pub struct Resizing {
    pub longest_edge: usize,
    /// Each side is stretched to a multiple of this many pixels.
    pub multiple: usize,
    /// Whether pictures are prepared as `mistral-common` does it, which differs from `transformers`.
    pub as_mistral_common: bool,
}

/// The tokens that follow a picture's rows of slots.
pub struct RowEnds {
    inner: String,
    last: String,
}

impl Default for RowEnds {
    fn default() -> Self {
        Self {
            inner: "[IMG_BREAK]".to_owned(),
            last: "[IMG_END]".to_owned(),
        }
    }
}

impl RowEnds {
    pub fn read(processor: &Settings) -> Result<Self> {
        let usual = Self::default();
        Ok(Self {
            inner: processor.or("image_break_token", usual.inner)?,
            last: processor.or("image_end_token", usual.last)?,
        })
    }
}

pub struct Pixtral {
    pub markers: Markers,
    /// Without them, a picture is its slots alone.
    pub row_ends: Option<RowEnds>,
    pub resizing: Resizing,
    pub tower: TowerConfig,
    pub tower_name: &'static str,
    /// Without one, each patch is a token.
    pub merger: Option<MergerConfig>,
    pub projector: ProjectorConfig,
}

pub fn read_tower(vision: &Settings, pixels: PixelSettings) -> Result<TowerConfig> {
    let width = vision.count_or("hidden_size", 1024)?;
    let head_count = vision.count_or("num_attention_heads", 16)?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let qkv = QkvNames::Separate(["attention.q_proj", "attention.k_proj", "attention.v_proj"]);
    let mlp = MlpConfig {
        names: MlpNames::gated(
            "feed_forward.gate_proj",
            "feed_forward.up_proj",
            "feed_forward.down_proj",
        ),
        width: vision.count_or("intermediate_size", 4096)?,
        activation: vision.activation("hidden_act")?,
        bias: false,
    };
    let names = BlockNames {
        qkv,
        out: "attention.o_proj",
        ..MISTRAL_BLOCK
    };
    let block = BlockConfig::new(names, width, heads, NormConfig::rms(1e-5), mlp)?;
    // A patch's row takes the even frequencies, and its column the odd ones.
    let theta = Rope::axial_theta(vision, heads.size)?;
    let for_rows = geometric(theta, heads.size / 2, 0).step_by(2);
    let for_columns = geometric(theta, heads.size / 2, 1).skip(1).step_by(2);
    let patch = vision.count_or("patch_size", 16)?;
    let layers = vision.count_or("num_hidden_layers", 24)?;
    Ok(TowerConfig {
        rope: Some(Rope::new(for_rows.chain(for_columns))),
        first_norm: Some("ln_pre"),
        ..TowerConfig::new(TOWER_NAMES, pixels, patch, block, layers)
    })
}

impl Pixtral {
    /// Returns the number of patches along the side of a token.
    fn merge(&self) -> usize {
        self.merger.map_or(1, |merger| merger.side)
    }

    /// Returns the side of a token, in pixels.
    fn token_side(&self) -> usize {
        self.merge() * self.tower.patch
    }

    /// Rounds a length in pixels up to one that the tower takes, and that holds at least one token.
    fn stretch(&self, length: usize) -> usize {
        length
            .next_multiple_of(self.resizing.multiple)
            .max(self.token_side())
    }

    fn scaled_size(&self, size: Size, options: &LayoutOptions) -> Size {
        let asked = options
            .count(LONGEST_EDGE)
            .unwrap_or(self.resizing.longest_edge);
        let shrink = (longer_side(size) as f64 / options.limit(asked) as f64).max(1.0);
        let scale = |side: usize| {
            let shrunk = side as f64 / shrink;
            let pixels = if self.resizing.as_mistral_common {
                shrunk.round_ties_even()
            } else {
                shrunk.floor()
            };
            self.stretch(pixels as usize)
        };
        Size::new(scale(size.width), scale(size.height))
    }
}

impl Vision for Pixtral {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let scaled = self.scaled_size(size, options);
        let columns = scaled.width / self.token_side();
        let rows = scaled.height / self.token_side();

        let mut layout = Layout::new(size);
        let tile = if self.resizing.as_mistral_common {
            layout.unrounded_tile(Layout::ORIGINAL, scaled)
        } else {
            let resize = Reframe::resize(scaled, self.tower.pixels.filter);
            layout.tile(Layout::ORIGINAL, resize)
        };
        let Some(ends) = &self.row_ends else {
            layout.slots(tile, 0..rows * columns);
            return layout;
        };
        for row in 0..rows {
            layout.slots(tile, row * columns..(row + 1) * columns);
            let is_last = row + 1 == rows;
            layout.text(if is_last { &ends.last } else { &ends.inner });
        }
        layout
    }

    fn max_tile_pixels(&self) -> usize {
        self.stretch(self.resizing.longest_edge).pow(2)
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        // The tower also sees the patches at the edges that fill no token, which are fewer than a token's along a side.
        let most_patches_a_token = (2 * self.merge() - 1).pow(2);
        let tile_patches = self.max_tile_pixels() / self.tower.patch.pow(2);
        let patches = tile_patches.min(context * most_patches_a_token);
        let tokens = patches / self.merge().pow(2);
        let projector = Projector::load(loader, self.projector, tokens)?;
        let tower = loader.at(self.tower_name);
        let Some(config) = self.merger else {
            return Tower::load(&tower, &self.tower, patches, projector);
        };
        let merger = Merger::load(loader, config, self.tower.block.width, tokens, projector)?;
        Tower::load(&tower, &self.tower, patches, merger)
    }
}
