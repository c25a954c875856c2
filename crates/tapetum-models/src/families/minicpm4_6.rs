//! MiniCPM-V 4.6: an overview and slices, whose patches are merged inside SigLIP and again after it, in front of
//! Qwen3.5.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::Activation;
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use super::minicpm::{MAX_SLICE_NUMS, Slicing};
use super::qwen2_vl;
use crate::block::{MlpConfig, MlpNames, NormConfig};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::vision::{
    PatchOrder, PixelSettings, PositionKind, Projection, Projector, ProjectorConfig, ProjectorNorm,
    Tower, TowerConfig, WindowMergerConfig,
};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["minicpmv4_6"],
    options: &[MAX_SLICE_NUMS],
    read,
};

/// Both the window merger and the projector join squares that have this many rows a side.
const MERGE: usize = 2;

const WINDOW_MERGER: &str = "vit_merger";

/// A tile may be this many times as long as a square one, which serves sides in a ratio of up to its square.
const MAX_STRETCH: usize = 64;

struct MiniCpm {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    slicing: Slicing,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let text = config.section("text_config");
    text.require("model_type", "qwen3_5_text".to_owned())?;
    let decoder = DecoderConfig::qwen3_5(&text)?.tied_by(config)?;
    let image = checkpoint.image_settings()?;
    let tower = read_tower(config, &image)?;

    let mut names = TensorNames::new(&[("model.", ""), ("language_model.", "")]).ignoring(["mtp."]);
    if tower.window_merger.is_none() {
        names = names.ignoring([WINDOW_MERGER]);
    }
    let vision = MiniCpm {
        markers: Markers::causal("<|image_pad|>", config.get("image_token_id")?),
        projector: read_projector(config, &tower, decoder.block.width)?,
        slicing: read_slicing(&image, &tower)?,
        tower,
    };
    Ok(Family {
        stop_tokens: qwen2_vl::STOP_TOKENS,
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

fn read_tower(config: &Settings, image: &Settings) -> Result<TowerConfig> {
    const MODE: &str = "downsample_mode";
    let vision = config.section("vision_config");
    let pixels = PixelSettings::symmetric(Filter::Bicubic).read(image)?;
    let mut tower = TowerConfig::siglip(&vision, json!({}), pixels, PositionKind::DividedBuckets)?;
    config.require("drop_vision_last_layer", false)?;
    vision.require("window_kernel_size", [MERGE; 2])?;

    let mode = config.or(MODE, "16x".to_owned())?;
    match mode.as_str() {
        "4x" => tower.order = PatchOrder::merged(MERGE),
        "16x" => {
            let after_layer = config.or("insert_layer_id", 6)?;
            ensure!(
                after_layer < tower.layers,
                "{} is {after_layer}, but the vision tower has only {} layers",
                config.name("insert_layer_id"),
                tower.layers
            );
            tower.order = PatchOrder::merged_twice(MERGE, MERGE);
            tower.window_merger = Some(WindowMergerConfig {
                name: WINDOW_MERGER,
                after_layer,
            });
        }
        _ => return Err(config.unsupported(MODE)),
    }
    let defaults = json!({MODE: "16x", "patch_size": 14});
    let image = image.clone().with_defaults(defaults);
    ensure!(
        image.get::<String>(MODE)? == mode,
        "{} must equal {}, which is {mode:?}",
        image.name(MODE),
        config.name(MODE)
    );
    image.require("patch_size", tower.patch)?;
    Ok(tower)
}

fn read_projector(
    config: &Settings,
    tower: &TowerConfig,
    outputs: usize,
) -> Result<ProjectorConfig> {
    config.require("merge_kernel_size", [MERGE; 2])?;
    config.require("merger_times", 1)?;
    let inputs = MERGE * MERGE * tower.block.width;
    let norm = ProjectorNorm {
        name: "pre_norm",
        width: inputs,
        config: NormConfig::layer(1e-6),
    };
    let mlp = MlpConfig {
        names: MlpNames::plain("linear_1", "linear_2"),
        width: inputs,
        activation: Activation::Gelu,
        bias: true,
    };
    Ok(ProjectorConfig {
        norm: Some(norm),
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    })
}

fn read_slicing(image: &Settings, tower: &TowerConfig) -> Result<Slicing> {
    let side = image.count_or("scale_resolution", 448)?;
    let tokens_along = side.div_ceil(tower.token_side());
    Ok(Slicing {
        side,
        cell_side: tower.token_side(),
        max_cells: tokens_along * MAX_STRETCH.max(2 * tokens_along),
        is_sliced: image.or("slice_mode", true)?,
        max_slices: image.count_or("max_slice_nums", 9)?,
        ties_go_to_more_rows: true,
        numbers_pictures: image.or("use_image_id", true)?,
        filter: tower.pixels.filter,
        fixed_slots: None,
    })
}

impl Vision for MiniCpm {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, index: usize, options: &LayoutOptions) -> Layout {
        self.slicing.layout(size, index, options)
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let tokens = self.slicing.max_cells;
        let patches = tokens * self.tower.order.merge.pow(2);
        let projector = Projector::load(&loader.at("merger.mlp.0"), self.projector, tokens)?;
        Tower::load(&loader.at("vision_tower"), &self.tower, patches, projector)
    }
}
