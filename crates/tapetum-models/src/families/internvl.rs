//! InternVL2 and NVLM-D: InternViT on the grid of tiles that is nearest to the picture's shape, and on a thumbnail.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::{Activation, Heads};
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Registration, Vision};
use crate::block::{
    BlockConfig, BlockNames, HeadNorms, MlpConfig, MlpNames, NormConfig, NormReach, QkvNames,
};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::ProcessorOption;
use crate::vision::{
    PatchOrder, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, Tower,
    TowerConfig,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["internvl_chat", "NVLM_D"],
    options: &[MAX_DYNAMIC_PATCH],
    read,
};

const MAX_DYNAMIC_PATCH: ProcessorOption = ProcessorOption::tiles("max_dynamic_patch");

const INTERNVL_SYSTEM: &str = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。";
const NVLM_SYSTEM: &str = "Answer the questions.";
/// NVLM's tower was trained on eight cards, and has empty heads so that they divide evenly.
const NVLM_PADDING_HEADS: usize = 7;

struct InternVl {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    side: usize,
    /// The fewest and the most in a grid.
    tiles: [usize; 2],
    is_dynamic: bool,
    has_thumbnail: bool,
    is_nvlm: bool,
}

fn read(_: &Checkpoint, config: &Settings) -> Result<Family> {
    let config = config
        .clone()
        .with_defaults(json!({"ps_version": "v1", "template": "none"}));
    let is_nvlm = config.get::<String>("model_type")? == "NVLM_D";
    config.require("downsample_ratio", 0.5)?;
    config.require("ps_version", "v2".to_owned())?;
    config.require("pad2square", false)?;
    ["use_backbone_lora", "use_llm_lora"]
        .iter()
        .try_for_each(|key| config.require(key, 0))?;

    // NVLM's says that its model type is Llama.
    let text = config.section("llm_config");
    let decoder = match text
        .get::<Vec<String>>("architectures")?
        .first()
        .map_or("", String::as_str)
    {
        "InternLM2ForCausalLM" => DecoderConfig::internlm2(&text),
        "LlamaForCausalLM" => DecoderConfig::llama(&text, json!({})),
        "Phi3ForCausalLM" => DecoderConfig::phi3(&text),
        "Qwen2ForCausalLM" => DecoderConfig::read(&text.without("model_type"), "qwen2"),
        _ => Err(text.unsupported("architectures")),
    }?;
    let (tower, side, stored_layers) = read_tower(&config, is_nvlm)?;
    let (inputs, outputs) = (4 * tower.block.width, decoder.block.width);
    let mlp = MlpConfig {
        names: MlpNames::plain("mlp1.1", "mlp1.3"),
        width: if is_nvlm {
            decoder.block.mlp.width
        } else {
            outputs
        },
        activation: Activation::Gelu,
        bias: !is_nvlm,
    };
    let prefixes = [
        &[("language_model.", ""), ("model.", "")][..],
        &DecoderConfig::META_PREFIXES,
    ]
    .concat();
    let unused = (tower.windowed.len()..stored_layers)
        .map(|layer| format!("vision_model.encoder.layers.{layer}."));
    let vision = InternVl {
        markers: Markers::named(
            "<image>",
            if is_nvlm {
                "<|vision_pad|>"
            } else {
                "<IMG_CONTEXT>"
            },
        ),
        projector: ProjectorConfig {
            norm: Some(("mlp1.0", inputs, NormConfig::layer(1e-5))),
            inputs,
            projection: Projection::Mlp(mlp),
            outputs,
        },
        tiles: [
            config.count_or("min_dynamic_patch", 1)?,
            config.count_or("max_dynamic_patch", 6)?,
        ],
        is_dynamic: config.or("dynamic_image_size", false)?,
        has_thumbnail: config.or("use_thumbnail", false)?,
        tower,
        side,
        is_nvlm,
    };
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|end|>", "<|endoftext|>"],
        own_template: Some(template(
            &config,
            if is_nvlm {
                NVLM_SYSTEM
            } else {
                INTERNVL_SYSTEM
            },
        )?),
        ..Family::new(
            decoder,
            TensorNames::new(&prefixes).ignoring(unused),
            vision,
        )
    })
}

/// The turns of the publisher's `chat()`, which has no line break after a turn's end.
fn template(config: &Settings, system: &str) -> Result<String> {
    let [open, after_role, close] = match config.get::<String>("template")?.as_str() {
        "Hermes-2" | "internlm2-chat" | "chatml" => ["<|im_start|>", "\n", "<|im_end|>"],
        "phi3-chat" => ["<|", "|>\n", "<|end|>"],
        _ => return Err(config.unsupported("template")),
    }
    .map(Value::from);
    let system = Value::from(config.or("system_message", system.to_owned())?);
    let turn = |role: &str, content: &str| {
        format!("{{{{ {open} + {role} + {after_role} + {content} + {close} }}}}")
    };
    Ok(format!(
        "{{% if messages[0].role != 'system' %}}{}{{% endif %}}{{% for turn in messages %}}{}{{% endfor %}}\
         {{% if add_generation_prompt %}}{{{{ {open} + 'assistant' + {after_role} }}}}{{% endif %}}",
        turn("'system'", &system.to_string()),
        turn("turn.role", "turn.content"),
    ))
}

