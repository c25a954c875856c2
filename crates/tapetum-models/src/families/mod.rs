//! The model families, and what one has to provide.

mod idefics3;

use anyhow::{Result, bail};
use tapetum_media::Size;

use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

type Reader = fn(&Checkpoint, &Settings) -> Result<Family>;

/// By `model_type`.
const REGISTRY: &[(&str, Reader)] = &[("idefics3", idefics3::read), ("smolvlm", idefics3::read)];

pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let model_type: String = config.or("model_type", "unnamed".to_owned())?;
    let Some((_, read)) = REGISTRY.iter().find(|(name, _)| *name == model_type) else {
        let architecture = config.or::<Vec<String>>("architectures", Vec::new())?.pop().unwrap_or(model_type.clone());
        let supported: Vec<&str> = REGISTRY.iter().map(|(name, _)| *name).collect();
        bail!(
            "{} is a {architecture} (model type {model_type:?}), which tapetum does not run; it runs {}",
            checkpoint.name(),
            supported.join(", ")
        );
    };
    config.forbid("quantization_config")?;
    read(checkpoint, config)
}

pub struct Family {
    pub decoder: DecoderConfig,
    pub names: TensorNames,
    pub vision: Option<Box<dyn Vision>>,
    /// Tokens that end a turn, whether or not the checkpoint lists them as ends.
    pub stop_tokens: &'static [&'static str],
    /// Special tokens that are part of an answer, such as those around a bounding box.
    pub content_tokens: &'static [&'static str],
    /// Whether `transformers` rebuilds the tokenizer's pipeline from `tokenizer_class` for this family.
    pub obeys_tokenizer_class: bool,
}

impl Family {
    pub fn new(decoder: DecoderConfig, names: TensorNames, vision: impl Vision + 'static) -> Self {
        Self {
            decoder,
            names,
            vision: Some(Box::new(vision)),
            stop_tokens: &[],
            content_tokens: &[],
            obeys_tokenizer_class: true,
        }
    }
}

/// How the decoder reads a picture's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// Like any other tokens.
    Causal,
    /// The slots of a picture all see each other, so they are computed in one step.
    TwoWay { most_slots: usize },
}

#[derive(Clone, Debug)]
pub struct Markers {
    /// What a chat template writes for a picture. A layout's pieces replace it.
    pub placeholder: String,
    /// The id of the token that fills each slot.
    pub slot: u32,
    pub attachment: Attachment,
}

impl Markers {
    pub(crate) fn causal(placeholder: impl Into<String>, slot: u32) -> Self {
        Self { placeholder: placeholder.into(), slot, attachment: Attachment::Causal }
    }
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

    /// No picture will have more than `context` slots.
    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>>;
}
