//! InternVL and NVLM-D as their publishers lay them out, with the prompt of their `chat()`.

use anyhow::Result;
use serde_json::{Value, json};
use tapetum_kernels::Activation;
use tapetum_media::Filter;

use super::vision::{self, EmbeddingNames, InternVl};
use crate::block::{
    BlockConfig, BlockNames, HeadNormKind, HeadNorms, MlpConfig, MlpNames, NormConfig, QkvNames,
};
use crate::checkpoint::{Settings, TensorNames};
use crate::families::common::layers_up_to;
use crate::families::family::Family;
use crate::families::markers::Markers;
use crate::vision::{PixelSettings, ProjectorConfig, TowerConfig, TowerNames};
use crate::{DecoderConfig, ProcessorOption};

pub const MAX_DYNAMIC_PATCH: ProcessorOption = ProcessorOption::tiles("max_dynamic_patch");

const INTERNVL2_SYSTEM: &str = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。";
/// InternVL 3 and 3.5 keep 2.5's template.
const INTERNVL2_5_SYSTEM: &str = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。";
const NVLM_SYSTEM: &str = "Answer the questions.";
/// NVLM's tower was trained on eight cards, and has empty heads so that they divide evenly.
const NVLM_PADDING_HEADS: usize = 7;

const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "embeddings.patch_embedding",
    blocks: "encoder.layers",
};

const EMBEDDING_NAMES: EmbeddingNames = EmbeddingNames {
    positions: "embeddings.position_embedding",
    class_token: "embeddings.class_embedding",
};

const BLOCK_NAMES: BlockNames = BlockNames {
    attention_norm: "norm1",
    qkv: QkvNames::Fused("attn.qkv"),
    out: "attn.proj",
    mlp_norm: "norm2",
};

pub fn read(config: &Settings) -> Result<Family> {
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
        tiles_option: MAX_DYNAMIC_PATCH,
        is_dynamic: config.or("dynamic_image_size", false)?,
        has_thumbnail: config.or("use_thumbnail", false)?,
        tower,
        tower_name: "vision_model",
        is_nvlm,
    };
    Ok(Family {
        stop_tokens: &["<|im_end|>", "<|end|>", "<|endoftext|>"],
        own_template: Some(template(&config, is_nvlm)?),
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
        Some("Qwen3ForCausalLM") => DecoderConfig::read(&text.without("model_type"), "qwen3"),
        Some("Qwen3MoeForCausalLM") => {
            DecoderConfig::read(&text.without("model_type"), "qwen3_moe")
        }
        _ => Err(text.unsupported("architectures")),
    }
}

fn projector(tower_width: usize, decoder: &BlockConfig, is_nvlm: bool) -> ProjectorConfig {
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
    vision::projector("mlp1.0", mlp, tower_width, decoder.width)
}

/// Writes a template for the turns of the publisher's `chat()`. Before 2.5, no line break follows a turn's end.
fn template(config: &Settings, is_nvlm: bool) -> Result<String> {
    let name: String = config.get("template")?;
    let markers = match name.as_str() {
        "Hermes-2" | "internlm2-chat" | "chatml" => ["<|im_start|>", "\n", "<|im_end|>"],
        "phi3-chat" => ["<|", "|>\n", "<|end|>"],
        "internvl2_5" => ["<|im_start|>", "\n", "<|im_end|>\n"],
        _ => return Err(config.unsupported("template")),
    };
    let default_system = match name.as_str() {
        _ if is_nvlm => NVLM_SYSTEM,
        "internvl2_5" => INTERNVL2_5_SYSTEM,
        _ => INTERNVL2_SYSTEM,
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
    let block = read_block(&vision, is_nvlm)?;
    let pixels = PixelSettings::imagenet(Filter::Bicubic);
    let tower = TowerConfig::new(TOWER_NAMES, pixels, patch, block, layers);
    vision::with_embeddings(tower, EMBEDDING_NAMES, side, &vision)
}

fn read_block(vision: &Settings, is_nvlm: bool) -> Result<BlockConfig> {
    if is_nvlm {
        vision.require("norm_type", "rms_norm".to_owned())?;
    }
    let mut block = vision::read_block(vision, BLOCK_NAMES)?;
    block.qkv_bias = vision.or("qkv_bias", false)? && !is_nvlm;
    block.output_scales = Some(["ls1", "ls2"]);
    if vision.or("qk_normalization", true)? {
        block.head_norms = Some(HeadNorms {
            names: ["attn.q_norm", "attn.k_norm"],
            norm: NormConfig::rms(vision.get("layer_norm_eps")?),
            kind: HeadNormKind::AllHeads,
        });
    }
    if is_nvlm {
        block.padding_heads = NVLM_PADDING_HEADS;
    }
    Ok(block)
}
