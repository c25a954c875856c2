//! The tensor names, projector and choice of layer that models built on LLaVA's plan share.

use anyhow::Result;
use serde_json::json;

use super::common::layers_up_to;
use crate::block::{MlpConfig, MlpNames};
use crate::checkpoint::{Settings, TensorNames};
use crate::vision::{Projection, ProjectorConfig, TowerConfig};

pub const PROJECTOR_NAMES: MlpNames = MlpNames::plain(
    "multi_modal_projector.linear_1",
    "multi_modal_projector.linear_2",
);

/// The published names and the current ones, for every model that is built as LLaVA is.
pub fn tensor_names() -> TensorNames {
    TensorNames::new(&[
        ("model.", ""),
        ("language_model.", ""),
        ("model.", ""),
        ("vision_tower.vision_model.", "vision_tower."),
    ])
}

/// Cuts the tower after the layer whose states are used, and adds the rest to the ignored tensors.
pub fn select_layer(
    config: &Settings,
    tower: &mut TowerConfig,
    names: TensorNames,
) -> Result<TensorNames> {
    let used = layers_up_to(config, "vision_feature_layer", -2, tower.layers)?;
    let unused_layers = tower.keep_layers(used, "vision_tower");
    tower.last_norm = None;
    Ok(names
        .ignoring(unused_layers)
        .ignoring(["vision_tower.post_layernorm.", "vision_tower.head."]))
}

/// Reads the token that fills a picture's slots, under its older name or its current one.
pub fn image_token(config: &Settings, default: u32) -> Result<u32> {
    let current = config.or("image_token_id", default)?;
    config.or("image_token_index", current)
}

pub fn projector(
    config: &Settings,
    names: MlpNames,
    inputs: usize,
    outputs: usize,
) -> Result<ProjectorConfig> {
    let activation = config
        .clone()
        .with_defaults(json!({"projector_hidden_act": "gelu"}))
        .activation("projector_hidden_act")?;
    let mlp = MlpConfig {
        names,
        width: outputs,
        activation,
        bias: config.or("multimodal_projector_bias", true)?,
    };
    Ok(ProjectorConfig {
        norm: None,
        inputs,
        projection: Projection::Mlp(mlp),
        outputs,
    })
}
