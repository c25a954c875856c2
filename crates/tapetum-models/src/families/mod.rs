//! The registry of model families.

mod chameleon;
mod common;
mod deepseek_vl;
mod family;
mod gemma3;
mod gemma4;
mod gemma4_grid;
mod gemma4_video;
mod glm_ocr;
mod idefics;
mod idefics2;
mod idefics3;
mod idefics3_parts;
mod internvl;
mod lfm2_vl;
mod llava;
mod llava_parts;
mod markers;
mod minicpm;
mod minicpm4_6;
mod mistral3;
mod paddleocr_vl;
mod phi3;
mod pixtral;
mod qwen2_vl;
mod qwen3_5;
mod qwen_rerankers;
mod qwen_video;
mod qwen_vl;
mod smolvlm_video;
mod text;
mod xcomposer;

use anyhow::{Context, Result, bail};

use self::family::Registration;
pub use self::family::{Family, Vision};
pub(crate) use self::markers::Slot;
pub use self::markers::{Attachment, Markers};
use crate::checkpoint::{Checkpoint, Settings};
use crate::options::{ProcessorOption, SHARED_OPTIONS};

const REGISTRY: &[Registration] = &[
    chameleon::REGISTRATION,
    deepseek_vl::REGISTRATION,
    gemma3::REGISTRATION,
    gemma4::REGISTRATION,
    glm_ocr::REGISTRATION,
    idefics::REGISTRATION,
    idefics2::REGISTRATION,
    idefics3::REGISTRATION,
    internvl::REGISTRATION,
    lfm2_vl::REGISTRATION,
    llava::REGISTRATION,
    minicpm::REGISTRATION,
    minicpm4_6::REGISTRATION,
    mistral3::REGISTRATION,
    paddleocr_vl::REGISTRATION,
    phi3::REGISTRATION,
    qwen2_vl::REGISTRATION,
    qwen3_5::REGISTRATION,
    qwen_vl::REGISTRATION,
    text::REGISTRATION,
    xcomposer::REGISTRATION,
];

/// Every option that some family reads, each once.
pub fn processor_options() -> Vec<ProcessorOption> {
    let mut options = SHARED_OPTIONS.to_vec();
    for option in REGISTRY.iter().flat_map(|family| family.options) {
        if !options.contains(option) {
            options.push(*option);
        }
    }
    options
}

pub fn supported_model_types() -> Vec<&'static str> {
    let mut model_types = Vec::new();
    for family in REGISTRY {
        model_types.extend(family.model_types);
    }
    model_types.sort_by_key(|name: &&str| name.to_lowercase());
    model_types
}

/// Returns the checkpoint's family, and the settings file that named it.
pub fn read(checkpoint: &Checkpoint) -> Result<(Family, Settings)> {
    let config = checkpoint.optional_settings("config.json")?;
    let Some(config) = config else {
        let params = checkpoint.optional_settings("params.json")?;
        let params = params.with_context(|| {
            format!(
                "found no config.json in {}; check the model's name",
                checkpoint.describe()
            )
        })?;
        return Ok((pixtral::read_params(&params)?, params));
    };
    let model_type: String = config.or("model_type", "unnamed".to_owned())?;
    let registration = REGISTRY
        .iter()
        .find(|family| family.model_types.contains(&model_type.as_str()));
    let Some(registration) = registration else {
        let mut architectures: Vec<String> = config.or("architectures", Vec::new())?;
        let architecture = architectures.pop().unwrap_or(model_type.clone());
        bail!(
            "{} is a {architecture} (model type {model_type:?}), which tapetum does not run; it runs {}",
            checkpoint.name(),
            supported_model_types().join(", ")
        );
    };
    let family = (registration.read)(checkpoint, &config)?;
    Ok((family, config))
}
