//! Builds a prompt from an input within the limits, and shrinks its media if it would not fit otherwise.

use std::sync::Arc;

use tapetum_media::{Clip, Size};
use tapetum_models::ModelSpec;

use super::limits::{PictureOptions, PromptLimits};
use super::media::MediaLayouts;
use super::shrinking::Shrinker;
use super::tokenized::{PictureCost, Prompt, Reduction, Remedies};
use super::tokenizing::{Tokenized, Tokenizing};
use super::{clips, too_long};
use crate::error::Error;
use crate::input::{Input, Part};
use crate::medium::MediumName;

/// A request may have this many bytes of text whatever the context, so that it can be counted or
/// truncated.
const MIN_TEXT_LIMIT: usize = 1 << 20;

pub struct PromptBuilder {
    spec: Arc<ModelSpec>,
    context: usize,
    limits: PromptLimits,
    /// The most bytes of text that are tokenized.
    text_limit: usize,
}

impl PromptBuilder {
    pub fn new(spec: Arc<ModelSpec>, context: usize, limits: PromptLimits) -> Self {
        let bytes_that_could_fit = context * spec.tokenizer.longest_token();
        let text_limit = limits
            .text_bytes
            .unwrap_or(bytes_that_could_fit.max(MIN_TEXT_LIMIT));
        Self {
            spec,
            context,
            limits,
            text_limit,
        }
    }

    /// The most tokens in a prompt and its answer together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The most tokens in a prompt. It leaves room for one token of the answer, if the model gives any.
    pub fn longest_prompt(&self) -> usize {
        let own_limit = self.limits.tokens.unwrap_or(usize::MAX);
        own_limit.min(self.context - usize::from(self.spec.pooling.is_none()))
    }

    pub fn spec(&self) -> &Arc<ModelSpec> {
        &self.spec
    }

    pub fn limits(&self) -> &PromptLimits {
        &self.limits
    }

    /// Refuses `count` pictures if they are too many for the model or the limits. A caller can ask
    /// this before it has fetched any of them.
    pub fn check_picture_count(&self, count: usize) -> Result<(), Error> {
        self.check_count("pictures", count, self.limits.pictures)
    }

    /// Refuses `count` clips if they are too many for the model or the limits.
    pub fn check_clip_count(&self, count: usize) -> Result<(), Error> {
        self.check_count("videos", count, self.limits.clips)
    }

    fn check_count(&self, media: &str, count: usize, limit: usize) -> Result<(), Error> {
        if count > 0 && self.spec.vision().is_none() {
            return Err(self.reads_only_text(media));
        }
        if count <= limit {
            return Ok(());
        }
        let advice = match limit {
            0 => format!(
                "this server takes no {media} (--limit-mm-per-prompt, --language-model-only)"
            ),
            _ => "send fewer, or raise --limit-mm-per-prompt".to_owned(),
        };
        Err(Error::Invalid(format!(
            "the prompt has {count} {media}, and the limit is {limit}; {advice}"
        )))
    }

    /// Pages count as pictures, and a clip's frames do not.
    fn check_counts(&self, input: &Input) -> Result<(), Error> {
        let pictures = input.parts().filter(|part| part.is_picture()).count();
        let kinds = match input.parts().filter(|part| part.is_page()).count() {
            0 => "pictures",
            pages if pages == pictures => "pages",
            _ => "pictures and pages",
        };
        self.check_count(kinds, pictures, self.limits.pictures)?;
        self.check_clip_count(input.parts().filter_map(Part::as_clip).count())
    }

    /// The result may be too long to answer: see [`PromptBuilder::check_length`].
    pub fn build(&self, input: &Input, options: &PictureOptions) -> Result<Prompt, Error> {
        self.check_counts(input)?;
        let prompt = self.fit(input, options)?;
        self.check_tokens("the prompt", &prompt.tokens)?;
        Ok(prompt)
    }

