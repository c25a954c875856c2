//! The model families, and what one has to provide.

mod chameleon;
mod deepseek_vl;
mod gemma3;
mod idefics;
mod idefics2;
mod idefics3;
mod llava;
mod pixtral;
mod qwen_vl;
mod text;

use anyhow::{Context, Result, bail};
use tapetum_media::Size;

use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

type Reader = fn(&Checkpoint, &Settings) -> Result<Family>;

/// By `model_type`.
const REGISTRY: &[(&str, Reader)] = &[
    ("chameleon", chameleon::read),
    ("deepseek_vl", deepseek_vl::read),
    ("gemma3", gemma3::read),
    ("idefics", idefics::read),
    ("idefics2", idefics2::read),
    ("idefics3", idefics3::read),
    ("llama", text::read),
    ("llava", llava::read),
    ("llava_next", llava::read),
    ("mistral", text::read),
    ("qwen2", text::read),
    ("qwen2_5_vl", qwen_vl::read),
    ("qwen2_vl", qwen_vl::read),
    ("qwen3", text::read),
    ("qwen3_vl", qwen_vl::read),
    ("smolvlm", idefics3::read),
];

/// The family, and the settings file that named it.
pub fn read(checkpoint: &Checkpoint) -> Result<(Family, Settings)> {
    let Some(config) = checkpoint.optional_settings("config.json")? else {
        let params = checkpoint.optional_settings("params.json")?;
        let params = params
            .with_context(|| format!("found no config.json in {}; check the model's name", checkpoint.describe()))?;
        return Ok((pixtral::read_params(checkpoint, &params)?, params));
    };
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
    if config.has("quantization_config") {
        let method: String =
            config.section("quantization_config").or("quant_method", "an unnamed method".to_owned())?;
        bail!(
            "{} is quantized with {method} (quantization_config), which tapetum does not implement",
            checkpoint.name()
        );
    }
    Ok((read(checkpoint, &config)?, config))
}

pub struct Family {
    pub decoder: DecoderConfig,
    pub names: TensorNames,
    pub vision: Option<Box<dyn Vision>>,
    /// Tokens that end a turn, whether or not the checkpoint lists them as ends.
    pub stop_tokens: &'static [&'static str],
    /// Special tokens that are part of an answer, such as those around a bounding box.
    pub content_tokens: &'static [&'static str],
    /// A chat template, for checkpoints that have none.
    pub template: Option<&'static str>,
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
            content_tokens: &[],
            template: None,
            calls_in_tags: false,
            writes_bos: false,
            obeys_tokenizer_class: true,
        }
    }

    pub fn new(decoder: DecoderConfig, names: TensorNames, vision: impl Vision + 'static) -> Self {
        Self { vision: Some(Box::new(vision)), ..Self::text(decoder, names) }
    }
}

/// How the decoder reads a picture's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// Like any other tokens.
    Causal,
    /// The slots of a picture all see each other, so they are computed in one step.
    TwoWay { most_slots: usize },
    /// The slot is an ordinary token. From it on, tokens attend to the picture, up to the next one or to `until`.
    Cross { until: u32 },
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

    /// The workspace holds no larger tile, though a request's own size settings may ask for one.
    fn max_tile_pixels(&self) -> usize {
        usize::MAX
    }

    /// No picture will have more than `context` slots.
    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>>;
}
