//! `/ui/preview`: a chat's token count, and the pixels, tiles and costs of each picture, page and clip.

use std::sync::{Mutex, PoisonError};

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tapetum_engine::{MediumName, MediumView, PictureCost, PictureOptions, Prompt};
use tapetum_media::{Filter, Reframe, Size};

use super::budgets::Budgets;
use crate::json::{self, FieldResult};
use crate::server::call::Call;
use crate::server::openai::chat::ChatPrompt;
use crate::server::shrinking::Shrinking;
use crate::service::Result;

/// Views are scaled down to this many pixels a side, and to fewer if there are many.
const LARGEST_SIDE: usize = 768;
const MAX_PIXELS: usize = 16 * LARGEST_SIDE * LARGEST_SIDE;
/// Later pages are only counted, since rendering a book would take minutes.
const MAX_DRAWN_PAGES: usize = 32;
/// Of each clip.
const MAX_DRAWN_FRAMES: usize = 32;

/// Previews decode one picture at a time, however many are asked for.
static DECODING: Mutex<()> = Mutex::new(());

#[derive(JsonSchema)]
pub struct PreviewRequest {
    #[schemars(flatten)]
    prompt: ChatPrompt,
    #[schemars(flatten)]
    reply: PreviewFields,
}

#[derive(Deserialize, JsonSchema)]
struct PreviewFields {
    /// The reply has no views and no `budgets`. Only the files' headers are read.
    count_only: Option<bool>,
}

impl PreviewRequest {
    fn read(body: &Value) -> FieldResult<Self> {
        Ok(Self {
            prompt: ChatPrompt::read(body)?,
            reply: json::read(body)?,
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Preview {
    /// The tokens of the whole prompt.
    count: usize,
    max_model_len: usize,
    /// The longest prompt that is answered.
    max_prompt_tokens: usize,
    /// One for each picture, page or clip, in the prompt's order.
    pictures: Vec<PicturePreview>,
    /// Values of `max_image_tokens` that differ in their effect, from the lowest that is allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    budgets: Option<Vec<usize>>,
    /// The server's `--max-image-tokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    default_budget: Option<usize>,
    /// Whether the server runs with `--fit-images`.
    fits_images: bool,
    #[serde(flatten)]
    shrinking: Shrinking,
    /// Whether the model writes boxes in the pixels of a view, and not in thousandths of the picture.
    locates_in_pixels: bool,
}

#[derive(Serialize, JsonSchema)]
struct PicturePreview {
    width: usize,
    height: usize,
    tokens: usize,
    #[serde(flatten)]
    page: Option<PageNumbers>,
    /// For a clip, how many of its frames the model gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    frames: Option<usize>,
    /// What it costs with the lowest budget. A clip has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    min_tokens: Option<usize>,
    /// What it costs with no budget but the server's. A clip has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_tokens: Option<usize>,
    /// Only a prompt's first pages have any, and of a long clip only some frames are here.
    views: Vec<ViewPreview>,
}

/// Both count from 1.
#[derive(Serialize, JsonSchema)]
struct PageNumbers {
    /// Which of the prompt's documents a page is from.
    document: usize,
    page: usize,
}

/// A picture or a frame, at one of the sizes at which the model sees it.
#[derive(Serialize, JsonSchema)]
struct ViewPreview {
    width: usize,
    height: usize,
    /// A `data:` URL, which may be scaled down.
    image: String,
    /// Each is a left edge, a top edge, a width and a height, in pixels.
    tiles: Vec<[usize; 4]>,
    /// A frame's time in its clip.
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds: Option<f64>,
}

impl ViewPreview {
    fn new(MediumView { view, seconds }: MediumView, largest_side: usize) -> Self {
        let Size { width, height } = view.pixels.size();
        let scaled = |side: usize| (side * largest_side / width.max(height)).clamp(1, side);
        let shown = Size::new(scaled(width), scaled(height));
        let pixels = view
            .pixels
            .reframe(&Reframe::resize(shown, Filter::Bicubic));
        Self {
            width,
            height,
            image: pixels.to_data_url(),
            tiles: view.tiles,
            seconds,
        }
    }
}

/// For each medium of the prompt, how many pictures or frames of it are drawn.
fn drawn_counts(prompt: &Prompt) -> Vec<usize> {
    let mut pages = 0;
    let count = |cost: PictureCost| match cost.name {
        MediumName::Picture(_) => 1,
        MediumName::Clip(_) => cost.frames.min(MAX_DRAWN_FRAMES),
        MediumName::Page { .. } => {
            pages += 1;
            usize::from(pages <= MAX_DRAWN_PAGES)
        }
    };
    prompt.picture_costs().map(count).collect()
}

/// It does not begin if the client has left.
fn draw(
    call: &Call,
    prompt: &Prompt,
    index: usize,
    largest_side: usize,
) -> Result<Vec<ViewPreview>> {
    let _decoding = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
    call.admission.check_caller()?;
    let views = prompt.views(index, MAX_DRAWN_FRAMES)?;
    let describe = |view| ViewPreview::new(view, largest_side);
    Ok(views.into_iter().map(describe).collect())
}

fn page_numbers(name: MediumName) -> Option<PageNumbers> {
    match name {
        MediumName::Page { document, number } => Some(PageNumbers {
            document: document + 1,
            page: number,
        }),
        MediumName::Picture(_) | MediumName::Clip(_) => None,
    }
}

pub fn preview(call: &Call, body: Value) -> Result<Response> {
    let request = PreviewRequest::read(&body)?;
    drop(body);
    let counts_only = request.reply.count_only.unwrap_or(false);
    let server_options = &call.app.service.settings.media.pictures;
    let largest = PictureOptions {
        max_tokens: server_options.max_tokens,
        ..call.media_options(&request.prompt.pictures)?.pictures
    };
    let (model, prompt) = request.prompt.build(call, call.dialect())?;
    let prompts = model.engine.prompts();
    let budgets = Budgets { prompts, largest };
    let ranges = budgets.ranges(&prompt);
    let drawn = drawn_counts(&prompt);
    let pixels_each = MAX_PIXELS / drawn.iter().sum::<usize>().max(1);
    let largest_side = pixels_each.isqrt().clamp(1, LARGEST_SIDE);

    let mut pictures = Vec::new();
    for (index, cost) in prompt.picture_costs().enumerate() {
        let is_clip = matches!(cost.name, MediumName::Clip(_));
        let views = if counts_only || drawn[index] == 0 {
            Vec::new()
        } else {
            draw(call, &prompt, index, largest_side)?
        };
        pictures.push(PicturePreview {
            width: cost.size.width,
            height: cost.size.height,
            tokens: cost.tokens,
            page: page_numbers(cost.name),
            frames: is_clip.then_some(cost.frames),
            min_tokens: ranges[index].map(|range| range.least),
            max_tokens: ranges[index].map(|range| range.most),
            views,
        });
    }
    let preview = Preview {
        count: prompt.tokens().len(),
        max_model_len: prompts.context(),
        max_prompt_tokens: prompts.longest_prompt(),
        pictures,
        budgets: (!counts_only).then(|| budgets.steps(&ranges)),
        default_budget: server_options.max_tokens,
        fits_images: server_options.fit,
        shrinking: Shrinking::of(&prompt),
        locates_in_pixels: model.spec().locates_in_pixels(),
    };
    Ok(Json(preview).into_response())
}
