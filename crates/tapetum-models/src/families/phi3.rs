//! Phi-3 and 3.5 vision: CLIP on crops of the enlarged picture and on an overview, with a learned break after each row.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, Matrix};
use tapetum_media::{Filter, Reframe, Size};

use super::common::{layers_up_to, longer_side};
use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::block::{MlpConfig, MlpNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::ProcessorOption;
use crate::vision::{
    Connector, PatchOrder, PixelSettings, Projection, Projector, ProjectorConfig, TileContext,
    Tower, TowerConfig, append_rows,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["phi3_v"],
    options: &[NUM_CROPS],
    read,
};

const NUM_CROPS: ProcessorOption = ProcessorOption::tiles("num_crops");

/// Each square of 2x2 patches is merged into a token.
const MERGE: usize = 2;

struct Phi3 {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    /// The tokens along a crop's side.
    side_tokens: usize,
    max_crops: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig::phi3(config)?;
    check_embedding(config.section("embd_layer"))?;
    let processor = config.section("img_processor");
    let image = checkpoint.image_settings()?;
    processor.require("model_name", "openai/clip-vit-large-patch14-336".to_owned())?;
    processor.require("type_feature", "patch".to_owned())?;

    let pixels = PixelSettings::clip(Filter::Bilinear).read(&image.clone().without("resample"))?;
    let mut tower = TowerConfig::clip_large(&config.section("vision_config"), pixels)?;
    tower.order = PatchOrder::merged(MERGE);
    let side = tower.table_side();
    ensure!(
        side > 0 && side.is_multiple_of(MERGE),
        "the vision tower needs an even number of patches a side, not {side}"
    );
    let used_layers = layers_up_to(&processor, "layer_idx", -2, tower.layers)?;
    let unused_layers = tower.keep_layers(used_layers, "vision_model");
    let names = TensorNames::new(&[("model.", ""), ("vision_embed_tokens.", "")])
        .ignoring(unused_layers)
        .ignoring(["post_layernorm", "wte.weight"]);

    let mlp = MlpConfig {
        names: MlpNames::plain("img_projection.0", "img_projection.2"),
        width: decoder.block.width,
        activation: Activation::Gelu,
        bias: true,
    };
    let vision = Phi3 {
        markers: Markers {
            numbered: Some(["<|image_", "|>"]),
            ..Markers::named("<|image_1|>", "<|image|>")
        },
        projector: ProjectorConfig {
            norm: None,
            inputs: MERGE * MERGE * tower.block.width,
            projection: Projection::Mlp(mlp),
            outputs: decoder.block.width,
        },
        side_tokens: side / MERGE,
        max_crops: image.count_or("num_crops", 1)?,
        tower,
    };
    Ok(Family {
        stop_tokens: &["<|end|>", "<|endoftext|>"],
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

/// Only the published models' arrangement of crops is implemented, which is not the default of the publisher's code.
fn check_embedding(embedding: Settings) -> Result<()> {
    let embedding = embedding.with_defaults(json!({
        "use_hd_transform": false, "with_learnable_separator": false, "hd_transform_order": "glb_sub",
        "projection_cls": "linear",
    }));
    embedding.require("use_hd_transform", true)?;
    embedding.require("with_learnable_separator", true)?;
    embedding.require("hd_transform_order", "sub_glb".to_owned())?;
    embedding.require("projection_cls", "mlp".to_owned())
}

impl Phi3 {
    /// Returns a crop's side, in pixels.
    fn crop_side(&self) -> usize {
        MERGE * self.side_tokens * self.tower.patch
    }

    fn crop_tokens(&self) -> usize {
        self.side_tokens * self.side_tokens
    }

    /// Scales the picture to the most whole crops along its longer side that `max_crops` allows, and pads the shorter
    /// side with white. Returns the canvas.
    fn add_canvas(&self, layout: &mut Layout, size: Size, max_crops: usize) -> usize {
        let side = self.crop_side();
        let ratio = longer_side(size) as f64 / size.width.min(size.height) as f64;
        let crops_needed = |along: usize| along * (along as f64 / ratio).ceil() as usize;
        let fitting = (1..=max_crops).take_while(|&along| crops_needed(along) <= max_crops);
        let long = fitting.last().unwrap_or(1) * side;
        let short = ((long as f64 / ratio) as usize).max(1);
        let padded_short = short.next_multiple_of(side);

        let mut canvas = Layout::ORIGINAL;
        let (scaled, padded) = if size.height > size.width {
            // The processor turns a tall picture on its side to resize it, so its height is resampled first.
            let first_pass = Size::new(size.width, long);
            canvas = layout.step(canvas, Reframe::resize(first_pass, Filter::Bilinear));
            (Size::new(short, long), Size::new(padded_short, long))
        } else {
            (Size::new(long, short), Size::new(long, padded_short))
        };
        layout.step(
            canvas,
            Reframe::centred(scaled, Filter::Bilinear, padded, [255; 3]),
        )
    }

    /// Adds the tokens of tiles that stand side by side, row by row. Each row ends with the overview's row break.
    fn add_rows(&self, layout: &mut Layout, tiles: &[usize], overview: usize) {
        let row_break = self.crop_tokens();
        for row in 0..self.side_tokens {
            for &tile in tiles {
                layout.slots(tile, row * self.side_tokens..(row + 1) * self.side_tokens);
            }
            layout.slots(overview, row_break..row_break + 1);
        }
    }
}

impl Vision for Phi3 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let side = self.crop_side();
        let asked = options.count(NUM_CROPS).unwrap_or(self.max_crops);
        let mut layout = Layout::new(size);
        let canvas = self.add_canvas(&mut layout, size, options.limit_tiles(asked, side));
        let crops = layout.cut_evenly(canvas, Size::square(side));
        let overview = layout.unrounded_tile(canvas, Size::square(side));

        let crops_across = layout.size(canvas).width / side;
        for tiles in crops.chunks(crops_across) {
            self.add_rows(&mut layout, tiles, overview);
        }
        let divider = self.crop_tokens() + 1;
        layout.slots(overview, divider..divider + 1);
        self.add_rows(&mut layout, &[overview], overview);
        // The processor tokenizes the text after each picture on its own, with a BOS token.
        layout.text("<s>");
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let inputs = self.projector.inputs;
        let tokens = self.crop_tokens();
        let row_break = loader.values("sub_GN", &[1, 1, 1, inputs])?;
        let divider = loader.values("glb_GN", &[1, 1, inputs])?;
        let connector = WithSeparators {
            projector: Projector::load(loader, self.projector, tokens.max(2))?,
            separators: loader.constant(&[row_break, divider].concat(), inputs)?,
            joined: loader.matrix((tokens + 2) * self.projector.outputs)?,
        };
        let tower = loader.at("img_processor.vision_model");
        Tower::load(&tower, &self.tower, MERGE * MERGE * tokens, connector)
    }
}

/// Projects a tile's tokens, and appends two more: the break after a row, and the divider before the overview.
struct WithSeparators {
    projector: Projector,
    separators: Matrix,
    joined: Matrix,
}

impl Connector for WithSeparators {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let tokens = self.projector.project(backend, states);
        append_rows(backend, 0, tokens, &mut self.joined);
        let separators = self.projector.project(backend, &mut self.separators);
        append_rows(backend, self.joined.rows(), separators, &mut self.joined);
        tile.keep(&self.joined)
    }
}
