//! The model families, and what one has to provide.

mod chameleon;
mod deepseek_vl;
mod gemma3;
mod idefics;
mod idefics2;
mod idefics3;
mod internvl;
mod llava;
mod markers;
mod minicpm;
mod phi3;
mod pixtral;
mod qwen2_vl;
mod qwen_vl;
mod text;
mod xcomposer;

use anyhow::{Context, Result, bail, ensure};
use tapetum_media::Size;

pub(crate) use self::markers::Slot;
pub use self::markers::{Attachment, Markers};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::options::{ProcessorOption, SHARED_OPTIONS};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

/// What a family tells the registry about itself.
pub(crate) struct Registration {
    /// The values of `model_type` in `config.json` that it reads.
    model_types: &'static [&'static str],
    /// The keys of `mm_processor_kwargs` that its layout reads, besides the shared ones.
    options: &'static [ProcessorOption],
    read: fn(&Checkpoint, &Settings) -> Result<Family>,
}

const REGISTRY: &[Registration] = &[
    chameleon::REGISTRATION,
    deepseek_vl::REGISTRATION,
    gemma3::REGISTRATION,
    idefics::REGISTRATION,
    idefics2::REGISTRATION,
    idefics3::REGISTRATION,
    internvl::REGISTRATION,
    llava::REGISTRATION,
    minicpm::REGISTRATION,
    phi3::REGISTRATION,
    qwen2_vl::REGISTRATION,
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

/// The family, and the settings file that named it.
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
        return Ok((pixtral::read_params(checkpoint, &params)?, params));
    };
    let model_type: String = config.or("model_type", "unnamed".to_owned())?;
    let registration = REGISTRY
        .iter()
        .find(|family| family.model_types.contains(&model_type.as_str()));
    let Some(registration) = registration else {
        let architecture = config
            .or::<Vec<String>>("architectures", Vec::new())?
            .pop()
            .unwrap_or(model_type.clone());
        bail!(
            "{} is a {architecture} (model type {model_type:?}), which tapetum does not run; it runs {}",
            checkpoint.name(),
            supported_model_types().join(", ")
        );
    };
    Ok(((registration.read)(checkpoint, &config)?, config))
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

pub struct Family {
    pub decoder: DecoderConfig,
    pub names: TensorNames,
    pub vision: Option<Box<dyn Vision>>,
    /// Tokens that end a turn, whether or not the checkpoint lists them as ends.
    pub stop_tokens: &'static [&'static str],
    /// A chat template, for checkpoints that have none.
    pub template: Option<&'static str>,
    /// One that comes before the checkpoint's, which is that of the text model.
    pub own_template: Option<String>,
    /// Whether the models write calls in `<tool_call>` tags, even where their files do not show it.
    pub calls_in_tags: bool,
    /// Whether the processor writes the BOS token into the text, so that SentencePiece adds no space after it.
    pub writes_bos: bool,
    /// Whether `transformers` rebuilds the tokenizer's pipeline from `tokenizer_class` for this family.
    pub obeys_tokenizer_class: bool,
}

impl Family {
    pub fn text(decoder: DecoderConfig, names: TensorNames) -> Self {
        Self {
            decoder,
            names,
            vision: None,
            stop_tokens: &[],
            template: None,
            own_template: None,
            calls_in_tags: false,
            writes_bos: false,
            obeys_tokenizer_class: true,
        }
    }

    pub fn new(decoder: DecoderConfig, names: TensorNames, vision: impl Vision + 'static) -> Self {
        Self {
            vision: Some(Box::new(vision)),
            ..Self::text(decoder, names)
        }
    }
}

/// How many of a tower's `stored` layers run, if `key` indexes its states: the embeddings, then each layer's output.
fn layers_up_to(settings: &Settings, key: &str, default: i64, stored: usize) -> Result<usize> {
    let index = settings
        .or(key, default)
        .map_err(|_| settings.unsupported(key))?;
    let count = usize::try_from(if index < 0 {
        stored as i64 + 1 + index
    } else {
        index
    });
    count
        .ok()
        .filter(|&count| count <= stored)
        .ok_or_else(|| settings.unsupported(key))
}

/// Every grid of `tiles` tiles, the narrowest first.
fn grids_of(tiles: usize) -> impl Iterator<Item = Size> {
    (1..=tiles)
        .filter(move |&columns| tiles.is_multiple_of(columns))
        .map(move |columns| Size::new(columns, tiles / columns))
}

/// A family's way with pictures.
pub trait Vision: Send + Sync {
    fn markers(&self) -> &Markers;

    /// A pure function, defined for every size from 1x1 up. `index` is the picture's place in its prompt, from 0.
    fn layout(&self, size: Size, index: usize, options: &LayoutOptions) -> Layout;

    /// A last pass over the text of a whole prompt, once every layout's pieces are in it.
    fn tidy(&self, prompt: String) -> String {
        prompt
    }

    /// The workspace holds no larger tile, though a request's own size settings may ask for one.
    fn max_tile_pixels(&self) -> usize {
        usize::MAX
    }

    /// No picture will have more than `context` slots.
    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>>;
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
