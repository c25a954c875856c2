//! Idefics2: the picture, and perhaps its quarters, each near its own shape and resampled to a fixed number of tokens.

use anyhow::Result;
use serde_json::json;
use tapetum_kernels::{Heads, Matrix};
use tapetum_media::{Filter, Reframe, Size};

use super::common::longer_side;
use super::family::{Family, Registration, Vision};
use super::idefics3_parts::{WRAPPER, with_long_side};
use super::markers::Markers;
use crate::block::{BlockConfig, MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::{DO_IMAGE_SPLITTING, LONGEST_EDGE, SHORTEST_EDGE};
use crate::vision::{
    Connector, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, Resampler,
    ResamplerConfig, ResamplerNames, TileContext, Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["idefics2"],
    options: &[],
    read,
};

const RESAMPLER_NAMES: ResamplerNames = ResamplerNames {
    layers: "layers",
    last_norm: "norm",
    patch_norm: "input_context_norm",
    latent_norm: "input_latents_norm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
};

struct Idefics2 {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    resampler: ResamplerConfig,
    shortest_edge: usize,
    longest_edge: usize,
    splits: bool,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder =
        DecoderConfig::read(&config.section("text_config"), "mistral")?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    let pixels = PixelSettings::symmetric(Filter::Bilinear).read(&image)?;
    let vision = config.section("vision_config");
    let defaults = json!({"patch_size": 32});
    let tower = TowerConfig::siglip(&vision, defaults, pixels, PositionKind::Buckets)?;
    let projector = ProjectorConfig {
        norm: None,
        inputs: tower.block.width,
        projection: Projection::Mlp(MlpConfig {
            names: MlpNames::gated("gate_proj", "up_proj", "down_proj"),
            bias: false,
            ..decoder.block.mlp
        }),
        outputs: decoder.block.width,
    };
    let resampler = read_resampler(config.section("perceiver_config"), &decoder.block)?;
    let processor = checkpoint.settings("processor_config.json")?;
    processor.require("image_seq_len", resampler.latents)?;

    let vision = Idefics2 {
        markers: Markers::causal("<image>", config.or("image_token_id", 32_001)?),
        shortest_edge: image.section("size").count_or("shortest_edge", 378)?,
        longest_edge: image.section("size").count_or("longest_edge", 980)?,
        splits: image.or("do_image_splitting", false)?,
        tower,
        projector,
        resampler,
    };
    let names = TensorNames::new(&[("model.text_model.", "")]);
    Ok(Family {
        stop_tokens: &["<end_of_utterance>"],
        ..Family::new(decoder, names, vision)
    })
}

fn read_resampler(perceiver: Settings, decoder: &BlockConfig) -> Result<ResamplerConfig> {
    let perceiver = perceiver.with_defaults(json!({"hidden_act": "silu"}));
    let width = decoder.width;
    // Where the widths differ, the reference takes the decoder's, and its epsilon with it.
    let norm = if perceiver.or("hidden_size", 4096)? == width {
        NormConfig::rms(perceiver.or("rms_norm_eps", 1e-6)?)
    } else {
        decoder.norm
    };
    Ok(ResamplerConfig {
        names: RESAMPLER_NAMES,
        layers: perceiver.count_or("resampler_depth", 3)?,
        latents: perceiver.count_or("resampler_n_latents", 64)?,
        width,
        heads: Heads::new(
            perceiver.count_or("resampler_n_heads", 16)?,
            perceiver.count_or("num_key_value_heads", 4)?,
            perceiver.count_or("resampler_head_dim", 96)?,
        ),
        norm,
        head_norms: None,
        mlp: MlpConfig {
            names: MlpNames::LLAMA,
            width: 4 * width,
            activation: perceiver.activation("hidden_act")?,
            bias: false,
        },
    })
}

/// Returns the crops of a picture's four quarters, in reading order.
fn quarters(size: Size) -> Vec<Reframe> {
    // The reference fails on a side of one pixel. Here both halves are that pixel.
    let halves = |side: usize| [0..(side / 2).max(1), side / 2..side];
    let mut crops = Vec::new();
    for rows in halves(size.height) {
        for columns in halves(size.width) {
            let window = Size::new(columns.len(), rows.len());
            crops.push(Reframe::crop(size, columns.start, rows.start, window));
        }
    }
    crops
}

impl Vision for Idefics2 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let shortest = options.count(SHORTEST_EDGE).unwrap_or(self.shortest_edge);
        let longest = options.count(LONGEST_EDGE).unwrap_or(self.longest_edge);
        let splits = options.flag(DO_IMAGE_SPLITTING).unwrap_or(self.splits);
        // The quarters together show the picture at twice the longest edge.
        let quarters_fit = options.side_limit.is_none_or(|limit| 2 * longest <= limit);

        let mut layout = Layout::new(size);
        let mut canvases = Vec::new();
        if splits && quarters_fit {
            for crop in quarters(size) {
                canvases.push(layout.step(Layout::ORIGINAL, crop));
            }
        }
        canvases.push(Layout::ORIGINAL);
        let min_side = shortest.max(self.tower.patch);
        for canvas in canvases {
            let mut scaled = layout.size(canvas);
            if longer_side(scaled) > longest {
                scaled = with_long_side(scaled, longest, |side| side);
            }
            let scaled = Size::new(scaled.width.max(min_side), scaled.height.max(min_side));
            let tile = layout.tile(canvas, Reframe::resize(scaled, self.tower.pixels.filter));
            layout.text(WRAPPER);
            layout.slots(tile, 0..self.resampler.latents);
        }
        layout.text(WRAPPER);
        layout
    }

    /// Adjacent pictures share a wrapper, and a space follows a wrapper unless whitespace or `<` does.
    fn tidy(&self, prompt: String) -> String {
        let merged = prompt.replace(&WRAPPER.repeat(2), WRAPPER);
        let mut texts = merged.split(WRAPPER);
        let mut tidied = texts.next().unwrap_or_default().to_owned();
        for text in texts {
            tidied += WRAPPER;
            if text.starts_with(|first: char| !first.is_whitespace() && first != '<') {
                tidied.push(' ');
            }
            tidied += text;
        }
        tidied
    }

    fn max_tile_pixels(&self) -> usize {
        self.longest_edge
            .max(self.shortest_edge)
            .max(self.tower.patch)
            .pow(2)
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let scope = loader.at("model.connector");
        let patches = self.max_tile_pixels() / self.tower.patch.pow(2);
        let projector = Projector::load(&scope.at("modality_projection"), self.projector, patches)?;
        let resampler = Resampler::load(&scope.at("perceiver_resampler"), self.resampler, patches)?;
        let connector = ProjectAndResample {
            projector,
            resampler,
        };
        let tower = loader.at("model.vision_model");
        Tower::load(&tower, &self.tower, patches, connector)
    }
}

struct ProjectAndResample {
    projector: Projector,
    resampler: Resampler,
}

impl Connector for ProjectAndResample {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let projected = self.projector.project(tile.backend, states);
        tile.keep(self.resampler.resample(tile.backend, projected))
    }
}
