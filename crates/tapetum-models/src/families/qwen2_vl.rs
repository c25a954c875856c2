//! Qwen2-VL, Qwen2.5-VL and Qwen3-VL with or without experts: the whole picture as one tile near its own size, with
//! positions on three axes.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, Heads, Matrix};
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use super::qwen_rerankers;
use super::qwen_video::{Clock, QwenVideo};
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::rope::Rope;
use crate::video::{VideoForm, video_settings};
use crate::vision::{
    Connector, PatchOrder, PixelSettings, PositionConfig, PositionKind, Projection,
    ProjectorConfig, ProjectorLayers, ProjectorNorm, ProjectorSpace, ShortSide, SmartResize,
    TileContext, Tower, TowerConfig, TowerNames,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"],
    options: &[],
    read,
};

pub(super) const STOP_TOKENS: &[&str] = &["<|im_end|>", "<|endoftext|>"];

/// The published checkpoints' most tokens a picture. There is always room for this, whatever a fine-tune has set.
const PUBLISHED_MAX_TOKENS: usize = 16_384;

const MROPE_SECTION: &str = "mrope_section";

pub(super) const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "patch_embed.proj",
    blocks: "blocks",
};

pub(super) const BLOCK_NAMES: BlockNames = BlockNames {
    attention_norm: "norm1",
    qkv: QkvNames::Fused("attn.qkv"),
    out: "attn.proj",
    mlp_norm: "norm2",
};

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
    deepstack_layers: Vec<usize>,
    resize: SmartResize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let text = if config.has("text_config") {
        config.section("text_config")
    } else {
        config.clone()
    };
    let version = match config.get::<String>("model_type")?.as_str() {
        "qwen2_vl" => Version::Two,
        "qwen2_5_vl" => Version::TwoAndAHalf,
        model_type => {
            let decoder = read_qwen3_decoder(&text, model_type == "qwen3_vl_moe")?;
            let vision = config.section("vision_config");
            let deepstack_layers = vision.or("deepstack_visual_indexes", vec![8, 16, 24])?;
            let decoder = decoder.tied_by(config)?;
            return Ok(Family {
                pair_format: Some(qwen_rerankers::WITH_PICTURES),
                ..with_qwen3_tower(checkpoint, config, decoder, deepstack_layers)?
            });
        }
    };
    let decoder = read_qwen2_decoder(&text)?.tied_by(config)?;
    with_tower(checkpoint, config, decoder, version, Vec::new())
}

/// Puts Qwen3-VL's tower and processor in front of a decoder.
pub(super) fn with_qwen3_tower(
    checkpoint: &Checkpoint,
    config: &Settings,
    decoder: DecoderConfig,
    deepstack_layers: Vec<usize>,
) -> Result<Family> {
    with_tower(
        checkpoint,
        config,
        decoder,
        Version::Three,
        deepstack_layers,
    )
}

fn with_tower(
    checkpoint: &Checkpoint,
    config: &Settings,
    decoder: DecoderConfig,
    version: Version,
    deepstack_layers: Vec<usize>,
) -> Result<Family> {
    let image = checkpoint.image_settings()?;
    let pixels = PixelSettings::clip(Filter::Bicubic).read(&image)?;
    let vision = config.section("vision_config");
    let tower = read_tower(&vision, version, pixels)?;
    image.require("patch_size", tower.patch)?;
    image.require("merge_size", tower.order.merge)?;

    let default_resize = SmartResize {
        token_side: tower.token_side(),
        min_pixels: 56 * 56,
        max_pixels: 28 * 28 * 1280,
        frames: 1,
        short_side: ShortSide::Rounded,
        capacity: PUBLISHED_MAX_TOKENS,
    };
    let resize = default_resize.read(&image)?;
    let read_video = |video| {
        let clock = match version {
            Version::Two => Clock::Groups,
            Version::TwoAndAHalf => Clock::Seconds(vision.or("tokens_per_second", 4.0)?),
            Version::Three => Clock::Text,
        };
        let slot = config.or("video_token_id", 151_656)?;
        QwenVideo::read(&video, &tower, resize.capacity, clock, slot)
    };
    let video = VideoForm::new(video_settings(checkpoint).and_then(read_video));

    let slot = config.or("image_token_id", 151_655)?;
    let vision = Qwen2Vl {
        markers: Markers::causal("<|vision_start|><|image_pad|><|vision_end|>", slot),
        merger: merger(&tower, version, decoder.block.width),
        deepstack_layers,
        resize,
        tower,
    };
    let names = TensorNames::new(&[("model.", ""), ("language_model.", "")]);
    Ok(Family {
        stop_tokens: STOP_TOKENS,
        calls_in_tags: true,
        locates_in_pixels: version == Version::TwoAndAHalf,
        video,
        ..Family::new(decoder, names, vision)
    })
}

