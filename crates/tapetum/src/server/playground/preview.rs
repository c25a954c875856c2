//! `/ui/preview`: a chat's token count, and the pixels, tiles and costs of each picture, page and clip.

use std::sync::{Mutex, PoisonError};

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use tapetum_engine::{MediumName, MediumView, PictureCost, PictureOptions, Prompt};
use tapetum_media::{Filter, Reframe, Size};

use crate::server::call::Call;
use crate::server::openai::chat::ChatPrompt;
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

#[derive(Serialize, JsonSchema)]
pub struct Preview {
    /// The tokens of the whole prompt.
    count: usize,
    max_model_len: usize,
    /// One for each picture, page or clip, in the prompt's order.
    pictures: Vec<PicturePreview>,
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

pub fn preview(call: &Call, body: Value) -> Result<Response> {
    let request = ChatPrompt::read(&body)?;
    drop(body);
    let largest = PictureOptions {
        max_tokens: call.app.service.settings.media.pictures.max_tokens,
        ..call.media_options(&request.pictures)?.pictures
    };
    let smallest = PictureOptions {
        layout: largest.layout.clone().with_side_limit(Some(1)),
        max_tokens: None,
        fit: largest.fit,
    };
    let (model, prompt) = request.build(call, call.dialect())?;
    let prompts = model.engine.prompts();
    let drawn = drawn_counts(&prompt);
    let pixels_each = MAX_PIXELS / drawn.iter().sum::<usize>().max(1);
    let largest_side = pixels_each.isqrt().clamp(1, LARGEST_SIDE);

    let mut pictures = Vec::new();
    for (index, cost) in prompt.picture_costs().enumerate() {
        let is_clip = matches!(cost.name, MediumName::Clip(_));
        let tokens_with = |options| match prompts.picture_cost(cost.size, index, options) {
            _ if is_clip => None,
            Ok(other) => Some(other.tokens),
            Err(_) => Some(cost.tokens),
        };
        let page = match cost.name {
            MediumName::Page { document, number } => Some(PageNumbers {
                document: document + 1,
                page: number,
            }),
            MediumName::Picture(_) | MediumName::Clip(_) => None,
        };
        let views = match drawn[index] {
            0 => Vec::new(),
            _ => draw(call, &prompt, index, largest_side)?,
        };
        pictures.push(PicturePreview {
            width: cost.size.width,
            height: cost.size.height,
            tokens: cost.tokens,
            page,
            frames: is_clip.then_some(cost.frames),
            min_tokens: tokens_with(&smallest),
            max_tokens: tokens_with(&largest),
            views,
        });
    }
    let preview = Preview {
        count: prompt.tokens().len(),
        max_model_len: prompts.context(),
        pictures,
    };
    Ok(Json(preview).into_response())
}
