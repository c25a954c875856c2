//! Mistral's own layout of files, in which `params.json` describes its vision models and its text models alike.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_media::Filter;

use super::merger::MergerConfig;
use super::vision::{MISTRAL_BLOCK, Pixtral, Resizing, RowEnds, read_tower};
use crate::DecoderConfig;
use crate::block::{BlockConfig, MlpNames, NormConfig};
use crate::checkpoint::{Settings, TensorNames};
use crate::families::family::Family;
use crate::families::llava_parts;
use crate::families::markers::Markers;
use crate::vision::PixelSettings;

const FP8_SCALES: [(&str, &str); 2] = [
    (".qscale_weight", ".weight_scale"),
    (".qscale_act", ".input_scale"),
];

const TRAINED_LENGTH: &str = "original_max_position_embeddings";

pub fn read_params(params: &Settings) -> Result<Family> {
    let decoder = read_decoder(params)?;
    let names = TensorNames {
        stem: "consolidated",
        infixes: &FP8_SCALES,
        ..TensorNames::new(&DecoderConfig::META_PREFIXES)
    };
    if !params.has("vision_encoder") {
        return Ok(Family::text(decoder, names));
    }

    let vision = params
        .section("vision_encoder")
        .with_defaults(json!({"hidden_act": "silu", "add_pre_mm_projector_layer_norm": false}));
    let mut tower = read_tower(&vision, PixelSettings::clip(Filter::Bicubic))?;
    use_mistral_layout(&mut tower.block);
    let merger = read_merger(&vision)?;
    let adapter = MlpNames::plain(
        "vision_language_adapter.w_in",
        "vision_language_adapter.w_out",
    );
    let as_llava = Settings::empty("params.json")
        .with_defaults(json!({"multimodal_projector_bias": vision.or("adapter_bias", true)?}));
    let image_size = vision.count_or("image_size", 1024)?;
    let vision = Pixtral {
        markers: Markers::causal("[IMG]", vision.or("image_token_id", 10)?),
        row_ends: Some(RowEnds::default()),
        resizing: Resizing {
            longest_edge: vision.count_or("max_image_size", image_size)?,
            multiple: tower.patch * merger.map_or(1, |merger| merger.side),
            as_mistral_common: true,
        },
        merger,
        projector: llava_parts::projector(
            &as_llava,
            adapter,
            tower.block.width,
            decoder.block.width,
        )?,
        tower,
        tower_name: "vision_encoder",
    };
    Ok(Family::new(decoder, names, vision))
}

fn read_merger(vision: &Settings) -> Result<Option<MergerConfig>> {
    let merges = match vision.or("mm_projector_id", String::new())?.as_str() {
        "" => false,
        "patch_merge" => true,
        _ => return Err(vision.unsupported("mm_projector_id")),
    };
    vision.require("add_pre_mm_projector_layer_norm", merges)?;
    if !merges {
        vision.require("spatial_merge_size", 1)?;
        return Ok(None);
    }
    Ok(Some(MergerConfig {
        side: vision.count_or("spatial_merge_size", 1)?,
        norm_name: "pre_mm_projector_norm",
        norm: NormConfig::rms(1e-5),
        layer_name: "patch_merger.merging_layer",
    }))
}

fn read_decoder(params: &Settings) -> Result<DecoderConfig> {
    // Those are mixtures of experts, and latent attention.
    params.forbid("moe")?;
    params.forbid("kv_lora_rank")?;
    if !params.section("quantization").has("qformat_weight") {
        params.forbid("quantization")?;
    }
    let as_transformers = json!({
        "hidden_size": params.get::<Value>("dim")?,
        "intermediate_size": params.get::<Value>("hidden_dim")?,
        "num_hidden_layers": params.get::<Value>("n_layers")?,
        "num_attention_heads": params.get::<Value>("n_heads")?,
        "num_key_value_heads": params.get::<Value>("n_kv_heads")?,
        "rms_norm_eps": params.get::<Value>("norm_eps")?,
        "tie_word_embeddings": params.or("tied_embeddings", false)?,
        "rope_parameters": rope_parameters(params)?,
        "sliding_window": null,
    });
    let text = params.clone().with_defaults(as_transformers);
    let model_type = if params.has("llama_4_scaling") {
        "ministral3"
    } else {
        "mistral"
    };
    let mut decoder = DecoderConfig::read(&text, model_type)?;
    use_mistral_layout(&mut decoder.block);
    Ok(decoder)
}

/// Spells YaRN and the scaling of queries as `transformers` does.
fn rope_parameters(params: &Settings) -> Result<Value> {
    let mut rope = json!({"rope_type": "default", "rope_theta": params.or("rope_theta", 1e6)?});
    if params.has("yarn") {
        let yarn = params.section("yarn");
        rope["rope_type"] = "yarn".into();
        rope["factor"] = yarn.get::<f64>("factor")?.into();
        rope["beta_fast"] = yarn.or("beta", 32.0)?.into();
        rope["beta_slow"] = yarn.or("alpha", 1.0)?.into();
        rope[TRAINED_LENGTH] = yarn.count(TRAINED_LENGTH)?.into();
        if !yarn.or("apply_scale", true)? {
            rope["attention_factor"] = 1.0.into();
        }
    }
    if params.has("llama_4_scaling") {
        let scaling = params.section("llama_4_scaling");
        let trained_length = scaling.count(TRAINED_LENGTH)?;
        ensure!(
            !params.has("yarn") || rope[TRAINED_LENGTH] == trained_length,
            "{} differs from YaRN's, which tapetum does not implement",
            scaling.name(TRAINED_LENGTH)
        );
        rope[TRAINED_LENGTH] = trained_length.into();
        rope["llama_4_scaling_beta"] = scaling.get::<f64>("beta")?.into();
    }
    Ok(rope)
}

fn use_mistral_layout(block: &mut BlockConfig) {
    block.names = MISTRAL_BLOCK;
    block.mlp.names = MlpNames::META;
    block.adjacent_rotary_pairs = true;
}