    /// Refuses ids that are outside the vocabulary. `what` names their source in the error.
    pub fn check_tokens(&self, what: &str, tokens: &[u32]) -> Result<(), Error> {
        let vocabulary = self.spec.decoder().vocabulary;
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(Error::Invalid(format!(
                "{what} has token id {token}, but this model's are below {vocabulary}"
            ))),
            None => Ok(()),
        }
    }

    pub fn check_length(&self, prompt: &Prompt) -> Result<(), Error> {
        if prompt.tokens.is_empty() {
            return Err(Error::Invalid("the prompt is empty".to_owned()));
        }
        if prompt.tokens.len() > self.longest_prompt() {
            return Err(too_long::explain(
                prompt,
                self.limits.tokens,
                self.context,
                &self.spec,
            ));
        }
        Ok(())
    }

    /// Counts the tokens that a picture of this size would take as a prompt's picture `index`.
    pub fn picture_cost(
        &self,
        size: Size,
        index: usize,
        options: &PictureOptions,
    ) -> Result<PictureCost, Error> {
        let chooser = self.tokenizing(options).chooser(options.max_tokens);
        let chooser = chooser.ok_or_else(|| self.reads_only_text("pictures"))?;
        let (_, cost) =
            chooser.picture(MediumName::Picture(index), size, index, &options.layout)?;
        Ok(cost)
    }

    /// Counts the tokens that a clip would take as a prompt's only medium.
    pub fn clip_cost(&self, clip: &Clip, options: &PictureOptions) -> Result<PictureCost, Error> {
        let chooser = self.tokenizing(options).chooser(options.max_tokens);
        let chooser = chooser.ok_or_else(|| self.reads_only_text("videos"))?;
        let input = Input::Raw {
            parts: vec![Part::Clip(clip.clone().into())],
            add_special_tokens: false,
        };
        let input =
            clips::frames_as_pictures(&self.spec, &input, &options.layout, None, usize::MAX)?;
        let mut media = MediaLayouts::new(chooser, &options.layout, None);
        for part in input.parts() {
            media.add(part)?;
        }
        Ok(media.costs[0])
    }

    fn reads_only_text(&self, media: &str) -> Error {
        Error::Invalid(format!(
            "{} reads only text; remove the {media}, or use a vision model",
            self.spec.checkpoint.name()
        ))
    }

    fn tokenizing<'a>(&'a self, options: &'a PictureOptions) -> Tokenizing<'a> {
        Tokenizing {
            spec: &self.spec,
            options: &options.layout,
            text_limit: self.text_limit,
            max_pixels: self.limits.picture_pixels,
            max_counted_slots: (16 * self.context).max(1 << 15),
        }
    }

    /// Tokenizes `input`. If it is too long, this looks for a reduction of its media under which it
    /// fits. That is applied if the options allow it, and is otherwise offered as advice.
    fn fit(&self, input: &Input, options: &PictureOptions) -> Result<Prompt, Error> {
        let tokenizing = self.tokenizing(options);
        let as_asked = Reduction {
            budget: options.max_tokens,
            max_frames: None,
        };
        let too_long = match tokenizing.tokenize(input, as_asked)? {
            Tokenized::Whole(prompt)
                if prompt.tokens.len() <= self.longest_prompt() || prompt.pictures.is_empty() =>
            {
                return Ok(prompt);
            }
            too_long => too_long,
        };
        let shrinker = Shrinker {
            tokenizing,
            input,
            budget: options.max_tokens,
            context: self.context,
            longest_prompt: self.longest_prompt(),
        };
        let reduction = match shrinker.shrink() {
            Some(shrunk) if options.fit => return Ok(shrunk),
            shrunk => shrunk.map(|shrunk| shrunk.reduction),
        };
        let remedies = Remedies {
            reduction: reduction.unwrap_or_default(),
            pages: shrinker.pages_that_fit(),
        };
        match too_long {
            Tokenized::Whole(prompt) => Ok(Prompt { remedies, ..prompt }),
            Tokenized::GivenUp(too_many) => Err(too_many.explain(self.context, remedies)),
        }
    }
}
