//! InternVL2 and NVLM-D: InternViT on the grid of tiles that is nearest to the picture's shape, and on a thumbnail.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::{Activation, Heads};
use tapetum_media::{Filter, Reframe, Size};

use super::common::{aspect_ratio, grids_of, layers_up_to};
use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::block::{
    BlockConfig, BlockNames, HeadNormKind, HeadNorms, MlpConfig, MlpNames, NormConfig, QkvNames,
};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::vision::{
    PatchOrder, PixelSettings, PositionConfig, PositionKind, Projection, Projector,
    ProjectorConfig, ProjectorNorm, Tower, TowerConfig, TowerNames,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions, ProcessorOption};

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

const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "embeddings.patch_embedding",
    blocks: "encoder.layers",
};

const BLOCK_NAMES: BlockNames = BlockNames {
    attention_norm: "norm1",
    qkv: QkvNames::Fused("attn.qkv"),
    out: "attn.proj",
    mlp_norm: "norm2",
};

/// A pixel shuffle merges each square of 2x2 patches.
const PATCHES_PER_TOKEN: usize = 4;

struct InternVl {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    /// A tile's side, in pixels.
    side: usize,
    min_tiles: usize,
    max_tiles: usize,
    /// Whether a picture may have more than one tile.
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
    config.require("use_backbone_lora", 0)?;
    config.require("use_llm_lora", 0)?;

    let decoder = read_decoder(config.section("llm_config"))?;
    let mut tower = read_tower(&config, is_nvlm)?;
    let used_layers = layers_up_to(&config, "select_layer", -1, tower.layers)?;
    let unused_layers = tower.keep_layers(used_layers, "vision_model");
    let mut prefixes = vec![("language_model.", ""), ("model.", "")];
    prefixes.extend(DecoderConfig::META_PREFIXES);
    let names = TensorNames::new(&prefixes).ignoring(unused_layers);

    let slot = if is_nvlm {
        "<|vision_pad|>"
    } else {
        "<IMG_CONTEXT>"
    };
    let vision = InternVl {
        markers: Markers::named("<image>", slot),
        projector: projector(tower.block.width, &decoder.block, is_nvlm),
        side: tower.table_side() * tower.patch,
        min_tiles: config.count_or("min_dynamic_patch", 1)?,
        max_tiles: config.count_or("max_dynamic_patch", 6)?,
        is_dynamic: config.or("dynamic_image_size", false)?,
        has_thumbnail: config.or("use_thumbnail", false)?,
        tower,
        is_nvlm,
    };
    let system = if is_nvlm {
        NVLM_SYSTEM
    } else {
        INTERNVL_SYSTEM
    };
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|end|>", "<|endoftext|>"],
        own_template: Some(template(&config, system)?),
        ..Family::new(decoder, names, vision)
    })
}

/// The architecture decides, because NVLM's Qwen2 says that its model type is Llama.
fn read_decoder(text: Settings) -> Result<DecoderConfig> {
    let architectures: Vec<String> = text.get("architectures")?;
    match architectures.first().map(String::as_str) {
        Some("InternLM2ForCausalLM") => DecoderConfig::internlm2(&text),
        Some("LlamaForCausalLM") => DecoderConfig::llama(&text, json!({})),
        Some("Phi3ForCausalLM") => DecoderConfig::phi3(&text),
        Some("Qwen2ForCausalLM") => DecoderConfig::read(&text.without("model_type"), "qwen2"),
        _ => Err(text.unsupported("architectures")),
    }
}

fn projector(tower_width: usize, decoder: &BlockConfig, is_nvlm: bool) -> ProjectorConfig {
    let inputs = PATCHES_PER_TOKEN * tower_width;
    let norm = ProjectorNorm {
        name: "mlp1.0",
        width: inputs,
        config: NormConfig::layer(1e-5),
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("mlp1.1", "mlp1.3"),
        width: if is_nvlm {
            decoder.mlp.width
        } else {
            decoder.width
        },
        activation: Activation::Gelu,
        bias: !is_nvlm,
    };
    ProjectorConfig {
        norm: Some(norm),
        inputs,
        projection: Projection::Mlp(mlp),
        outputs: decoder.width,
    }
}