fn merger(tower: &TowerConfig, version: Version, outputs: usize) -> ProjectorConfig {
    let inputs = tower.block.width * tower.order.merge.pow(2);
    let (norm_name, names) = match version {
        Version::Two | Version::TwoAndAHalf => ("ln_q", MlpNames::plain("mlp.0", "mlp.2")),
        Version::Three => ("norm", MlpNames::plain("linear_fc1", "linear_fc2")),
    };
    let norm = ProjectorNorm {
        name: norm_name,
        width: tower.block.width,
        config: tower.block.norm,
    };
    let mlp = MlpConfig {
        names,
        width: inputs,
        activation: Activation::Gelu,
        bias: true,
    };
    ProjectorConfig {
        norm: Some(norm),
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    }
}

fn read_qwen2_decoder(text: &Settings) -> Result<DecoderConfig> {
    let defaults = json!({
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5,
        "max_window_layers": 80, "rope_theta": 1e6,
    });
    let mut decoder = DecoderConfig::qwen2(text, defaults)?;
    section_rotary_axes(&mut decoder, text, [16, 24, 24])?;
    Ok(decoder)
}

/// Time, height and width each take one run of the rotary pairs, in that order.
pub(super) fn section_rotary_axes(
    decoder: &mut DecoderConfig,
    text: &Settings,
    default_shares: [usize; 3],
) -> Result<()> {
    let parameters = Rope::parameters(text);
    let pairs = decoder.block.heads.size / 2;
    let [time, height, width] = parameters.or(MROPE_SECTION, default_shares)?;
    ensure!(
        time + height + width == pairs,
        "{} must add up to {pairs}, half of the head size",
        parameters.name(MROPE_SECTION)
    );
    let axes = [vec![0; time], vec![1; height], vec![2; width]].concat();
    set_rotary_axes(decoder, |pair| axes[pair]);
    Ok(())
}

fn read_qwen3_decoder(text: &Settings, has_experts: bool) -> Result<DecoderConfig> {
    let text = text
        .clone()
        .with_defaults(json!({"max_position_embeddings": 128000, "rope_theta": 5e5}));
    let mut decoder = if has_experts {
        let defaults = json!({
            "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16,
            "moe_intermediate_size": 1408, "num_experts_per_tok": 4, "num_experts": 60,
        });
        DecoderConfig::qwen3_moe(&text, defaults, true)?
    } else {
        let defaults =
            json!({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32});
        DecoderConfig::qwen3(&text, defaults)?
    };
    interleave_rotary_axes(&mut decoder, &text, [24, 20, 20])?;
    Ok(decoder)
}

/// The axes take turns, and time takes the turns of an axis that has had its share of the pairs.
pub(super) fn interleave_rotary_axes(
    decoder: &mut DecoderConfig,
    text: &Settings,
    default_shares: [usize; 3],
) -> Result<()> {
    let shares = Rope::parameters(text).or(MROPE_SECTION, default_shares)?;
    set_rotary_axes(decoder, |pair| {
        let axis = pair % 3;
        if pair / 3 < shares[axis] {
            axis as u32
        } else {
            0
        }
    });
    Ok(())
}

/// `axis_of` gives a rotary pair's axis: 0 for time, 1 for height and 2 for width. Positions have those three whatever
/// the rope type says, since a re-saved checkpoint calls it `default`.
fn set_rotary_axes(decoder: &mut DecoderConfig, axis_of: impl Fn(usize) -> u32) {
    for kind in &mut decoder.attention_kinds {
        for (pair, frequency) in kind.rope.frequencies.iter_mut().enumerate() {
            frequency.axis = axis_of(pair);
        }
    }
}

