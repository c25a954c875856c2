//! Builds a prompt's tokens from an input, and shrinks its pictures if it would not fit otherwise.
//!
//! The text is tokenized whole, after its pictures are expanded, as `transformers` does it.

use std::sync::Arc;

use tapetum_media::Size;
use tapetum_models::{Attachment, LayoutOptions, ModelSpec, Vision};

use super::layouts::LayoutChooser;
use super::limits::{PictureOptions, PromptLimits};
use super::text::PromptText;
use super::tokenized::{PictureCost, PlacedPicture, Prompt};
use super::too_long::{self, TooManySlots};
use super::{chat, fitting, slots};
use crate::error::Error;
use crate::input::{Attached, Input};

/// A request may have this many bytes of text whatever the context, so that it can be counted or
/// truncated.
const MIN_TEXT_LIMIT: usize = 1 << 20;

/// When pictures are shrunk to fit, this many tokens are left for the answer, or a quarter of the
/// context if that is less.
const ANSWER_ROOM: usize = 256;

/// The outcome of tokenizing an input that is valid, but may be too long.
enum Tokenized {
    Whole(Prompt),
    /// The pictures are so far over the context that counting was given up.
    GivenUp(TooManySlots),
}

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

    /// The most tokens in a prompt. It always leaves room for one token of the answer.
    pub fn longest_prompt(&self) -> usize {
        let own_limit = self.limits.tokens.unwrap_or(usize::MAX);
        own_limit.min(self.context - 1)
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
        if count > 0 {
            self.vision()?;
        }
        if count > self.limits.pictures {
            return Err(Error::Invalid(format!(
                "the prompt has {count} pictures, and the limit is {}; send fewer, or raise \
                 --limit-mm-per-prompt",
                self.limits.pictures
            )));
        }
        Ok(())
    }

    /// The result may be too long to answer: see [`PromptBuilder::check_length`].
    pub fn build(&self, input: &Input, options: &PictureOptions) -> Result<Prompt, Error> {
        let prompt = match input {
            Input::Chat(chat) => {
                let text = chat::render(&self.spec, chat)?;
                self.fit(&text, options)?
            }
            Input::Raw {
                parts,
                add_special_tokens,
            } => {
                let text = PromptText::raw(&self.spec, parts, *add_special_tokens);
                self.fit(&text, options)?
            }
            Input::Tokens(tokens) => Prompt {
                tokens: tokens.clone(),
                text: self.spec.tokenizer.decode(tokens),
                ..Prompt::default()
            },
        };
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
                self.spec.decoder().context,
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
        let layouts = self.layouts()?;
        let (_, cost) = layouts.choose(size, index, &options.layout, options.max_tokens)?;
        Ok(cost)
    }

    fn vision(&self) -> Result<&dyn Vision, Error> {
        self.spec.vision().ok_or_else(|| {
            Error::Invalid(format!(
                "{} reads only text; remove the pictures, or use a vision model",
                self.spec.checkpoint.name()
            ))
        })
    }

    fn layouts(&self) -> Result<LayoutChooser<'_>, Error> {
        Ok(LayoutChooser {
            spec: &self.spec,
            vision: self.vision()?,
            max_pixels: self.limits.picture_pixels,
            max_counted_slots: self.max_counted_slots(),
        })
    }

    /// Counting stops once the pictures have more slots than this, which bounds its work.
    fn max_counted_slots(&self) -> usize {
        (16 * self.context).max(1 << 15)
    }

    /// Tokenizes `text`. If it is too long, this looks for a budget for each picture under which it
    /// fits. That budget is applied if the options allow it, and is otherwise offered as advice.
    fn fit(&self, text: &PromptText, options: &PictureOptions) -> Result<Prompt, Error> {
        let layout = &options.layout;
        match self.tokenize(text, layout, options.max_tokens)? {
            Tokenized::Whole(mut prompt) => {
                if prompt.tokens.len() <= self.longest_prompt() || prompt.pictures.is_empty() {
                    return Ok(prompt);
                }
                match self.shrink(text, layout, &prompt) {
                    Some(shrunk) if options.fit => return Ok(shrunk),
                    Some(shrunk) => prompt.budget_to_fit = shrunk.shrunk_to,
                    None => {}
                }
                Ok(prompt)
            }
            Tokenized::GivenUp(too_many) => {
                // Under this budget the prompt can be counted. It is still many times a picture's
                // equal share of the context, so it rules out no layout that could fit.
                let countable_budget = self.max_counted_slots() / text.pictures.len();
                let counted = self.tokenize_within(text, layout, countable_budget);
                match counted.and_then(|counted| self.shrink(text, layout, &counted)) {
                    Some(shrunk) if options.fit => Ok(shrunk),
                    shrunk => {
                        let budget_to_fit = shrunk.and_then(|shrunk| shrunk.shrunk_to);
                        Err(too_many.explain(self.context, budget_to_fit))
                    }
                }
            }
        }
    }

    /// Shares among the pictures the tokens that the text leaves free. `counted` is the same prompt
    /// before it is shrunk. Room is left for an answer if the pictures can be made that small.
    fn shrink(
        &self,
        text: &PromptText,
        options: &LayoutOptions,
        counted: &Prompt,
    ) -> Option<Prompt> {
        let costs: Vec<usize> = counted.picture_costs().map(|cost| cost.tokens).collect();
        let shrink_to = |length: usize| {
            let picture_tokens = length.checked_sub(counted.text_tokens())?;
            let budget = fitting::fair_budget(costs.clone(), picture_tokens);
            let mut shrunk = self.tokenize_within(text, options, budget)?;
            if shrunk.tokens.len() > self.longest_prompt() {
                return None;
            }
            shrunk.shrunk_to = Some(budget);
            Some(shrunk)
        };
        let answer_room = ANSWER_ROOM.min(self.context / 4);
        let length_with_room = self.longest_prompt().min(self.context - answer_room);
        shrink_to(length_with_room).or_else(|| shrink_to(self.longest_prompt()))
    }

    /// Returns `None` if the pictures cannot be laid out in `budget` tokens each.
    fn tokenize_within(
        &self,
        text: &PromptText,
        options: &LayoutOptions,
        budget: usize,
    ) -> Option<Prompt> {
        match self.tokenize(text, options, Some(budget)) {
            Ok(Tokenized::Whole(prompt)) => Some(prompt),
            Ok(Tokenized::GivenUp(_)) | Err(_) => None,
        }
    }

    /// `budget` is the most tokens for each picture.
    fn tokenize(
        &self,
        text: &PromptText,
        options: &LayoutOptions,
        budget: Option<usize>,
    ) -> Result<Tokenized, Error> {
        self.check_picture_count(text.pictures.len())?;
        if text.text.len() > self.text_limit {
            return Err(too_long::explain_text(&text.text, self.text_limit));
        }

        let mut prompt = Prompt::default();
        let mut slot_count = 0;
        for (index, Attached { picture, size }) in text.pictures.iter().enumerate() {
            let options = fitting::with_own_size(options, *size, picture.size());
            let layouts = self.layouts()?;
            let (layout, cost) = layouts.choose(picture.size(), index, &options, budget)?;
            slot_count += layout.slot_count();
            if slot_count > self.max_counted_slots() {
                return Ok(Tokenized::GivenUp(TooManySlots {
                    pictures: index + 1,
                    slots: slot_count,
                }));
            }
            prompt.pictures.push(PlacedPicture {
                picture: picture.clone(),
                layout: Arc::new(layout),
                cost,
                runs: Vec::new(),
                span: 0..0,
            });
        }

        if let Some(vision) = self.spec.vision() {
            let pictures = &mut prompt.pictures;
            let expanded = slots::expand_placeholders(&self.spec, vision, &text.text, pictures)?;
            let tokens = self.encode(&expanded, text)?;
            prompt.tokens = slots::place(&self.spec, vision, &tokens, pictures)?;
            prompt.two_way = matches!(vision.markers().attachment, Attachment::TwoWay { .. });
        } else {
            prompt.tokens = self.encode(&text.text, text)?;
        }
        prompt.text = text.readable();
        Ok(Tokenized::Whole(prompt))
    }

    /// Encodes the expanded text of `source`, and adds the tokenizer's special tokens, such as BOS,
    /// if `source` asks for them and the text does not begin with BOS already.
    fn encode(&self, expanded: &str, source: &PromptText) -> Result<Vec<u32>, Error> {
        let tokenizer = &self.spec.tokenizer;
        let shield = source.shield.as_ref();
        let encode = |text: &str| tokenizer.encode(text, shield).map_err(Error::invalid);

        let bos = tokenizer.role("bos_token");
        let has_bos = bos.is_some_and(|bos| expanded.starts_with(bos));
        if has_bos || !source.add_special_tokens {
            return encode(expanded);
        }
        if self.spec.writes_bos() {
            let bos = bos.unwrap_or_default();
            return encode(&format!("{bos}{}", expanded.trim_start_matches(' ')));
        }
        let [before, after] = tokenizer.frame();
        Ok([before, &encode(expanded)?, after].concat())
    }
}