/// Also returns a tile's side, and the number of layers that are stored.
fn read_tower(config: &Settings, is_nvlm: bool) -> Result<(TowerConfig, usize, usize)> {
    let vision = config.section("vision_config").with_defaults(json!({
        "hidden_size": 3200, "intermediate_size": 12800, "num_hidden_layers": 48, "num_attention_heads": 25,
        "image_size": 224, "patch_size": 14, "norm_type": "rms_norm", "layer_norm_eps": 1e-6, "hidden_act": "gelu",
    }));
    let (side, patch, layers) = (
        vision.count("image_size")?,
        vision.count("patch_size")?,
        vision.count("num_hidden_layers")?,
    );
    config.require("force_image_size", side)?;
    ensure!(
        side.is_multiple_of(2 * patch),
        "{} must be an even number of patches",
        vision.name("image_size")
    );
    let (width, heads, epsilon) = (
        vision.count("hidden_size")?,
        vision.count("num_attention_heads")?,
        vision.get("layer_norm_eps")?,
    );
    let norm = match vision.get::<String>("norm_type")?.as_str() {
        "rms_norm" => NormConfig::rms(epsilon),
        "layer_norm" if !is_nvlm => NormConfig::layer(epsilon),
        _ => return Err(vision.unsupported("norm_type")),
    };
    let names = BlockNames {
        attention_norm: "norm1",
        qkv: QkvNames::Fused("attn.qkv"),
        out: "attn.proj",
        mlp_norm: "norm2",
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("mlp.fc1", "mlp.fc2"),
        width: vision.count("intermediate_size")?,
        activation: vision.activation("hidden_act")?,
        bias: true,
    };
    let head_norms = HeadNorms {
        names: ["attn.q_norm", "attn.k_norm"],
        norm: NormConfig::rms(epsilon),
        reach: NormReach::AllHeads,
    };
    let block = BlockConfig {
        qkv_bias: vision.or("qkv_bias", false)? && !is_nvlm,
        out_bias: true,
        head_norms: vision.or("qk_normalization", true)?.then_some(head_norms),
        output_scales: Some(["ls1", "ls2"]),
        padding_heads: if is_nvlm { NVLM_PADDING_HEADS } else { 0 },
        ..BlockConfig::new(
            names,
            width,
            Heads::new(heads, heads, width / heads),
            norm,
            mlp,
        )?
    };
    let run = super::layers_up_to(config, "select_layer", -1, layers)?;
    let tower = TowerConfig {
        order: PatchOrder::merged(2),
        patch_bias: true,
        positions: Some((
            "embeddings.position_embedding",
            side / patch,
            PositionKind::Exact,
        )),
        class_token: Some("embeddings.class_embedding"),
        batched_embeddings: true,
        drops_class_row: true,
        ..TowerConfig::new(
            PixelSettings::imagenet(Filter::Bicubic),
            ("embeddings.patch_embedding", patch),
            ("encoder.layers", run),
            block,
        )
    };
    Ok((tower, side, layers))
}

impl InternVl {
    fn patches(&self) -> usize {
        (self.side / self.tower.patch).pow(2)
    }

    /// Among equally near shapes, a larger grid wins if the picture has half of its pixels.
    fn grid(&self, size: Size, options: &LayoutOptions) -> Size {
        let most = if self.is_dynamic {
            options.limit_tiles(
                options.count(MAX_DYNAMIC_PATCH).unwrap_or(self.tiles[1]),
                self.side,
            )
        } else {
            1
        };
        let (mut best, mut least_gap) = (Size::square(1), f64::INFINITY);
        for grid in (self.tiles[0].min(most)..=most).flat_map(super::grids_of) {
            let gap = (size.width as f64 / size.height as f64
                - grid.width as f64 / grid.height as f64)
                .abs();
            if gap < least_gap
                || gap == least_gap && 2 * size.pixels() > self.side * self.side * grid.pixels()
            {
                (best, least_gap) = (grid, gap);
            }
        }
        best
    }
}

impl Vision for InternVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let (grid, square, mut layout) = (
            self.grid(size, options),
            Size::square(self.side),
            Layout::new(size),
        );
        let canvas = layout.step(
            Layout::ORIGINAL,
            Reframe::resize(
                Size::new(grid.width * self.side, grid.height * self.side),
                Filter::Bicubic,
            ),
        );
        let mut tiles = layout.cut_evenly(canvas, square);
        if self.has_thumbnail && tiles.len() > 1 {
            tiles.push(layout.tile(Layout::ORIGINAL, Reframe::resize(square, Filter::Bicubic)));
        }
        layout.text(if self.is_nvlm { "<Image>" } else { "<img>" });
        for (&tile, number) in tiles.iter().zip(1..) {
            if self.is_nvlm {
                layout.text(if number == tiles.len() {
                    "<tile_global_thumbnail>".to_owned()
                } else {
                    format!("<tile_{number}>")
                });
            }
            layout.slots(tile, 0..self.patches() / 4);
        }
        layout.text(if self.is_nvlm { "</Image>" } else { "</img>" });
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.patches() / 4)?;
        Tower::load(
            &loader.at("vision_model"),
            &self.tower,
            self.patches(),
            projector,
        )
    }
}