fn read_tower(vision: &Settings, version: Version, pixels: PixelSettings) -> Result<TowerConfig> {
    let defaults = match version {
        Version::Two => {
            json!({"embed_dim": 1280, "hidden_act": "quick_gelu", "depth": 32, "patch_size": 14})
        }
        Version::TwoAndAHalf => json!({
            "hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu", "depth": 32, "patch_size": 14,
        }),
        Version::Three => json!({
            "hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh", "depth": 27,
            "patch_size": 16,
        }),
    };
    let vision = vision.clone().with_defaults(defaults);
    let block = read_block(&vision, version)?;
    let patch = vision.count("patch_size")?;
    let merge = vision.count_or("spatial_merge_size", 2)?;
    let layers = vision.count("depth")?;
    let mut tower = TowerConfig {
        frames: Some(vision.count_or("temporal_patch_size", 2)?),
        order: PatchOrder::merged(merge),
        ..TowerConfig::new(TOWER_NAMES, pixels, patch, block, layers)
    };
    tower.read_axial_rope(&vision)?;
    if version == Version::TwoAndAHalf {
        let full_layers: Vec<usize> = vision.or("fullatt_block_indexes", vec![7, 15, 23, 31])?;
        let window_pixels = vision.count_or("window_size", 112)?;
        tower.order.window = Some((window_pixels / merge / patch).max(1));
        tower.windowed_layers = (0..layers)
            .filter(|layer| !full_layers.contains(layer))
            .collect();
    }
    if version == Version::Three {
        tower.patch_bias = true;
        tower.positions = Some(PositionConfig {
            name: "pos_embed.weight",
            side: vision.count_or("num_position_embeddings", 2304)?.isqrt(),
            kind: PositionKind::Bilinear,
        });
    }
    Ok(tower)
}

fn read_block(vision: &Settings, version: Version) -> Result<BlockConfig> {
    let width = match version {
        Version::Two => vision.count("embed_dim")?,
        Version::TwoAndAHalf | Version::Three => vision.count("hidden_size")?,
    };
    let mlp = MlpConfig {
        names: match version {
            Version::Two => MlpNames::plain("mlp.fc1", "mlp.fc2"),
            Version::TwoAndAHalf => MlpNames::LLAMA,
            Version::Three => MlpNames::plain("mlp.linear_fc1", "mlp.linear_fc2"),
        },
        width: match version {
            Version::Two => (width as f64 * vision.or("mlp_ratio", 4.0)?) as usize,
            Version::TwoAndAHalf | Version::Three => vision.count("intermediate_size")?,
        },
        activation: vision.activation("hidden_act")?,
        bias: true,
    };
    let norm = match version {
        Version::TwoAndAHalf => NormConfig::rms(1e-6),
        Version::Two | Version::Three => NormConfig::layer(1e-6),
    };
    let head_count = vision.count_or("num_heads", 16)?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let block = BlockConfig::new(BLOCK_NAMES, width, heads, norm, mlp)?;
    Ok(block.with_attention_bias(true))
}

impl Qwen2Vl {
    fn load_mergers(&self, loader: &Loader<'_>, max_tokens: usize) -> Result<Mergers> {
        let last = ProjectorLayers::load(&loader.at("merger"), self.merger)?;
        // These normalise a whole token, where the last merger normalises each of its patches.
        let norm = ProjectorNorm {
            name: "norm",
            width: self.merger.inputs,
            config: self.tower.block.norm,
        };
        let config = ProjectorConfig {
            norm: Some(norm),
            ..self.merger
        };
        let mut deepstack = Vec::new();
        for (index, &layer) in self.deepstack_layers.iter().enumerate() {
            let scope = loader.at("deepstack_merger_list").at(index);
            deepstack.push((layer, ProjectorLayers::load(&scope, config)?));
        }
        let space = ProjectorSpace::reserve(loader, self.merger, max_tokens)?;
        Ok(Mergers {
            last,
            deepstack,
            space,
        })
    }
}

impl Vision for Qwen2Vl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let markers = ["<|vision_start|>", "<|vision_end|>"];
        self.resize
            .layout(size, options, self.tower.pixels.filter, markers)
    }

    fn max_tile_pixels(&self) -> usize {
        self.resize.max_tile_pixels()
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let loader = loader.at("visual");
        let tokens = self.resize.capacity.min(context);
        let patches = tokens * self.tower.order.merge.pow(2);
        let mergers = self.load_mergers(&loader, tokens)?;
        Tower::load(&loader, &self.tower, patches, mergers)
    }
}

struct Mergers {
    last: ProjectorLayers,
    /// Each of these mergers reads the states after the tower's layer of that index.
    deepstack: Vec<(usize, ProjectorLayers)>,
    space: ProjectorSpace,
}

impl Connector for Mergers {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        tile.keep(self.last.apply(tile.backend, states, &mut self.space))
    }

    fn reads_layer(&self, layer: usize) -> bool {
        self.deepstack.iter().any(|(index, _)| *index == layer)
    }

    fn connect_layer(
        &mut self,
        tile: &TileContext<'_>,
        layer: usize,
        states: &mut Matrix,
    ) -> Features {
        let Some((_, merger)) = self.deepstack.iter().find(|(index, _)| *index == layer) else {
            return Features::default();
        };
        tile.keep(merger.apply(tile.backend, states, &mut self.space))
    }
}
