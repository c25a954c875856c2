//! The first Qwen-VL: one stretched tile, pooled to a fixed number of rows.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, Heads};
use tapetum_media::{Filter, Reframe, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::QueryScaling;
use crate::rope::{LongFrequencies, geometric};
use crate::vision::{
    PixelSettings, Pooling, PoolingConfig, PositionConfig, PositionKind, Tower, TowerConfig,
    TowerNames,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["qwen"],
    options: &[],
    read,
};

/// The publisher tokenizes a message apart from its role, which U+FDD0 stands for here.
const TEMPLATE: &str = "{% set count = namespace(pictures=0) %}\
    {% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}\
    {% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n\u{fdd0}' }}{% for part in turn.content %}\
    {% if part.type == 'image' %}{% set count.pictures = count.pictures + 1 %}{{ 'Picture ' ~ count.pictures ~ ': <img></img>\n' }}\
    {% else %}{{ part.text }}{% endif %}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/// The tower's position table has the same size whatever the picture's.
const POSITIONS: PositionConfig = PositionConfig {
    name: "positional_embedding",
    side: 16,
    kind: PositionKind::Bicubic,
};

const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "conv1",
    blocks: "transformer.resblocks",
};

struct QwenVl {
    markers: Markers,
    tower: TowerConfig,
    pooling: PoolingConfig,
    side: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    ensure!(
        config.has("visual"),
        "{} is a first-generation Qwen with no vision tower, which tapetum does not run",
        checkpoint.name()
    );
    checkpoint
        .settings("generation_config.json")?
        .require("chat_format", "chatml".to_owned())?;
    let decoder = read_decoder(config)?;
    let visual = config
        .section("visual")
        .with_defaults(json!({"output_dim": 512}));
    visual.require("output_dim", decoder.block.width)?;
    let tower = read_tower(&visual)?;
    let vision = QwenVl {
        markers: Markers::named("<img></img>", "<imgpad>"),
        pooling: PoolingConfig {
            queries: visual.count_or("n_queries", 256)?,
            inputs: tower.block.width,
            width: decoder.block.width,
            head_size: visual.count_or("resampler_head_size", 128)?,
            has_position_table: true,
        },
        side: visual.count("image_size")?,
        tower,
    };
    let names = TensorNames::new(&[
        ("transformer.", ""),
        ("wte.", "embed_tokens."),
        ("h.", "layers."),
        ("ln_f.", "norm."),
    ]);
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|im_start|>", "<|endoftext|>"],
        template: Some(TEMPLATE),
        ..Family::new(decoder, names, vision)
    })
}

fn read_tower(visual: &Settings) -> Result<TowerConfig> {
    let width = visual.count("width")?;
    let head_count = visual.count("heads")?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let names = BlockNames {
        attention_norm: "ln_1",
        qkv: QkvNames::Grouped("attn.in_proj"),
        out: "attn.out_proj",
        mlp_norm: "ln_2",
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("mlp.c_fc", "mlp.c_proj"),
        width: (width as f64 * visual.get::<f64>("mlp_ratio")?) as usize,
        activation: Activation::Gelu,
        bias: true,
    };
    let norm = NormConfig::layer(1e-6);
    let block = BlockConfig::new(names, width, heads, norm, mlp)?.with_attention_bias(true);
    let pixels = PixelSettings::clip(Filter::Bicubic);
    let patch = visual.count("patch_size")?;
    let layers = visual.count("layers")?;
    Ok(TowerConfig {
        positions: Some(POSITIONS),
        first_norm: Some("ln_pre"),
        ..TowerConfig::new(TOWER_NAMES, pixels, patch, block, layers)
    })
}

fn read_decoder(config: &Settings) -> Result<DecoderConfig> {
    config.require("no_bias", true)?;
    config.require("rotary_pct", 1.0)?;
    let theta: f64 = config.or("rotary_emb_base", 1e4)?;
    // Qwen's `intermediate_size` counts the gate and the up projection together.
    let as_llama = json!({
        "vocab_size": 151936,
        "max_position_embeddings": 8192,
        "rope_theta": theta,
        "rms_norm_eps": config.or("layer_norm_epsilon", 1e-6)?,
        "intermediate_size": config.count_or("intermediate_size", 22016)? / 2,
    });
    let mut decoder = DecoderConfig::llama(&config.clone().without("intermediate_size"), as_llama)?;
    let head_size = decoder.block.heads.size;
    let trained_length = config.count("seq_length")?;
    config.require("kv_channels", head_size)?;
    decoder.block.names = BlockNames {
        attention_norm: "ln_1",
        qkv: QkvNames::Fused("attn.c_attn"),
        out: "attn.c_proj",
        mlp_norm: "ln_2",
    };
    decoder.block.mlp.names = MlpNames::gated("mlp.w2", "mlp.w1", "mlp.c_proj");
    decoder.block.qkv_bias = true;
    if config.or("use_logn_attn", true)? {
        decoder.query_scaling = Some(QueryScaling::LogN { trained_length });
    }
    if config.or("use_dynamic_ntk", true)? {
        decoder.attention_kinds[0].rope.long =
            dynamic_ntk(theta, head_size, trained_length, decoder.context);
    }
    Ok(decoder)
}

/// Each doubling of the prompt past the trained length raises the rotary base.
fn dynamic_ntk(
    theta: f64,
    head_size: usize,
    trained_length: usize,
    context: usize,
) -> Vec<LongFrequencies> {
    let exponent = head_size as f64 / (head_size as f64 - 2.0);
    let mut sets = Vec::new();
    for doublings in 0.. {
        let longer_than = trained_length << doublings;
        if longer_than >= context {
            break;
        }
        let alpha = 2_f64.powi(doublings + 2) - 1.0;
        let raised_theta = theta * alpha.powf(exponent);
        let frequencies = geometric(raised_theta as f32, head_size / 2, 0).collect();
        sets.push(LongFrequencies {
            longer_than,
            frequencies,
        });
    }
    sets
}

impl Vision for QwenVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let resize = Reframe::resize(Size::square(self.side), Filter::Bicubic);
        let tile = layout.tile(Layout::ORIGINAL, resize);
        layout.text("<img>");
        layout.slots(tile, 0..self.pooling.queries);
        layout.text("</img>");
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let visual = loader.at("visual");
        let patches = (self.side / self.tower.patch).pow(2);
        let pooling = Pooling::load(&visual.at("attn_pool"), &visual, self.pooling, patches)?;
        Tower::load(&visual, &self.tower, patches, pooling)
    }
}
