//! IDEFICS 1: a picture takes three tokens, and the text after it reads it through gated cross-attention.

use anyhow::Result;
use serde_json::json;
use tapetum_kernels::{Activation, Heads, Matrix};
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::idefics3_parts::WRAPPER;
use super::markers::{Attachment, Markers};
use crate::block::{MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::{CrossConfig, CrossKeys};
use crate::vision::{
    Connector, Framing, PixelSettings, Resampler, ResamplerConfig, ResamplerNames, TileContext,
    Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["idefics"],
    options: &[],
    read,
};

/// The checkpoints have no chat template. This is the format that the instruction-tuned ones were trained on.
const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}: \
    {% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\
    {{ '<end_of_utterance>\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";

const RESAMPLER_NAMES: ResamplerNames = ResamplerNames {
    layers: "blocks",
    last_norm: "layer_norm",
    patch_norm: "0.context_layer_norm",
    latent_norm: "0.latents_layer_norm",
    query: "0.q_proj",
    key: "0.k_proj",
    value: "0.v_proj",
    out: "0.output_proj",
    mlp_norm: "1.ln",
};

struct Idefics {
    markers: Markers,
    tower: TowerConfig,
    framing: Framing,
    patches: usize,
    resampler: Option<ResamplerConfig>,
    decoder: DecoderConfig,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let image = checkpoint.image_settings()?;
    let tower = read_tower(&config.section("vision_config"), &image)?;
    let height = image.section("size").count_or("height", 224)?;
    let side = image.count_or("image_size", height)?;
    let framing = Framing::stretch(Size::square(side), tower.pixels.filter);
    let patches = tower.fixed_patches(framing.size())?;
    let resampler = if config.or("use_resampler", false)? {
        Some(read_resampler(
            &config.section("perceiver_config"),
            tower.block.width,
        )?)
    } else {
        None
    };

    let mut decoder = DecoderConfig::llama(config, json!({}))?;
    // The wrapper, `<image>` and the end of a turn follow the base vocabulary, in that order.
    let slot = decoder.vocabulary as u32 + 1;
    decoder.added_vocabulary = config.or("additional_vocab_size", 0)?;
    decoder.vocabulary += decoder.added_vocabulary;
    decoder.cross = Some(CrossConfig {
        interval: config.count_or("cross_layer_interval", 1)?,
        head_norms: config.or("qk_layer_norms", false)?,
        gate_per_column: config.or("alpha_type", "float".to_owned())? == "vector",
        keys: match resampler {
            Some(resampler) => resampler.latents,
            None => tower.class_rows() + patches,
        },
    });
    let until = config.or("eos_token_id", 2)?;
    let vision = Idefics {
        markers: Markers {
            attachment: Attachment::Cross { until },
            ..Markers::causal("<image>", slot)
        },
        tower,
        framing,
        patches,
        resampler,
        decoder: decoder.clone(),
    };
    let names = TensorNames::new(&[("model.", "")]).ignoring(["vision_model.post_layernorm."]);
    Ok(Family {
        stop_tokens: &["<end_of_utterance>"],
        template: Some(TEMPLATE),
        writes_bos: true,
        ..Family::new(decoder, names, vision)
    })
}

fn read_tower(vision: &Settings, image: &Settings) -> Result<TowerConfig> {
    let defaults = json!({
        "hidden_size": vision.count_or("embed_dim", 768)?, "intermediate_size": 5120, "patch_size": 14,
        "num_hidden_layers": 32, "num_attention_heads": 16, "hidden_act": "gelu",
    });
    let pixels = PixelSettings::clip(Filter::Bicubic).read(image)?;
    let mut tower = TowerConfig::clip(vision, defaults, pixels)?;
    tower.last_norm = None;
    Ok(tower)
}

fn read_resampler(perceiver: &Settings, width: usize) -> Result<ResamplerConfig> {
    let head_count = perceiver.count_or("resampler_n_heads", 16)?;
    let head_size = perceiver.count_or("resampler_head_dim", 96)?;
    let has_head_norms = perceiver.or("qk_layer_norms_perceiver", false)?;
    Ok(ResamplerConfig {
        names: RESAMPLER_NAMES,
        layers: perceiver.count_or("resampler_depth", 6)?,
        latents: perceiver.count_or("resampler_n_latents", 64)?,
        width,
        heads: Heads::new(head_count, head_count, head_size),
        norm: NormConfig::layer(1e-5),
        head_norms: has_head_norms.then_some(["0.q_layer_norm", "0.k_layer_norm"]),
        mlp: MlpConfig {
            names: MlpNames::plain("1.fc", "1.c_proj"),
            width: 4 * width,
            activation: Activation::Relu,
            bias: false,
        },
    })
}

impl Vision for Idefics {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let tile = layout.tile(Layout::ORIGINAL, self.framing.step(size));
        layout.text(WRAPPER);
        layout.slots(tile, 0..1);
        layout.text(WRAPPER);
        layout
    }

    /// The processor strips the spaces around each text between pictures, and adjacent pictures share a wrapper.
    fn tidy(&self, prompt: String) -> String {
        let texts: Vec<&str> = prompt
            .split(WRAPPER)
            .map(|text| text.trim_matches(' '))
            .collect();
        texts.join(WRAPPER).replace(&WRAPPER.repeat(2), WRAPPER)
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let tower_rows = self.tower.class_rows() + self.patches;
        let resampler = match self.resampler {
            Some(config) => Some(Resampler::load(
                &loader.at("perceiver_resampler"),
                config,
                tower_rows,
            )?),
            None => None,
        };
        let keys = CrossKeys::load(loader, &self.decoder, self.tower.block.width)?;
        let connector = ResampleToKeys { resampler, keys };
        let tower = loader.at("vision_model");
        Tower::load(&tower, &self.tower, self.patches, connector)
    }
}

struct ResampleToKeys {
    resampler: Option<Resampler>,
    keys: CrossKeys,
}

impl Connector for ResampleToKeys {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let latents = match &mut self.resampler {
            Some(resampler) => resampler.resample(tile.backend, states),
            None => states,
        };
        self.keys.project(tile.backend, tile.store, latents)
    }
}
