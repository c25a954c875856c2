//! Turns an input into tokens, with its media laid out in a given way.
//!
//! The text is tokenized whole, after its pictures are expanded, as `transformers` does it.

use tapetum_models::{Attachment, LayoutOptions, ModelSpec};

use super::layouts::LayoutChooser;
use super::media::MediaLayouts;
use super::text::PromptText;
use super::tokenized::{Prompt, Reduction};
use super::too_long::{self, TooManySlots};
use super::{chat, clips, slots};
use crate::error::Error;
use crate::input::Input;

/// The outcome of tokenizing an input that is valid, but may be too long.
pub enum Tokenized {
    Whole(Prompt),
    /// The pictures are so far over the context that counting was given up.
    GivenUp(TooManySlots),
}

#[derive(Clone, Copy)]
pub struct Tokenizing<'a> {
    pub spec: &'a ModelSpec,
    pub options: &'a LayoutOptions,
    /// The most bytes of text that are tokenized.
    pub text_limit: usize,
    /// The most pixels that a picture's header may declare.
    pub max_pixels: u64,
    /// Counting stops once the pictures have more slots than this, which bounds its work.
    pub max_counted_slots: usize,
}

impl<'a> Tokenizing<'a> {
    /// Returns `None` for a model that reads only text.
    pub fn chooser(&self, budget: Option<usize>) -> Option<LayoutChooser<'a>> {
        Some(LayoutChooser {
            spec: self.spec,
            vision: self.spec.vision()?,
            max_pixels: self.max_pixels,
            max_counted_slots: self.max_counted_slots,
            budget,
        })
    }

    pub fn tokenize(&self, input: &Input, limits: Reduction) -> Result<Tokenized, Error> {
        let input = clips::frames_as_pictures(
            self.spec,
            input,
            self.options,
            limits.max_frames,
            self.max_counted_slots,
        )?;
        let text = match &*input {
            Input::Chat(chat) => chat::render(self.spec, chat)?,
            Input::Raw {
                parts,
                add_special_tokens,
            } => PromptText::raw(self.spec, parts, *add_special_tokens),
            Input::Tokens(tokens) => {
                return Ok(Tokenized::Whole(Prompt {
                    tokens: tokens.clone(),
                    text: self.spec.tokenizer.decode(tokens),
                    ..Prompt::default()
                }));
            }
        };
        if text.text.len() > self.text_limit {
            return Err(too_long::explain_text(&text.text, self.text_limit));
        }
        let Some(chooser) = self.chooser(limits.budget) else {
            return Ok(Tokenized::Whole(Prompt {
                tokens: self.encode(&text.text, &text)?,
                text: text.readable(),
                ..Prompt::default()
            }));
        };

        let vision = chooser.vision;
        let mut media = MediaLayouts::new(chooser, self.options, limits.max_frames);
        let mut expanded = String::new();
        for part in text.parts(self.spec, vision.markers())? {
            expanded += &media.add(&part)?;
            if media.slot_count > self.max_counted_slots {
                return Ok(Tokenized::GivenUp(TooManySlots {
                    media: media.costs,
                    slots: media.slot_count,
                }));
            }
        }
        let tokens = self.encode(&vision.tidy(expanded), &text)?;
        let mut prompt = Prompt {
            tokens: slots::place(self.spec, vision, &tokens, &mut media.pictures)?,
            pictures: media.pictures,
            media: media.costs,
            two_way: matches!(vision.markers().attachment, Attachment::TwoWay { .. }),
            text: text.readable(),
            ..Prompt::default()
        };
        prompt.assign_positions();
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
