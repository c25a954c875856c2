//! The limits on a prompt, and a request's options for its pictures.

use tapetum_media::Picture;
use tapetum_models::LayoutOptions;

#[derive(Clone, Debug)]
pub struct PromptLimits {
    /// The most tokens in a prompt alone, if that has a limit of its own.
    pub tokens: Option<usize>,
    /// The most bytes of text. By default, it is as many as could ever fit the context.
    pub text_bytes: Option<usize>,
    /// The most pictures and pages.
    pub pictures: usize,
    pub clips: usize,
    /// The most pixels that one picture's header may declare.
    pub picture_pixels: u64,
}

impl Default for PromptLimits {
    fn default() -> Self {
        Self {
            tokens: None,
            text_bytes: None,
            pictures: 999,
            clips: 999,
            picture_pixels: Picture::DEFAULT_MAX_PIXELS,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct PictureOptions {
    pub layout: LayoutOptions,
    /// Each picture, page or frame takes its largest layout that costs no more than this.
    pub max_tokens: Option<usize>,
    /// Whether pictures are shrunk, and clips lose frames, when the prompt would not fit otherwise.
    pub fit: bool,
}
