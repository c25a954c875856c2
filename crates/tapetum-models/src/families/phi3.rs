//! Phi-3 and 3.5 vision: CLIP on crops of the enlarged picture and on an overview, with a learned break after each row.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, Matrix};
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision};
use crate::block::{MlpConfig, MlpNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::ProcessorOption;
use crate::vision::{
    Connector, PatchOrder, PixelSettings, Projection, Projector, ProjectorConfig, TileContext,
    Tower, TowerConfig, join_rows,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["phi3_v"],
    options: &[NUM_CROPS],
    read,
};

const NUM_CROPS: ProcessorOption = ProcessorOption::tiles("num_crops");

struct Phi3 {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    /// Along a crop's side.
    tokens: usize,
    crops: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig::phi3(config)?;
    let embedding = config.section("embd_layer").with_defaults(json!({
        "use_hd_transform": false, "with_learnable_separator": false, "hd_transform_order": "glb_sub", "projection_cls": "linear",
    }));
    ["use_hd_transform", "with_learnable_separator"]
        .iter()
        .try_for_each(|key| embedding.require(key, true))?;
    embedding.require("hd_transform_order", "sub_glb".to_owned())?;
    embedding.require("projection_cls", "mlp".to_owned())?;
    let (processor, image) = (
        config.section("img_processor"),
        checkpoint.image_settings()?,
    );
    processor.require("model_name", "openai/clip-vit-large-patch14-336".to_owned())?;
    processor.require("type_feature", "patch".to_owned())?;

    let pixels = PixelSettings::clip(Filter::Bilinear).read(&image.clone().without("resample"))?;
    let mut tower = TowerConfig {
        order: PatchOrder::merged(2),
        ..TowerConfig::clip_large(&config.section("vision_config"), pixels)?
    };
    let (stored, side) = (
        tower.windowed.len(),
        tower.positions.map_or(0, |(_, side, _)| side),
    );
    ensure!(
        side > 0 && side.is_multiple_of(2),
        "the vision tower needs an even number of patches a side, not {side}"
    );
    tower
        .windowed
        .truncate(super::layers_up_to(&processor, "layer_idx", -2, stored)?);
    let unused =
        (tower.windowed.len()..stored).map(|layer| format!("vision_model.encoder.layers.{layer}."));
    let names = TensorNames::new(&[("model.", ""), ("vision_embed_tokens.", "")])
        .ignoring(unused)
        .ignoring(["post_layernorm", "wte.weight"]);

    let (inputs, outputs) = (4 * tower.block.width, decoder.block.width);
    let mlp = MlpConfig {
        names: MlpNames::plain("img_projection.0", "img_projection.2"),
        width: outputs,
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
            inputs,
            projection: Projection::Mlp(mlp),
            outputs,
        },
        tokens: side / 2,
        crops: image.count_or("num_crops", 1)?,
        tower,
    };
    Ok(Family {
        stop_tokens: &["<|end|>", "<|endoftext|>"],
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

impl Vision for Phi3 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let (tokens, side, is_tall) = (
            self.tokens,
            2 * self.tokens * self.tower.patch,
            size.height > size.width,
        );
        let crops = options.limit_tiles(options.count(NUM_CROPS).unwrap_or(self.crops), side);
        let ratio = size.width.max(size.height) as f64 / size.width.min(size.height) as f64;
        let along = (1..=crops)
            .take_while(|&along| along * (along as f64 / ratio).ceil() as usize <= crops)
            .last()
            .unwrap_or(1);
        let (long, short) = (
            along * side,
            (((along * side) as f64 / ratio) as usize).max(1),
        );
        let oriented = |long, short| {
            if is_tall {
                Size::new(short, long)
            } else {
                Size::new(long, short)
            }
        };

        // A tall picture is turned on its side to be resized, so its passes come in the other order.
        let mut layout = Layout::new(size);
        let first_pass = if is_tall {
            Size::new(size.width, long)
        } else {
            size
        };
        let canvas = layout.step(
            Layout::ORIGINAL,
            Reframe::resize(first_pass, Filter::Bilinear),
        );
        let padded = oriented(long, short.next_multiple_of(side));
        let canvas = layout.step(
            canvas,
            Reframe::centred(oriented(long, short), Filter::Bilinear, padded, [255; 3]),
        );
        let (crops, overview) = (
            layout.cut_evenly(canvas, Size::square(side)),
            layout.unrounded_tile(canvas, Size::square(side)),
        );

        let (row_break, divider) = (tokens * tokens, tokens * tokens + 1);
        let add_rows = |layout: &mut Layout, tiles: &[usize]| {
            for row in 0..tokens {
                tiles
                    .iter()
                    .for_each(|&tile| layout.slots(tile, row * tokens..(row + 1) * tokens));
                layout.slots(overview, row_break..row_break + 1);
            }
        };
        crops
            .chunks(padded.width / side)
            .for_each(|tiles| add_rows(&mut layout, tiles));
        layout.slots(overview, divider..divider + 1);
        add_rows(&mut layout, &[overview]);
        // The processor tokenizes the text after each picture on its own, with a BOS token.
        layout.text("<s>");
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let (inputs, tokens) = (self.projector.inputs, self.tokens * self.tokens);
        let separators = [
            loader.values("sub_GN", &[1, 1, 1, inputs])?,
            loader.values("glb_GN", &[1, 1, inputs])?,
        ]
        .concat();
        let connector = WithSeparators {
            projector: Projector::load(loader, self.projector, tokens.max(2))?,
            separators: loader.constant(&separators, inputs)?,
            joined: loader.matrix((tokens + 2) * self.projector.outputs)?,
        };
        Tower::load(
            &loader.at("img_processor.vision_model"),
            &self.tower,
            4 * tokens,
            connector,
        )
    }
}

/// The break after a row and the divider before the overview go through the projector too, and follow a tile's rows.
struct WithSeparators {
    projector: Projector,
    separators: Matrix,
    joined: Matrix,
}

impl Connector for WithSeparators {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        join_rows(
            backend,
            0,
            self.projector.project(backend, states),
            &mut self.joined,
        );
        join_rows(
            backend,
            self.joined.rows(),
            self.projector.project(backend, &mut self.separators),
            &mut self.joined,
        );
        tile.keep(&self.joined)
    }
}
