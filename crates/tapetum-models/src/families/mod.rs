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

use anyhow::{Context, Result, bail, ensure};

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

fn supported_model_types() -> Vec<&'static str> {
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
    refuse_adapter(checkpoint)?;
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

/// `transformers` applies an adapter that lies beside the weights, so to run them without it gives another model.
fn refuse_adapter(checkpoint: &Checkpoint) -> Result<()> {
    let mut files = vec!["adapter_config.json"];
    // On the hub, each further name would cost a request, and a file that is found is downloaded.
    if checkpoint.is_folder() {
        files.extend(["adapter_model.safetensors", "adapter_model.bin"]);
    }
    for file in files {
        ensure!(
            checkpoint.file(file)?.is_none(),
            "{} holds a PEFT adapter ({file}), which tapetum does not apply; merge it into its \
             base model with PEFT's merge_and_unload() and save the result to a new folder or, if \
             the weights include it already, give a folder without that file",
            checkpoint.name()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::checkpoint::HubOptions;

    #[test]
    fn a_folder_with_any_file_of_an_adapter_is_refused() -> Result<()> {
        let folder = std::env::temp_dir().join(format!("tapetum-adapter-{}", std::process::id()));
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("config.json"), r#"{"model_type": "llama"}"#)?;
        let checkpoint = Checkpoint::open(&folder.to_string_lossy(), &HubOptions::default())?;
        assert!(read(&checkpoint).is_ok());

        for file in [
            "adapter_config.json",
            "adapter_model.safetensors",
            "adapter_model.bin",
        ] {
            fs::write(folder.join(file), "{}")?;
            let error = read(&checkpoint).err().context("it was not refused")?;
            let message = error.to_string();
            assert!(message.contains(&format!("holds a PEFT adapter ({file})")));
            fs::remove_file(folder.join(file))?;
        }
        Ok(fs::remove_dir_all(folder)?)
    }
}
