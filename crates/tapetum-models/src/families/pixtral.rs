//! Pixtral, in the layout of `transformers` and in Mistral's own: one token a patch, and a token after each row.

use anyhow::Result;
use serde_json::{Value, json};
use tapetum_kernels::Heads;
use tapetum_media::{Filter, Reframe, Size};

use super::common::longer_side;
use super::family::{Family, Vision};
use super::llava_parts::{self, PROJECTOR_NAMES};
use super::markers::Markers;
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::LONGEST_EDGE;
use crate::rope::{Rope, geometric};
use crate::vision::{PixelSettings, Projector, ProjectorConfig, Tower, TowerConfig, TowerNames};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

const TOWER_NAMES: TowerNames = TowerNames {
    patch_embedding: "patch_conv",
    blocks: "transformer.layers",
};

const MISTRAL_BLOCK: BlockNames = BlockNames {
    attention_norm: "attention_norm",
    qkv: QkvNames::Separate(["attention.wq", "attention.wk", "attention.wv"]),
    out: "attention.wo",
    mlp_norm: "ffn_norm",
};

struct Pixtral {
    markers: Markers,
    tower: TowerConfig,
    tower_name: &'static str,
    projector: ProjectorConfig,
    longest_edge: usize,
    /// Whether pictures are prepared as `mistral-common` does it, which differs from `transformers`.
    mistral_pixels: bool,
}

fn read_tower(vision: &Settings, pixels: PixelSettings) -> Result<TowerConfig> {
    let width = vision.count_or("hidden_size", 1024)?;
    let head_count = vision.count_or("num_attention_heads", 16)?;
    let heads = Heads::new(head_count, head_count, width / head_count);
    let qkv = QkvNames::Separate(["attention.q_proj", "attention.k_proj", "attention.v_proj"]);
    let mlp = MlpConfig {
        names: MlpNames::gated(
            "feed_forward.gate_proj",
            "feed_forward.up_proj",
            "feed_forward.down_proj",
        ),
        width: vision.count_or("intermediate_size", 4096)?,
        activation: vision.activation("hidden_act")?,
        bias: false,
    };
    let names = BlockNames {
        qkv,
        out: "attention.o_proj",
        ..MISTRAL_BLOCK
    };
    let block = BlockConfig::new(names, width, heads, NormConfig::rms(1e-5), mlp)?;
    // A patch's row takes the even frequencies, and its column the odd ones.
    let theta = Rope::axial_theta(vision, heads.size)?;
    let for_rows = geometric(theta, heads.size / 2, 0).step_by(2);
    let for_columns = geometric(theta, heads.size / 2, 1).skip(1).step_by(2);
    let patch = vision.count_or("patch_size", 16)?;
    let layers = vision.count_or("num_hidden_layers", 24)?;
    Ok(TowerConfig {
        rope: Some(Rope::new(for_rows.chain(for_columns))),
        first_norm: Some("ln_pre"),
        ..TowerConfig::new(TOWER_NAMES, pixels, patch, block, layers)
    })
}

