//! What a model family has to provide.

use anyhow::Result;
use tapetum_media::Size;

use super::markers::Markers;
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::pooling::PairFormat;
use crate::video::VideoForm;
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions, ProcessorOption};

/// A family's entry in the registry.
pub struct Registration {
    /// The values of `model_type` in `config.json` that it reads.
    pub model_types: &'static [&'static str],
    /// The keys of `mm_processor_kwargs` that its layout reads, besides the shared ones.
    pub options: &'static [ProcessorOption],
    pub read: fn(&Checkpoint, &Settings) -> Result<Family>,
}

/// All that a family has read from one checkpoint's settings.
pub struct Family {
    pub decoder: DecoderConfig,
    pub names: TensorNames,
    pub vision: Option<Box<dyn Vision>>,
    pub video: VideoForm,
    /// Tokens that end a turn, whether or not the checkpoint lists them as ends.
    pub stop_tokens: &'static [&'static str],
    /// A chat template, for checkpoints that have none.
    pub template: Option<&'static str>,
    /// A chat template that replaces the checkpoint's, where that is only the text model's.
    pub own_template: Option<String>,
    /// Whether the models write tool calls in `<tool_call>` tags, even where their files do not show it.
    pub calls_in_tags: bool,
    /// Whether the models write boxes and points in the pixels of the resized picture, and not in shares of its sides.
    pub locates_in_pixels: bool,
    /// Whether the processor writes the BOS token into the text, so that SentencePiece adds no space after it.
    pub writes_bos: bool,
    /// Whether `transformers` rebuilds the tokenizer's pipeline from `tokenizer_class` for this family.
    pub obeys_tokenizer_class: bool,
    /// A reranker's prompt, for checkpoints that have no template for it.
    pub pair_format: Option<PairFormat>,
}

impl Family {
    pub fn text(decoder: DecoderConfig, names: TensorNames) -> Self {
        Self {
            decoder,
            names,
            vision: None,
            video: VideoForm::Pictures,
            stop_tokens: &[],
            template: None,
            own_template: None,
            calls_in_tags: false,
            locates_in_pixels: false,
            writes_bos: false,
            obeys_tokenizer_class: true,
            pair_format: None,
        }
    }

    pub fn new(decoder: DecoderConfig, names: TensorNames, vision: impl Vision + 'static) -> Self {
        Self {
            vision: Some(Box::new(vision)),
            ..Self::text(decoder, names)
        }
    }
}

/// How a family lays out pictures, and how it encodes them.
pub trait Vision: Send + Sync {
    fn markers(&self) -> &Markers;

    /// This is a pure function, defined for every size from 1x1 up. `index` is the picture's place in its prompt, from
    /// 0.
    fn layout(&self, size: Size, index: usize, options: &LayoutOptions) -> Layout;

    /// Makes a last pass over the text of a whole prompt, once every layout's pieces are in it.
    fn tidy(&self, prompt: String) -> String {
        prompt
    }

    /// Returns the area of the largest tile that the workspace holds. A request's own size settings may ask for more.
    fn max_tile_pixels(&self) -> usize {
        usize::MAX
    }

    /// Loads the encoder. No picture will have more than `context` slots.
    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>>;
}
