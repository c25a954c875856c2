//! GLM-OCR: a tower like Qwen2.5-VL's on the whole picture, a gated merger, and a decoder with norms on its branches'
//! outputs.

use anyhow::Result;
use serde_json::json;
use tapetum_kernels::{Activation, Columns, Finish, Heads, Matrix, Norm, Weights};
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use super::qwen2_vl;
use crate::block::{BlockConfig, HeadNormKind, HeadNorms, Mlp, MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::DraftConfig;
use crate::vision::{
    Connector, PatchOrder, PixelSettings, ShortSide, SmartResize, TileContext, Tower, TowerConfig,
    to_channels_last,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["glm_ocr"],
    options: &[],
    read,
};

const PLACEHOLDER: &str = "<|begin_of_image|><|image|><|end_of_image|>";

/// The published checkpoint's most tokens a picture. There is always room for this, whatever a fine-tune has set.
const PUBLISHED_MAX_TOKENS: usize = 6144;

/// The merger's hidden layer is this many times as wide as the decoder.
const MERGER_EXPANSION: usize = 3;

struct GlmOcr {
    markers: Markers,
    tower: TowerConfig,
    resize: SmartResize,
    decoder_width: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let text = config.section("text_config");
    let mut decoder = read_decoder(&text)?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    let tower = read_tower(&config.section("vision_config"), &image)?;
    let vision = GlmOcr {
        markers: Markers::causal(PLACEHOLDER, config.or("image_token_id", 59_280)?),
        resize: read_resize(&image, &tower)?,
        decoder_width: decoder.block.width,
        tower,
    };
    // The layers for multi-token prediction are stored after the decoder's own. They change no answer, so they need
    // not be read.
    let first_predicting = decoder.layers.len();
    let predicting_count = usize::from(text.or("num_nextn_predict_layers", 1_u8)?);
    decoder.draft = (predicting_count > 0).then(|| DraftConfig {
        layer: decoder.layers[0],
        block_scope: format!("layers.{first_predicting}"),
        scope: format!("layers.{first_predicting}"),
        embedding_norm: "enorm",
        state_norm: "hnorm",
        projection: "eh_proj",
        output_norm: "shared_head.norm",
    });
    let predicting = first_predicting..first_predicting + predicting_count;
    let names = TensorNames::new(&[("model.", ""), ("language_model.", "")])
        .ignoring(predicting.map(|layer| format!("layers.{layer}.")));
    Ok(Family {
        stop_tokens: &["<|endoftext|>", "<|user|>", "<|observation|>"],
        ..Family::new(decoder, names, vision)
    })
}

fn read_decoder(text: &Settings) -> Result<DecoderConfig> {
    let defaults = json!({
        "vocab_size": 59392, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16,
        "num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    });
    text.require("attention_bias", false)?;
    let mut decoder = DecoderConfig::llama(text, defaults)?;
    let block = &mut decoder.block;
    block.mlp.names = MlpNames::gated("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj");
    block.output_norms = Some(["post_self_attn_layernorm", "post_mlp_layernorm"]);
    block.adjacent_rotary_pairs = true;
    qwen2_vl::section_rotary_axes(&mut decoder, text, [8, 12, 12])?;
    Ok(decoder)
}

fn read_tower(vision: &Settings, image: &Settings) -> Result<TowerConfig> {
    let vision = vision.clone().with_defaults(json!({
        "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "hidden_act": "silu",
        "attention_bias": true, "rms_norm_eps": 1e-5, "patch_size": 14, "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }));
    let pixels = PixelSettings::clip(Filter::Bicubic).read(image)?;
    let block = read_block(&vision)?;
    let patch = vision.count("patch_size")?;
    let merge = vision.count("spatial_merge_size")?;
    let frames = vision.count("temporal_patch_size")?;
    let layers = vision.count("depth")?;
    image.require("patch_size", patch)?;
    image.require("merge_size", merge)?;
    image.require("temporal_patch_size", frames)?;
    let mut tower = TowerConfig {
        frames: Some(frames),
        order: PatchOrder::merged(merge),
        patch_bias: true,
        last_norm: Some("post_layernorm"),
        ..TowerConfig::new(qwen2_vl::TOWER_NAMES, pixels, patch, block, layers)
    };
    tower.read_axial_rope(&vision)?;
    Ok(tower)
}

fn read_block(vision: &Settings) -> Result<BlockConfig> {
    let width = vision.count("hidden_size")?;
    let head_count = vision.count("num_heads")?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let norm = NormConfig::rms(vision.get("rms_norm_eps")?);
    // Despite its name, this setting is also the MLP's.
    let has_bias = vision.get("attention_bias")?;
    let mlp = MlpConfig {
        names: MlpNames::LLAMA,
        width: vision.count("intermediate_size")?,
        activation: vision.activation("hidden_act")?,
        bias: has_bias,
    };
    let mut block = BlockConfig::new(qwen2_vl::BLOCK_NAMES, width, heads, norm, mlp)?;
    block.head_norms = Some(HeadNorms {
        names: ["attn.q_norm", "attn.k_norm"],
        norm,
        kind: HeadNormKind::Head,
    });
    Ok(block.with_attention_bias(has_bias))
}

/// This processor has its bounds only in `size`, and they count the pixels of all the frames that a picture is copied
/// to.
fn read_resize(image: &Settings, tower: &TowerConfig) -> Result<SmartResize> {
    let defaults = SmartResize {
        token_side: tower.token_side(),
        min_pixels: 112 * 112,
        max_pixels: 28 * 28 * 15_000,
        frames: tower.frames.unwrap_or(1),
        short_side: ShortSide::EnlargedAndTruncated,
        capacity: PUBLISHED_MAX_TOKENS,
    };
    defaults.read(&image.clone().without("min_pixels").without("max_pixels"))
}

impl Vision for GlmOcr {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let markers = ["<|begin_of_image|>", "<|end_of_image|>"];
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
        let merger = Merger::load(&loader, &self.tower, self.decoder_width, tokens)?;
        Tower::load(&loader, &self.tower, patches, merger)
    }
}

/// A strided convolution over each token's patches, a projection, a norm, a GELU and a gated MLP.
struct Merger {
    patches_per_token: usize,
    downsample: Weights,
    projection: Weights,
    norm: Norm,
    /// A single row of ones.
    ones: Matrix,
    mlp: Mlp,
    narrow: Matrix,
    wide: Matrix,
    out: Matrix,
}

impl Merger {
    fn load(
        loader: &Loader<'_>,
        tower: &TowerConfig,
        width: usize,
        max_tokens: usize,
    ) -> Result<Self> {
        let channels = tower.block.width;
        let merge = tower.order.merge;
        let convolution = loader.at("downsample");
        let kernel = convolution.tensor("weight", &[width, channels, merge, merge])?;
        let bias = convolution.values("bias", &[width])?;
        let downsample = loader.pack(&to_channels_last(&kernel, channels), Some(&bias))?;
        let origin = loader.origin("downsample", width, kernel.width());
        let scope = loader.at("merger");
        let mlp = MlpConfig {
            names: MlpNames::gated("gate_proj", "up_proj", "down_proj"),
            width: MERGER_EXPANSION * width,
            activation: tower.block.mlp.activation,
            bias: false,
        };
        Ok(Self {
            patches_per_token: merge * merge,
            downsample: loader.adaptable(downsample, vec![origin.with_inputs_transposed(channels)]),
            projection: scope.linear("proj", width, width, false)?,
            norm: NormConfig::layer(1e-5).load(&scope, "post_projection_norm", width)?,
            ones: loader.constant(&vec![1.0; width], width)?,
            mlp: Mlp::load(&scope, mlp, width, width)?,
            narrow: loader.activations(max_tokens * width)?,
            wide: loader.activations(max_tokens * mlp.width)?,
            out: loader.matrix(max_tokens * width)?,
        })
    }
}

impl Connector for Merger {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let Self {
            narrow, wide, out, ..
        } = self;
        let tokens = states.rows() / self.patches_per_token;
        states.reshape(tokens, self.patches_per_token * states.width());
        backend.linear(states, &self.downsample, Finish::Store, narrow);
        backend.linear(narrow, &self.projection, Finish::Store, out);
        backend.norm_heads(out, 0..out.width(), &self.norm);

        // A backend has no activation on its own, so this one multiplies rows of ones.
        backend.gather_rows(&self.ones, &vec![0; tokens], narrow);
        let normed = Columns {
            matrix: out,
            first: 0,
        };
        backend.multiply(normed, Some(Activation::Gelu), narrow);
        self.mlp.apply(backend, narrow, wide, Finish::Store, out);
        tile.keep(out)
    }
}
