//! Qwen2-VL, Qwen2.5-VL and Qwen3-VL: the whole picture as one tile near its own size, with positions on three axes.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, Heads, Matrix};
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision};
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::{Rope, geometric};
use crate::options::{LONGEST_EDGE, MAX_PIXELS, MIN_PIXELS, SHORTEST_EDGE};
use crate::vision::{
    Connector, PatchOrder, PixelSettings, PositionKind, Projection, ProjectorConfig,
    ProjectorLayers, ProjectorSpace, TileContext, Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["qwen2_vl", "qwen2_5_vl", "qwen3_vl"],
    options: &[],
    read,
};

/// The published checkpoints' most tokens a picture. There is always room for this, whatever a fine-tune has set.
const PUBLISHED_MAX_TOKENS: usize = 16_384;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Version {
    Two,
    TwoAndAHalf,
    Three,
}

struct Qwen2Vl {
    markers: Markers,
    tower: TowerConfig,
    merger: ProjectorConfig,
    /// The tower's layers whose states are also added to the decoder's first layers.
    deep_layers: Vec<usize>,
    min_pixels: usize,
    max_pixels: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let version = match config.get::<String>("model_type")?.as_str() {
        "qwen2_vl" => Version::Two,
        "qwen2_5_vl" => Version::TwoAndAHalf,
        _ => Version::Three,
    };
    let (decoder, image) = (
        read_decoder(config, version)?.tied_by(config)?,
        checkpoint.image_settings()?,
    );
    let vision = config.section("vision_config");
    let tower = read_tower(
        &vision,
        version,
        PixelSettings::clip(Filter::Bicubic).read(&image)?,
    )?;
    image.require("patch_size", tower.patch)?;
    image.require("merge_size", tower.order.merge)?;

    let inputs = tower.block.width * tower.order.merge.pow(2);
    let (norm, names) = match version {
        Version::Three => ("norm", MlpNames::plain("linear_fc1", "linear_fc2")),
        _ => ("ln_q", MlpNames::plain("mlp.0", "mlp.2")),
    };
    let merger = ProjectorConfig {
        norm: Some((norm, tower.block.width, tower.block.norm)),
        inputs,
        projection: Projection::Mlp(MlpConfig {
            names,
            width: inputs,
            activation: Activation::Gelu,
            bias: true,
        }),
        outputs: decoder.block.width,
    };
    let size = image.section("size");
    let pixels = |name, edge, default| {
        image.count_or(name, size.count_or(edge, size.count_or(name, default)?)?)
    };
    let vision = Qwen2Vl {
        markers: Markers::causal(
            "<|vision_start|><|image_pad|><|vision_end|>",
            config.or("image_token_id", 151_655)?,
        ),
        deep_layers: if version == Version::Three {
            vision.or("deepstack_visual_indexes", vec![8, 16, 24])?
        } else {
            Vec::new()
        },
        min_pixels: pixels("min_pixels", "shortest_edge", 56 * 56)?,
        max_pixels: pixels("max_pixels", "longest_edge", 28 * 28 * 1280)?,
        tower,
        merger,
    };
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|endoftext|>"],
        calls_in_tags: true,
        ..Family::new(
            decoder,
            TensorNames::new(&[("model.", ""), ("language_model.", "")]),
            vision,
        )
    })
}

