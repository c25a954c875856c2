//! Pixtral, in the layout of `transformers` and in Mistral's own: one token a patch, and a token after each row.

use anyhow::Result;
use serde_json::{Value, json};
use tapetum_kernels::Heads;
use tapetum_media::{Filter, Reframe, Size};

use super::{Family, Markers, Vision, llava};
use crate::block::{BlockConfig, BlockNames, MlpConfig, MlpNames, NormConfig, QkvNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::{Rope, geometric};
use crate::options::LONGEST_EDGE;
use crate::vision::{PixelSettings, Projector, ProjectorConfig, Tower, TowerConfig};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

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
    let (width, heads) = (
        vision.count_or("hidden_size", 1024)?,
        vision.count_or("num_attention_heads", 16)?,
    );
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
    let block = BlockConfig::new(
        names,
        width,
        Heads::new(heads, heads, width / heads),
        NormConfig::rms(1e-5),
        mlp,
    )?;
    // Rows take the even frequencies, and columns the odd ones.
    let frequencies = geometric(
        Rope::axial_theta(vision, block.heads.size)?,
        block.heads.size / 2,
    );
    let rope = Rope::new([0, 1].into_iter().flat_map(|axis| {
        frequencies
            .clone()
            .skip(axis)
            .step_by(2)
            .map(move |frequency| (frequency, axis))
    }));
    let (patch, blocks) = (
        vision.count_or("patch_size", 16)?,
        (
            "transformer.layers",
            vision.count_or("num_hidden_layers", 24)?,
        ),
    );
    Ok(TowerConfig {
        rope: Some(rope),
        first_norm: Some("ln_pre"),
        ..TowerConfig::new(pixels, ("patch_conv", patch), blocks, block)
    })
}

pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let (decoder, image) = (
        DecoderConfig::read(&config.section("text_config"), "mistral")?.tied_by(config)?,
        checkpoint.image_settings()?,
    );
    config.require("vision_feature_select_strategy", "full".to_owned())?;
    let vision = config
        .section("vision_config")
        .with_defaults(json!({"hidden_act": "gelu"}));
    let mut tower = read_tower(&vision, PixelSettings::clip(Filter::Bicubic).read(&image)?)?;
    let names = llava::select_layer(config, &mut tower, llava::tensor_names())?;
    let vision = Pixtral {
        markers: Markers::causal(
            "[IMG]",
            config.or("image_token_index", config.or("image_token_id", 10)?)?,
        ),
        projector: llava::projector(
            config,
            llava::PROJECTOR_NAMES,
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

/// From `params.json`, which also describes Mistral's text models.
pub fn read_params(_: &Checkpoint, params: &Settings) -> Result<Family> {
    ["moe", "yarn", "quantization", "llama_4_scaling"]
        .iter()
        .try_for_each(|key| params.forbid(key))?;
    let renamed = [
        ("hidden_size", "dim"),
        ("intermediate_size", "hidden_dim"),
        ("num_hidden_layers", "n_layers"),
        ("num_attention_heads", "n_heads"),
        ("num_key_value_heads", "n_kv_heads"),
        ("rms_norm_eps", "norm_eps"),
    ];
    let renamed = renamed
        .into_iter()
        .map(|(ours, theirs)| Ok((ours, params.get::<Value>(theirs)?)))
        .collect::<Result<Value>>()?;
    let text = params
        .clone()
        .with_defaults(renamed)
        .with_defaults(json!({"rope_theta": 1e6, "sliding_window": null}));
    let mut decoder = DecoderConfig::read(&text, "mistral")?;
    let respell = |block: &mut BlockConfig| {
        (block.names, block.mlp.names, block.adjacent_rotary_pairs) =
            (MISTRAL_BLOCK, MlpNames::META, true)
    };
    respell(&mut decoder.block);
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
    respell(&mut tower.block);
    let adapter = MlpNames::plain(
        "vision_language_adapter.w_in",
        "vision_language_adapter.w_out",
    );
    let biases = Settings::empty("params.json")
        .with_defaults(json!({"multimodal_projector_bias": vision.or("adapter_bias", true)?}));
    let vision = Pixtral {
        markers: Markers::causal("[IMG]", vision.or("image_token_id", 10)?),
        projector: llava::projector(&biases, adapter, tower.block.width, decoder.block.width)?,
        longest_edge: vision.count_or("max_image_size", vision.count_or("image_size", 1024)?)?,
        tower,
        tower_name: "vision_encoder",
        mistral_pixels: true,
    };
    Ok(Family::new(decoder, names, vision))
}

impl Vision for Pixtral {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let (patch, longest_edge) = (
            self.tower.patch,
            options.limit(options.count(LONGEST_EDGE).unwrap_or(self.longest_edge)),
        );
        let excess = (size.width.max(size.height) as f64 / longest_edge as f64).max(1.0);
        let round = if self.mistral_pixels {
            f64::round_ties_even
        } else {
            f64::floor
        };
        let [columns, rows] = [size.width, size.height].map(|side| {
            (round(side as f64 / excess) as usize)
                .div_ceil(patch)
                .max(1)
        });
        let (mut layout, scaled) = (Layout::new(size), Size::new(columns * patch, rows * patch));
        let tile = match self.mistral_pixels {
            true => layout.unrounded_tile(Layout::ORIGINAL, scaled),
            false => layout.tile(
                Layout::ORIGINAL,
                Reframe::resize(scaled, self.tower.pixels.filter),
            ),
        };
        for row in 1..=rows {
            layout.slots(tile, (row - 1) * columns..row * columns);
            layout.text(if row < rows {
                "[IMG_BREAK]"
            } else {
                "[IMG_END]"
            });
        }
        layout
    }

    fn max_tile_pixels(&self) -> usize {
        self.longest_edge.next_multiple_of(self.tower.patch).pow(2)
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let patches = (self.max_tile_pixels() / self.tower.patch.pow(2)).min(context);
        Tower::load(
            &loader.at(self.tower_name),
            &self.tower,
            patches,
            Projector::load(loader, self.projector, patches)?,
        )
    }
}
