//! The first Qwen-VL: one stretched tile, pooled to a fixed number of rows.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Activation, Heads};
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision};
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::geometric;
use crate::vision::{PixelSettings, Pooling, PoolingConfig, PositionKind, Tower, TowerConfig};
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

/// Of the tower's position table, whatever the picture's size.
const TABLE_SIDE: usize = 16;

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
    let (decoder, visual) = (
        read_decoder(config)?,
        config
            .section("visual")
            .with_defaults(json!({"output_dim": 512})),
    );
    visual.require("output_dim", decoder.block.width)?;
    let (width, heads) = (visual.count("width")?, visual.count("heads")?);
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
    let block = BlockConfig::new(
        names,
        width,
        Heads::new(heads, heads, width / heads),
        NormConfig::layer(1e-6),
        mlp,
    )?
    .with_attention_bias(true);
    let (patch, blocks) = (
        ("conv1", visual.count("patch_size")?),
        ("transformer.resblocks", visual.count("layers")?),
    );
    let vision = QwenVl {
        markers: Markers::named("<img></img>", "<imgpad>"),
        tower: TowerConfig {
            positions: Some(("positional_embedding", TABLE_SIDE, PositionKind::Bicubic)),
            first_norm: Some("ln_pre"),
            ..TowerConfig::new(PixelSettings::clip(Filter::Bicubic), patch, blocks, block)
        },
        pooling: PoolingConfig {
            queries: visual.count_or("n_queries", 256)?,
            inputs: width,
            width: decoder.block.width,
            head_size: visual.count_or("resampler_head_size", 128)?,
            has_position_table: true,
        },
        side: visual.count("image_size")?,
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

fn read_decoder(config: &Settings) -> Result<DecoderConfig> {
    config.require("no_bias", true)?;
    config.require("rotary_pct", 1.0)?;
    let theta: f64 = config.or("rotary_emb_base", 1e4)?;
    let as_llama = json!({
        "vocab_size": 151936, "max_position_embeddings": 8192, "rope_theta": theta,
        "rms_norm_eps": config.or("layer_norm_epsilon", 1e-6)?, "intermediate_size": config.count_or("intermediate_size", 22016)? / 2,
    });
    let mut decoder = DecoderConfig::llama(&config.clone().without("intermediate_size"), as_llama)?;
    let (size, trained) = (decoder.block.heads.size, config.count("seq_length")?);
    config.require("kv_channels", size)?;
    decoder.block.names = BlockNames {
        attention_norm: "ln_1",
        qkv: QkvNames::Fused("attn.c_attn"),
        out: "attn.c_proj",
        mlp_norm: "ln_2",
    };
    (decoder.block.mlp.names, decoder.block.qkv_bias) =
        (MlpNames::gated("mlp.w2", "mlp.w1", "mlp.c_proj"), true);
    decoder.log_scaled_after = config.or("use_logn_attn", true)?.then_some(trained);
    if config.or("use_dynamic_ntk", true)? {
        // Each doubling of the prompt past the trained length raises the base.
        let stretch = |doublings: i32| {
            let theta =
                theta * (2_f64.powi(doublings + 2) - 1.0).powf(size as f64 / (size as f64 - 2.0));
            (
                trained << doublings,
                geometric(theta as f32, size / 2)
                    .map(|frequency| (frequency, 0))
                    .collect(),
            )
        };
        decoder.attention_kinds[0].rope.stretched = (0..)
            .map(stretch)
            .take_while(|(length, _)| *length < decoder.context)
            .collect();
    }
    Ok(decoder)
}

impl Vision for QwenVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let tile = layout.tile(
            Layout::ORIGINAL,
            Reframe::resize(Size::square(self.side), Filter::Bicubic),
        );
        layout.text("<img>");
        layout.slots(tile, 0..self.pooling.queries);
        layout.text("</img>");
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let (visual, patches) = (loader.at("visual"), (self.side / self.tower.patch).pow(2));
        Tower::load(
            &visual,
            &self.tower,
            patches,
            Pooling::load(&visual.at("attn_pool"), &visual, self.pooling, patches)?,
        )
    }
}