/// Positions have three axes whatever the rope type says: a re-saved checkpoint calls it `default`.
fn read_decoder(config: &Settings, version: Version) -> Result<DecoderConfig> {
    let text = if config.has("text_config") {
        config.section("text_config")
    } else {
        config.clone()
    };
    let (mut decoder, sections) = if version == Version::Three {
        let defaults = json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 128000,
            "rope_theta": 5e5,
        });
        (DecoderConfig::qwen3(&text, defaults)?, [24, 20, 20])
    } else {
        let defaults = json!({
            "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
            "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5,
            "max_window_layers": 80, "rope_theta": 1e6,
        });
        (DecoderConfig::qwen2(&text, defaults)?, [16, 24, 24])
    };
    let parameters = Rope::parameters(&text);
    let sections: [usize; 3] = parameters.or("mrope_section", sections)?;
    let pairs = decoder.block.heads.size / 2;
    let adds_up = version == Version::Three || sections.iter().sum::<usize>() == pairs;
    ensure!(
        adds_up,
        "{} must add up to {pairs}, half of the head size",
        parameters.name("mrope_section")
    );
    for (index, (_, axis)) in decoder
        .attention_kinds
        .iter_mut()
        .flat_map(|kind| kind.rope.frequencies.iter_mut().enumerate())
    {
        *axis = match version {
            Version::Three if index / 3 < sections[index % 3] => index % 3,
            Version::Three => 0,
            _ => {
                usize::from(index >= sections[0]) + usize::from(index >= sections[0] + sections[1])
            }
        };
    }
    Ok(decoder)
}

fn read_tower(vision: &Settings, version: Version, pixels: PixelSettings) -> Result<TowerConfig> {
    let defaults = match version {
        Version::Two => json!({"embed_dim": 1280, "hidden_act": "quick_gelu"}),
        Version::TwoAndAHalf => {
            json!({"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"})
        }
        Version::Three => {
            json!({"hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh", "depth": 27, "patch_size": 16})
        }
    };
    let vision = vision
        .clone()
        .with_defaults(defaults)
        .with_defaults(json!({"depth": 32, "patch_size": 14}));
    let width = vision.count(if version == Version::Two {
        "embed_dim"
    } else {
        "hidden_size"
    })?;
    let (names, mlp_width, norm) = match version {
        Version::Two => (
            MlpNames::plain("mlp.fc1", "mlp.fc2"),
            (width as f64 * vision.or("mlp_ratio", 4.0)?) as usize,
            NormConfig::layer(1e-6),
        ),
        Version::TwoAndAHalf => (
            MlpNames::LLAMA,
            vision.count("intermediate_size")?,
            NormConfig::rms(1e-6),
        ),
        Version::Three => (
            MlpNames::plain("mlp.linear_fc1", "mlp.linear_fc2"),
            vision.count("intermediate_size")?,
            NormConfig::layer(1e-6),
        ),
    };
    let mlp = MlpConfig {
        names,
        width: mlp_width,
        activation: vision.activation("hidden_act")?,
        bias: true,
    };
    let names = BlockNames {
        attention_norm: "norm1",
        qkv: QkvNames::Fused("attn.qkv"),
        out: "attn.proj",
        mlp_norm: "norm2",
    };
    let heads = vision.count_or("num_heads", 16)?;
    let block = BlockConfig::new(
        names,
        width,
        Heads::new(heads, heads, width / heads),
        norm,
        mlp,
    )?
    .with_attention_bias(true);

    let (patch, merge) = (
        vision.count("patch_size")?,
        vision.count_or("spatial_merge_size", 2)?,
    );
    let frequencies = geometric(
        Rope::axial_theta(&vision, block.heads.size)?,
        block.heads.size / 4,
    );
    let mut tower = TowerConfig {
        frames: Some(vision.count_or("temporal_patch_size", 2)?),
        order: PatchOrder::merged(merge),
        rope: Some(Rope::new([0, 1].into_iter().flat_map(|axis| {
            frequencies.clone().map(move |frequency| (frequency, axis))
        }))),
        ..TowerConfig::new(
            pixels,
            ("patch_embed.proj", patch),
            ("blocks", vision.count("depth")?),
            block,
        )
    };
    if version == Version::TwoAndAHalf {
        let whole: Vec<usize> = vision.or("fullatt_block_indexes", vec![7, 15, 23, 31])?;
        tower.order.window = Some((vision.count_or("window_size", 112)? / merge / patch).max(1));
        tower.windowed = (0..tower.windowed.len())
            .map(|layer| !whole.contains(&layer))
            .collect();
    }
    if version == Version::Three {
        tower.patch_bias = true;
        tower.positions = Some((
            "pos_embed.weight",
            vision.count_or("num_position_embeddings", 2304)?.isqrt(),
            PositionKind::Bilinear,
        ));
    }
    Ok(tower)
}