/// Writes a template for the turns of the publisher's `chat()`, which has no line break after a turn's end.
fn template(config: &Settings, default_system: &str) -> Result<String> {
    let markers = match config.get::<String>("template")?.as_str() {
        "Hermes-2" | "internlm2-chat" | "chatml" => ["<|im_start|>", "\n", "<|im_end|>"],
        "phi3-chat" => ["<|", "|>\n", "<|end|>"],
        _ => return Err(config.unsupported("template")),
    };
    // A JSON string is also a Jinja string.
    let [open, after_role, close] = markers.map(Value::from);
    let system = Value::from(config.or("system_message", default_system.to_owned())?);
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

fn read_tower(config: &Settings, is_nvlm: bool) -> Result<TowerConfig> {
    let vision = config.section("vision_config").with_defaults(json!({
        "hidden_size": 3200, "intermediate_size": 12800, "num_hidden_layers": 48, "num_attention_heads": 25,
        "image_size": 224, "patch_size": 14, "norm_type": "rms_norm", "layer_norm_eps": 1e-6, "hidden_act": "gelu",
    }));
    let side = vision.count("image_size")?;
    let patch = vision.count("patch_size")?;
    let layers = vision.count("num_hidden_layers")?;
    config.require("force_image_size", side)?;
    ensure!(
        side.is_multiple_of(2 * patch),
        "{} must be an even number of patches",
        vision.name("image_size")
    );
    let block = read_block(&vision, is_nvlm)?;
    let pixels = PixelSettings::imagenet(Filter::Bicubic);
    Ok(TowerConfig {
        order: PatchOrder::merged(2),
        patch_bias: true,
        positions: Some(PositionConfig {
            name: "embeddings.position_embedding",
            side: side / patch,
            kind: PositionKind::Exact,
        }),
        class_token: Some("embeddings.class_embedding"),
        batched_embeddings: true,
        drops_class_row: true,
        ..TowerConfig::new(TOWER_NAMES, pixels, patch, block, layers)
    })
}

fn read_block(vision: &Settings, is_nvlm: bool) -> Result<BlockConfig> {
    let width = vision.count("hidden_size")?;
    let head_count = vision.count("num_attention_heads")?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let epsilon = vision.get("layer_norm_eps")?;
    let norm = match vision.get::<String>("norm_type")?.as_str() {
        "rms_norm" => NormConfig::rms(epsilon),
        "layer_norm" if !is_nvlm => NormConfig::layer(epsilon),
        _ => return Err(vision.unsupported("norm_type")),
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("mlp.fc1", "mlp.fc2"),
        width: vision.count("intermediate_size")?,
        activation: vision.activation("hidden_act")?,
        bias: true,
    };
    let mut block = BlockConfig::new(BLOCK_NAMES, width, heads, norm, mlp)?;
    block.qkv_bias = vision.or("qkv_bias", false)? && !is_nvlm;
    block.out_bias = true;
    block.output_scales = Some(["ls1", "ls2"]);
    if vision.or("qk_normalization", true)? {
        block.head_norms = Some(HeadNorms {
            names: ["attn.q_norm", "attn.k_norm"],
            norm: NormConfig::rms(epsilon),
            kind: HeadNormKind::AllHeads,
        });
    }
    if is_nvlm {
        block.padding_heads = NVLM_PADDING_HEADS;
    }
    Ok(block)
}

impl InternVl {
    fn patches(&self) -> usize {
        (self.side / self.tower.patch).pow(2)
    }

    fn tile_tokens(&self) -> usize {
        self.patches() / PATCHES_PER_TOKEN
    }

    /// Returns the columns and rows of tiles whose shape is nearest to the picture's.
    fn grid(&self, size: Size, options: &LayoutOptions) -> Size {
        let mut best = Size::square(1);
        if !self.is_dynamic {
            return best;
        }
        let asked = options.count(MAX_DYNAMIC_PATCH).unwrap_or(self.max_tiles);
        let max_tiles = options.limit_tiles(asked, self.side);
        let min_tiles = self.min_tiles.min(max_tiles);
        let mut best_gap = f64::INFINITY;
        for grid in (min_tiles..=max_tiles).flat_map(grids_of) {
            let gap = (aspect_ratio(size) - aspect_ratio(grid)).abs();
            // Among equally near shapes, a larger grid wins if the picture has over half of its pixels.
            let fills_half = 2 * size.pixels() > self.side * self.side * grid.pixels();
            if gap < best_gap || (gap == best_gap && fills_half) {
                best = grid;
                best_gap = gap;
            }
        }
        best
    }

    fn add_internvl_pieces(&self, layout: &mut Layout, tiles: &[usize]) {
        layout.text("<img>");
        for &tile in tiles {
            layout.slots(tile, 0..self.tile_tokens());
        }
        layout.text("</img>");
    }

    /// NVLM tags each tile, and calls the last one the thumbnail even where it is the only one.
    fn add_nvlm_pieces(&self, layout: &mut Layout, tiles: &[usize]) {
        layout.text("<Image>");
        for (&tile, number) in tiles.iter().zip(1..) {
            if number == tiles.len() {
                layout.text("<tile_global_thumbnail>");
            } else {
                layout.text(format!("<tile_{number}>"));
            }
            layout.slots(tile, 0..self.tile_tokens());
        }
        layout.text("</Image>");
    }
}

impl Vision for InternVl {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let grid = self.grid(size, options);
        let scaled = Size::new(grid.width * self.side, grid.height * self.side);
        let square = Size::square(self.side);

        let mut layout = Layout::new(size);
        let canvas = layout.step(Layout::ORIGINAL, Reframe::resize(scaled, Filter::Bicubic));
        let mut tiles = layout.cut_evenly(canvas, square);
        if self.has_thumbnail && tiles.len() > 1 {
            tiles.push(layout.tile(Layout::ORIGINAL, Reframe::resize(square, Filter::Bicubic)));
        }
        if self.is_nvlm {
            self.add_nvlm_pieces(&mut layout, &tiles);
        } else {
            self.add_internvl_pieces(&mut layout, &tiles);
        }
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.tile_tokens())?;
        let tower = loader.at("vision_model");
        Tower::load(&tower, &self.tower, self.patches(), projector)
    }
}
