//! Idefics2: the picture, and perhaps its quarters, each near its own shape and resampled to a fixed number of tokens.

use anyhow::Result;
use serde_json::json;
use tapetum_kernels::{Heads, Matrix};
use tapetum_media::{Filter, Reframe, Size};

use super::idefics3::{WRAPPER, with_long_side};
use super::{Family, Markers, Registration, Vision};
use crate::block::{MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::{DO_IMAGE_SPLITTING, LONGEST_EDGE, SHORTEST_EDGE};
use crate::vision::{
    Connector, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, Resampler,
    ResamplerConfig, TileContext, Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["idefics2"],
    options: &[],
    read,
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
    let (decoder, image) = (
        DecoderConfig::read(&config.section("text_config"), "mistral")?.tied_by(config)?,
        checkpoint.image_settings()?,
    );
    let pixels = PixelSettings::symmetric(Filter::Bilinear).read(&image)?;
    let tower = TowerConfig::siglip(
        &config.section("vision_config"),
        json!({"patch_size": 32}),
        pixels,
        PositionKind::Buckets,
    )?;
    let (width, gated) = (
        decoder.block.width,
        MlpNames::gated("gate_proj", "up_proj", "down_proj"),
    );
    let projection = Projection::Mlp(MlpConfig {
        names: gated,
        bias: false,
        ..decoder.block.mlp
    });

    let perceiver = config
        .section("perceiver_config")
        .with_defaults(json!({"hidden_act": "silu"}));
    // The reference takes the decoder's epsilon only where it has had to take its width.
    let has_own_width = perceiver.or("hidden_size", 4096)? == width;
    let resampler = ResamplerConfig {
        layers: ("layers", perceiver.count_or("resampler_depth", 3)?),
        latents: perceiver.count_or("resampler_n_latents", 64)?,
        width,
        heads: Heads::new(
            perceiver.count_or("resampler_n_heads", 16)?,
            perceiver.count_or("num_key_value_heads", 4)?,
            perceiver.count_or("resampler_head_dim", 96)?,
        ),
        norm: if has_own_width {
            NormConfig::rms(perceiver.or("rms_norm_eps", 1e-6)?)
        } else {
            decoder.block.norm
        },
        norms: [
            "input_context_norm",
            "input_latents_norm",
            "post_attention_layernorm",
        ],
        projections: [
            "self_attn.q_proj",
            "self_attn.k_proj",
            "self_attn.v_proj",
            "self_attn.o_proj",
        ],
        head_norms: None,
        mlp: MlpConfig {
            names: MlpNames::LLAMA,
            width: 4 * width,
            activation: perceiver.activation("hidden_act")?,
            bias: false,
        },
        last_norm: "norm",
    };
    checkpoint
        .settings("processor_config.json")?
        .require("image_seq_len", resampler.latents)?;
    let vision = Idefics2 {
        markers: Markers::causal("<image>", config.or("image_token_id", 32_001)?),
        projector: ProjectorConfig {
            norm: None,
            inputs: tower.block.width,
            projection,
            outputs: width,
        },
        shortest_edge: image.section("size").count_or("shortest_edge", 378)?,
        longest_edge: image.section("size").count_or("longest_edge", 980)?,
        splits: image.or("do_image_splitting", false)?,
        tower,
        resampler,
    };
    Ok(Family {
        stop_tokens: &["<end_of_utterance>"],
        ..Family::new(
            decoder,
            TensorNames::new(&[("model.text_model.", "")]),
            vision,
        )
    })
}

impl Vision for Idefics2 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let (shortest, longest) = (
            options.count(SHORTEST_EDGE).unwrap_or(self.shortest_edge),
            options.count(LONGEST_EDGE).unwrap_or(self.longest_edge),
        );
        let (mut layout, mut canvases) = (Layout::new(size), Vec::new());
        if options.flag(DO_IMAGE_SPLITTING).unwrap_or(self.splits)
            && options.limit(2 * longest) == 2 * longest
        {
            // The reference fails on a side of one pixel. Here both halves are that pixel.
            let halves = |side: usize| [(0, (side / 2).max(1)), (side / 2, side - side / 2)];
            for (top, height) in halves(size.height) {
                for (left, width) in halves(size.width) {
                    canvases.push(layout.step(
                        Layout::ORIGINAL,
                        Reframe::crop(size, left, top, Size::new(width, height)),
                    ));
                }
            }
        }
        for canvas in canvases.into_iter().chain([Layout::ORIGINAL]) {
            let part = layout.size(canvas);
            let part = if part.width.max(part.height) > longest {
                with_long_side(part, longest, |side| side)
            } else {
                part
            };
            let [width, height] =
                [part.width, part.height].map(|side| side.max(shortest).max(self.tower.patch));
            let tile = layout.tile(
                canvas,
                Reframe::resize(Size::new(width, height), self.tower.pixels.filter),
            );
            layout.text(WRAPPER);
            layout.slots(tile, 0..self.resampler.latents);
        }
        layout.text(WRAPPER);
        layout
    }

    /// Adjacent pictures share a wrapper, and a space follows a wrapper unless whitespace or `<` does.
    fn tidy(&self, prompt: String) -> String {
        let merged = prompt.replace(&WRAPPER.repeat(2), WRAPPER);
        let space = |(index, text): (usize, &str)| {
            let needs_space =
                index > 0 && text.starts_with(|first: char| !first.is_whitespace() && first != '<');
            if needs_space {
                format!(" {text}")
            } else {
                text.to_owned()
            }
        };
        merged
            .split(WRAPPER)
            .enumerate()
            .map(space)
            .collect::<Vec<_>>()
            .join(WRAPPER)
    }

    fn max_tile_pixels(&self) -> usize {
        self.longest_edge
            .max(self.shortest_edge)
            .max(self.tower.patch)
            .pow(2)
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let (scope, patches) = (
            loader.at("model.connector"),
            self.max_tile_pixels() / self.tower.patch.pow(2),
        );
        let projector = Projector::load(&scope.at("modality_projection"), self.projector, patches)?;
        let resampler = Resampler::load(&scope.at("perceiver_resampler"), self.resampler, patches)?;
        Tower::load(
            &loader.at("model.vision_model"),
            &self.tower,
            patches,
            ProjectAndResample(projector, resampler),
        )
    }
}

struct ProjectAndResample(Projector, Resampler);

impl Connector for ProjectAndResample {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        tile.keep(
            self.1
                .resample(tile.backend, self.0.project(tile.backend, states)),
        )
    }
}
