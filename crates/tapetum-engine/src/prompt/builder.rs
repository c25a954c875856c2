//! Expands each picture's placeholder by its layout, and tokenizes the whole text as `transformers` does.

use std::sync::Arc;

use tapetum_media::{Picture, Size};
use tapetum_models::tokenizer::{BOUNDARY, Shield};
use tapetum_models::{Attachment, Layout, LayoutOptions, ModelSpec, Piece, Vision};

use super::chat::{self, Draft};
use super::fitting;
use super::tokenized::{PictureCost, PlacedPicture, Prompt, SlotRun};
use super::too_long::{self, Hopeless};
use crate::error::Error;
use crate::input::{Attached, Input, Part};

/// A request is allowed this much text whatever the context, so that it can be counted or truncated.
const MIN_TEXT_LIMIT: usize = 1 << 20;

/// Left for the answer when pictures are shrunk to fit, unless that is more than a quarter of the context.
const ANSWER_ROOM: usize = 256;

#[derive(Clone, Debug)]
pub struct PromptLimits {
    /// Tokens of a prompt alone, if that has a limit of its own.
    pub tokens: Option<usize>,
    /// Unset, it is as many as could ever fit the context.
    pub text_bytes: Option<usize>,
    pub pictures: usize,
    pub picture_pixels: u64,
}