/// Reads the layout of `transformers`, whose model type is LLaVA's.
pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder =
        DecoderConfig::read(&config.section("text_config"), "mistral")?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    config.require("vision_feature_select_strategy", "full".to_owned())?;
    let vision = config
        .section("vision_config")
        .with_defaults(json!({"hidden_act": "gelu"}));
    let pixels = PixelSettings::clip(Filter::Bicubic).read(&image)?;
    let mut tower = read_tower(&vision, pixels)?;
    let names = llava_parts::select_layer(config, &mut tower, llava_parts::tensor_names())?;
    let vision = Pixtral {
        markers: Markers::causal("[IMG]", llava_parts::image_token(config, 10)?),
        projector: llava_parts::projector(
            config,
            PROJECTOR_NAMES,
            tower.block.width,
            decoder.block.width,
        )?,
        longest_edge: image.section("size").count_or("longest_edge", 1024)?,
        tower,
        tower_name: "vision_tower",
        mistral_pixels: false,
    };
    Ok(Family {
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

/// Reads Mistral's own layout from `params.json`, which also describes its text models.
pub fn read_params(params: &Settings) -> Result<Family> {
    let decoder = read_params_decoder(params)?;
    let names = TensorNames {
        stem: "consolidated",
        ..TensorNames::new(&DecoderConfig::META_PREFIXES)
    };
    if !params.has("vision_encoder") {
        return Ok(Family::text(decoder, names));
    }

    let vision = params
        .section("vision_encoder")
        .with_defaults(json!({"hidden_act": "silu"}));
    vision.require("spatial_merge_size", 1)?;
    let mut tower = read_tower(&vision, PixelSettings::clip(Filter::Bicubic))?;
    use_mistral_layout(&mut tower.block);
    let adapter = MlpNames::plain(
        "vision_language_adapter.w_in",
        "vision_language_adapter.w_out",
    );
    let as_llava = Settings::empty("params.json")
        .with_defaults(json!({"multimodal_projector_bias": vision.or("adapter_bias", true)?}));
    let image_size = vision.count_or("image_size", 1024)?;
    let vision = Pixtral {
        markers: Markers::causal("[IMG]", vision.or("image_token_id", 10)?),
        projector: llava_parts::projector(
            &as_llava,
            adapter,
            tower.block.width,
            decoder.block.width,
        )?,
        longest_edge: vision.count_or("max_image_size", image_size)?,
        tower,
        tower_name: "vision_encoder",
        mistral_pixels: true,
    };
    Ok(Family::new(decoder, names, vision))
}

fn read_params_decoder(params: &Settings) -> Result<DecoderConfig> {
    for key in ["moe", "yarn", "quantization", "llama_4_scaling"] {
        params.forbid(key)?;
    }
    let as_transformers = json!({
        "hidden_size": params.get::<Value>("dim")?,
        "intermediate_size": params.get::<Value>("hidden_dim")?,
        "num_hidden_layers": params.get::<Value>("n_layers")?,
        "num_attention_heads": params.get::<Value>("n_heads")?,
        "num_key_value_heads": params.get::<Value>("n_kv_heads")?,
        "rms_norm_eps": params.get::<Value>("norm_eps")?,
        "rope_theta": 1e6,
        "sliding_window": null,
    });
    let text = params.clone().with_defaults(as_transformers);
    let mut decoder = DecoderConfig::read(&text, "mistral")?;
    use_mistral_layout(&mut decoder.block);
    Ok(decoder)
}

fn use_mistral_layout(block: &mut BlockConfig) {
    block.names = MISTRAL_BLOCK;
    block.mlp.names = MlpNames::META;
    block.adjacent_rotary_pairs = true;
}

impl Vision for Pixtral {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let patch = self.tower.patch;
        let asked = options.count(LONGEST_EDGE).unwrap_or(self.longest_edge);
        let shrink = (longer_side(size) as f64 / options.limit(asked) as f64).max(1.0);
        let patches_along = |side: usize| {
            let scaled = side as f64 / shrink;
            let pixels = if self.mistral_pixels {
                scaled.round_ties_even()
            } else {
                scaled.floor()
            };
            (pixels as usize).div_ceil(patch).max(1)
        };
        let columns = patches_along(size.width);
        let rows = patches_along(size.height);
        let scaled = Size::new(columns * patch, rows * patch);

        let mut layout = Layout::new(size);
        let tile = if self.mistral_pixels {
            layout.unrounded_tile(Layout::ORIGINAL, scaled)
        } else {
            let resize = Reframe::resize(scaled, self.tower.pixels.filter);
            layout.tile(Layout::ORIGINAL, resize)
        };
        for row in 0..rows {
            layout.slots(tile, row * columns..(row + 1) * columns);
            let is_last = row + 1 == rows;
            layout.text(if is_last { "[IMG_END]" } else { "[IMG_BREAK]" });
        }
        layout
    }

    fn max_tile_pixels(&self) -> usize {
        self.longest_edge.next_multiple_of(self.tower.patch).pow(2)
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let patches = (self.max_tile_pixels() / self.tower.patch.pow(2)).min(context);
        let projector = Projector::load(loader, self.projector, patches)?;
        Tower::load(&loader.at(self.tower_name), &self.tower, patches, projector)
    }
}