impl Qwen2Vl {
    /// The pixels along the side of one token.
    fn token_side(&self) -> usize {
        self.tower.patch * self.tower.order.merge
    }

    fn max_tokens(&self) -> usize {
        (self.max_pixels / self.token_side().pow(2)).max(PUBLISHED_MAX_TOKENS)
    }
}

impl Vision for Qwen2Vl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    /// The reference refuses sides in a ratio over 200. Its own arithmetic serves those just as well.
    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let (sides, unit) = (
            [size.width as f64, size.height as f64],
            self.token_side() as f64,
        );
        let area = sides[0] * sides[1];
        let limit = options.side_limit.map_or(f64::MAX, |side| {
            area * (side as f64 / sides[0].max(sides[1])).powi(2)
        });
        let most = limit.min(
            options
                .count(MAX_PIXELS)
                .or(options.count(LONGEST_EDGE))
                .unwrap_or(self.max_pixels) as f64,
        );
        let least = limit.min(
            options
                .count(MIN_PIXELS)
                .or(options.count(SHORTEST_EDGE))
                .unwrap_or(self.min_pixels) as f64,
        );

        let nearest = sides.map(|side| (side / unit).round_ties_even());
        let tokens = match nearest[0] * nearest[1] * unit * unit {
            pixels if pixels > most => {
                sides.map(|side| (side / (area / most).sqrt() / unit).floor())
            }
            pixels if pixels < least => {
                sides.map(|side| (side * (least / area).sqrt() / unit).ceil())
            }
            _ => nearest,
        };
        let [columns, rows] = tokens.map(|count| (count as usize).max(1));
        let mut layout = Layout::new(size);
        let scaled = Size::new(columns * self.token_side(), rows * self.token_side());
        let tile = layout.tile(
            Layout::ORIGINAL,
            Reframe::resize(scaled, self.tower.pixels.filter),
        );
        layout.text("<|vision_start|>");
        layout.slots(tile, 0..columns * rows);
        layout.text("<|vision_end|>");
        layout.position_grid = Some(Size::new(columns, rows));
        layout
    }

    fn max_tile_pixels(&self) -> usize {
        self.max_tokens() * self.token_side().pow(2)
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let (loader, tokens) = (loader.at("visual"), self.max_tokens().min(context));
        // These normalise a whole token, where the last merger normalises each of its patches.
        let deep_config = ProjectorConfig {
            norm: Some(("norm", self.merger.inputs, self.tower.block.norm)),
            ..self.merger
        };
        let deep = |(index, &layer)| {
            Ok((
                layer,
                ProjectorLayers::load(&loader.at("deepstack_merger_list").at(index), deep_config)?,
            ))
        };
        let mergers = Mergers {
            last: ProjectorLayers::load(&loader.at("merger"), self.merger)?,
            deep: self
                .deep_layers
                .iter()
                .enumerate()
                .map(deep)
                .collect::<Result<_>>()?,
            space: ProjectorSpace::reserve(&loader, self.merger, tokens)?,
        };
        Tower::load(
            &loader,
            &self.tower,
            tokens * self.tower.order.merge.pow(2),
            mergers,
        )
    }
}

struct Mergers {
    last: ProjectorLayers,
    deep: Vec<(usize, ProjectorLayers)>,
    space: ProjectorSpace,
}

impl Connector for Mergers {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        tile.keep(self.last.apply(tile.backend, states, &mut self.space))
    }

    fn reads_layer(&self, layer: usize) -> bool {
        self.deep.iter().any(|(tapped, _)| *tapped == layer)
    }

    fn connect_layer(
        &mut self,
        tile: &TileContext<'_>,
        layer: usize,
        states: &mut Matrix,
    ) -> Features {
        let Some((_, merger)) = self.deep.iter().find(|(tapped, _)| *tapped == layer) else {
            return Features::default();
        };
        tile.keep(merger.apply(tile.backend, states, &mut self.space))
    }
}