impl Default for PromptLimits {
    fn default() -> Self {
        Self {
            tokens: None,
            text_bytes: None,
            pictures: 999,
            picture_pixels: Picture::DEFAULT_MAX_PIXELS,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct PictureOptions {
    pub layout: LayoutOptions,
    /// Each picture takes its largest layout that costs no more than this.
    pub max_tokens: Option<usize>,
    /// Whether pictures are shrunk when the prompt would not fit otherwise.
    pub fit: bool,
}

pub struct PromptBuilder {
    spec: Arc<ModelSpec>,
    context: usize,
    limits: PromptLimits,
    text_limit: usize,
}

impl PromptBuilder {
    pub fn new(spec: Arc<ModelSpec>, context: usize, limits: PromptLimits) -> Self {
        let text_limit = limits
            .text_bytes
            .unwrap_or((context * spec.tokenizer.longest_token()).max(MIN_TEXT_LIMIT));
        Self {
            spec,
            context,
            limits,
            text_limit,
        }
    }

    /// Tokens of a prompt and its answer together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// An answer needs room for one token.
    pub fn longest_prompt(&self) -> usize {
        self.limits
            .tokens
            .unwrap_or(usize::MAX)
            .min(self.context - 1)
    }

    pub fn spec(&self) -> &Arc<ModelSpec> {
        &self.spec
    }

    pub fn limits(&self) -> &PromptLimits {
        &self.limits
    }

    /// Refuses `count` pictures if they are too many for the model or the limits. It needs none of their bytes.
    pub fn check_picture_count(&self, count: usize) -> Result<(), Error> {
        if count > 0 {
            self.vision()?;
        }
        if count > self.limits.pictures {
            return Err(Error::Invalid(format!(
                "the prompt has {count} pictures, and the limit is {}; send fewer, or raise --limit-mm-per-prompt",
                self.limits.pictures
            )));
        }
        Ok(())
    }

    /// The result may be too long to answer: see [`PromptBuilder::check_length`].
    pub fn build(&self, input: &Input, options: &PictureOptions) -> Result<Prompt, Error> {
        let prompt = match input {
            Input::Chat(chat) => self.fit(&chat::render(&self.spec, chat)?, options)?,
            Input::Raw {
                parts,
                add_special_tokens,
            } => {
                let (markers, mut indices) =
                    (self.spec.vision().map(|vision| vision.markers()), 0..);
                let mut placeholder = || {
                    markers
                        .zip(indices.next())
                        .map(|(markers, index)| markers.placeholder_of(index))
                };
                let text = parts
                    .iter()
                    .filter_map(|part| {
                        if let Part::Text(text) = part {
                            Some(text.clone())
                        } else {
                            placeholder()
                        }
                    })
                    .collect();
                let pictures = chat::pictures(parts).collect();
                self.fit(
                    &Draft {
                        text,
                        pictures,
                        shield: None,
                        add_special_tokens: *add_special_tokens,
                    },
                    options,
                )?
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
        match prompt.tokens.len() {
            0 => Err(Error::Invalid("the prompt is empty".to_owned())),
            length if length > self.longest_prompt() => Err(too_long::explain(
                prompt,
                self.limits.tokens,
                self.context,
                self.spec.decoder().context,
            )),
            _ => Ok(()),
        }
    }

    pub fn picture_cost(
        &self,
        size: Size,
        index: usize,
        options: &PictureOptions,
    ) -> Result<PictureCost, Error> {
        Ok(self
            .lay_out(size, index, &options.layout, options.max_tokens)?
            .1)
    }

    fn lay_out(
        &self,
        size: Size,
        index: usize,
        options: &LayoutOptions,
        budget: Option<usize>,
    ) -> Result<(Layout, PictureCost), Error> {
        let vision = self.vision()?;
        let tokens = |options: &LayoutOptions| match vision.layout(size, index, options) {
            // What is over the budget by its slots alone is not worth tokenizing.
            layout if Some(layout.slot_count()) > budget => Ok(layout.slot_count()),
            layout => self.cost(vision, size, &layout).map(|cost| cost.tokens),
        };
        let fitted = budget
            .map(|budget| fitting::within(options, budget, tokens))
            .transpose()?;
        let layout = vision.layout(size, index, fitted.as_ref().unwrap_or(options));
        let cost = self.cost(vision, size, &layout)?;
        if let Some(budget) = budget.filter(|&budget| cost.tokens > budget) {
            return Err(Error::picture(
                index,
                format!(
                    "costs at least {} tokens, but max_image_tokens is {budget}",
                    cost.tokens
                ),
            ));
        }
        if layout.largest_tile() > vision.max_tile_pixels() {
            let most = vision.max_tile_pixels();
            return Err(Error::picture(
                index,
                format!(
                    "would be scaled past this model's {most} pixels; lower mm_processor_kwargs"
                ),
            ));
        }
        let (canvas, limit) = (
            layout.largest_canvas(),
            Picture::most_canvas_pixels(self.limits.picture_pixels),
        );
        if canvas as u64 > limit {
            return Err(Error::picture(
                index,
                format!(
                    "is {size}, which this model pads or scales to {canvas} pixels, and there is memory for {limit}; \
                     crop it, or raise --max-image-pixels to that"
                ),
            ));
        }
        Ok((layout, cost))
    }

    /// If the prompt is too long, looks for a budget for its pictures under which it is not.
    fn fit(&self, draft: &Draft, options: &PictureOptions) -> Result<Prompt, Error> {
        let whole = match self.tokenize(draft, &options.layout, options.max_tokens)? {
            Ok(prompt)
                if prompt.tokens.len() <= self.longest_prompt() || prompt.pictures.is_empty() =>
            {
                return Ok(prompt);
            }
            too_long => too_long,
        };
        let within = |budget| {
            self.tokenize(draft, &options.layout, Some(budget))
                .ok()?
                .ok()
        };
        let shrunk = match &whole {
            Ok(prompt) => self.shrink(prompt, within),
            // This budget is many times an equal share of the context, and bounds the work of counting.
            Err(_) => within(self.hopeless_slots() / draft.pictures.len())
                .and_then(|part| self.shrink(&part, within)),
        };
        let budget_to_fit = shrunk.as_ref().and_then(Prompt::shrunk_to);
        match (shrunk, whole) {
            (Some(shrunk), _) if options.fit => Ok(shrunk),
            (_, Ok(prompt)) => Ok(Prompt {
                budget_to_fit,
                ..prompt
            }),
            (_, Err(hopeless)) => Err(too_long::explain_pictures(
                hopeless,
                self.context,
                budget_to_fit,
            )),
        }
    }

    /// Shares out what the text of `counted` leaves. `within` gives the same prompt under a budget for each picture.
    fn shrink(&self, counted: &Prompt, within: impl Fn(usize) -> Option<Prompt>) -> Option<Prompt> {
        let costs: Vec<usize> = counted.picture_costs().map(|cost| cost.tokens).collect();
        let text_tokens = counted.tokens.len().saturating_sub(costs.iter().sum());
        let to = |length: usize| {
            let budget = fitting::fair_budget(costs.clone(), length.checked_sub(text_tokens)?);
            let shrunk = within(budget)?;
            (shrunk.tokens.len() <= self.longest_prompt()).then_some(Prompt {
                shrunk_to: Some(budget),
                ..shrunk
            })
        };
        let with_room = self
            .longest_prompt()
            .min(self.context - ANSWER_ROOM.min(self.context / 4));
        to(with_room).or_else(|| to(self.longest_prompt()))
    }

    fn vision(&self) -> Result<&dyn Vision, Error> {
        let name = self.spec.checkpoint.name();
        self.spec.vision().ok_or_else(|| {
            Error::Invalid(format!(
                "{name} reads only text; remove the pictures, or use a vision model"
            ))
        })
    }

    fn encode(&self, text: &str, shield: Option<&Shield>) -> Result<Vec<u32>, Error> {
        self.spec
            .tokenizer
            .encode(text, shield)
            .map_err(|error| Error::Invalid(error.to_string()))
    }

    /// A run of slots is written as one slot token, and gets its length once the text is tokenized.
    fn write_pieces(&self, layout: &Layout, text: &mut String) {
        let slot = self.spec.tokenizer.name(self.spec.slot);
        text.extend(layout.pieces.iter().map(|piece| {
            if let Piece::Text(text) = piece {
                text
            } else {
                slot
            }
        }));
    }

    /// Once pictures have more slots than this, neither the tokens around them nor the other pictures are counted.
    fn hopeless_slots(&self) -> usize {
        (16 * self.context).max(1 << 15)
    }

    fn cost(&self, vision: &dyn Vision, size: Size, layout: &Layout) -> Result<PictureCost, Error> {
        let mut text = String::new();
        if layout.slot_count() <= self.hopeless_slots() {
            self.write_pieces(layout, &mut text);
        }
        let tokens = self.encode(&vision.tidy(text), None)?;
        let around = tokens
            .iter()
            .filter(|&&token| token != self.spec.slot)
            .count();
        Ok(PictureCost {
            size,
            tiles: layout.tile_count(),
            tokens: around + layout.slot_count(),
        })
    }

    fn tokenize(
        &self,
        draft: &Draft,
        options: &LayoutOptions,
        budget: Option<usize>,
    ) -> Result<Result<Prompt, Hopeless>, Error> {
        self.check_picture_count(draft.pictures.len())?;
        if draft.text.len() > self.text_limit {
            return Err(too_long::explain_text(&draft.text, self.text_limit));
        }
        let (tokenizer, shield) = (&self.spec.tokenizer, draft.shield.as_ref());
        let (mut pictures, mut slots) = (Vec::new(), 0);
        for (index, Attached { picture, size }) in draft.pictures.iter().enumerate() {
            let options = fitting::with_own_size(options, *size, picture.size());
            let (layout, cost) = self.lay_out(picture.size(), index, &options, budget)?;
            slots += layout.slot_count();
            if slots > self.hopeless_slots() {
                return Ok(Err(Hopeless {
                    pictures: index + 1,
                    slots,
                }));
            }
            let (picture, layout) = (picture.clone(), Arc::new(layout));
            pictures.push(PlacedPicture {
                picture,
                layout,
                cost,
                runs: Vec::new(),
                span: 0..0,
            });
        }
        let text = match self.spec.vision() {
            Some(vision) => &self.expand(vision, &draft.text, &pictures)?,
            None => &draft.text,
        };
        let bos = tokenizer.role("bos_token");
        let mut tokens = match (
            draft.add_special_tokens && !bos.is_some_and(|bos| text.starts_with(bos)),
            tokenizer.frame(),
        ) {
            (false, _) => self.encode(text, shield)?,
            (true, _) if self.spec.writes_bos() => self.encode(
                &format!(
                    "{}{}",
                    bos.unwrap_or_default(),
                    text.trim_start_matches(' ')
                ),
                shield,
            )?,
            (true, [before, after]) => [before, &self.encode(text, shield)?, after].concat(),
        };
        if let Some(vision) = self.spec.vision() {
            tokens = self.place_slots(vision, &tokens, &mut pictures)?;
        }
        let two_way = self
            .spec
            .vision()
            .is_some_and(|vision| matches!(vision.markers().attachment, Attachment::TwoWay { .. }));
        let text = shield.map_or_else(
            || draft.text.clone(),
            |shield| shield.uncover(&draft.text).replace(BOUNDARY, ""),
        );
        Ok(Ok(Prompt {
            tokens,
            pictures,
            two_way,
            text,
            ..Prompt::default()
        }))
    }

    fn expand(
        &self,
        vision: &dyn Vision,
        text: &str,
        pictures: &[PlacedPicture],
    ) -> Result<String, Error> {
        let placeholder = &vision.markers().placeholder;
        let (texts, _) = vision.markers().split(text);
        if texts.len() != pictures.len() + 1 {
            return Err(Error::Invalid(format!(
                "the prompt has {} picture placeholder(s) for {} picture(s); this model's placeholder is {placeholder}",
                texts.len() - 1,
                pictures.len(),
            )));
        }
        let mut expanded = texts[0].to_owned();
        for (picture, following) in pictures.iter().zip(&texts[1..]) {
            self.write_pieces(&picture.layout, &mut expanded);
            expanded += following;
        }
        Ok(vision.tidy(expanded))
    }

    fn place_slots(
        &self,
        vision: &dyn Vision,
        tokens: &[u32],
        pictures: &mut [PlacedPicture],
    ) -> Result<Vec<u32>, Error> {
        let markers = vision.markers();
        let mismatch = || {
            let (slot, placeholder) = (
                self.spec.tokenizer.name(self.spec.slot),
                &markers.placeholder,
            );
            Error::Invalid(format!(
                "the prompt has a {slot} that belongs to no picture; this model's placeholder is {placeholder}"
            ))
        };
        let mut texts = tokens.split(|&token| token == self.spec.slot);
        let mut placed = texts.next().unwrap_or_default().to_vec();
        for picture in pictures.iter_mut() {
            for piece in &picture.layout.pieces {
                let Piece::Slots { tile, rows } = piece else {
                    continue;
                };
                picture.runs.push(SlotRun {
                    tokens: placed.len()..placed.len() + rows.len(),
                    tile: *tile,
                    first_row: rows.start,
                });
                picture.span = picture.runs[0].tokens.start..placed.len() + rows.len();
                placed.resize(picture.span.end, self.spec.slot);
                placed.extend(texts.next().ok_or_else(mismatch)?);
            }
        }
        if let Attachment::Cross { until } = markers.attachment {
            for run in pictures.iter_mut().flat_map(|picture| &mut picture.runs) {
                let ending = placed
                    .iter()
                    .zip(0..)
                    .skip(run.tokens.end)
                    .find(|(token, _)| [self.spec.slot, until].contains(token));
                run.tokens.end = ending.map_or(usize::MAX, |(&token, index)| {
                    index + usize::from(token == until)
                });
            }
        }
        if texts.next().is_some() {
            Err(mismatch())
        } else {
            Ok(placed)
        }
    }
}
