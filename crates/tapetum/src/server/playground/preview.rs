//! `/ui/preview`: a chat's token count, and each picture's pixels, tiles and range of costs.

use std::sync::{Mutex, PoisonError};

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use tapetum_engine::PictureOptions;
use tapetum_media::{Filter, Picture, Reframe, Rgb, Size};
use tapetum_models::View;

use crate::server::call::Call;
use crate::server::openai::chat::ChatPrompt;
use crate::service::Result;

/// Views are scaled down to this many pixels a side, and to fewer if there are many.
const LARGEST_SIDE: usize = 768;
const MAX_PIXELS: usize = 16 * LARGEST_SIDE * LARGEST_SIDE;

/// Previews decode one picture at a time, however many are asked for.
static DECODING: Mutex<()> = Mutex::new(());

#[derive(Serialize, JsonSchema)]
pub struct Preview {
    /// The tokens of the whole prompt.
    count: usize,
    max_model_len: usize,
    pictures: Vec<PicturePreview>,
}

#[derive(Serialize, JsonSchema)]
struct PicturePreview {
    width: usize,
    height: usize,
    tokens: usize,
    /// What it costs with the lowest budget.
    min_tokens: usize,
    /// What it costs with no budget but the server's.
    max_tokens: usize,
    views: Vec<ViewPreview>,
}

/// The picture at one of the sizes at which the model sees it.
#[derive(Serialize, JsonSchema)]
struct ViewPreview {
    width: usize,
    height: usize,
    /// A `data:` URL, which may be scaled down.
    image: String,
    /// Each is a left edge, a top edge, a width and a height, in pixels.
    tiles: Vec<[usize; 4]>,
}

impl ViewPreview {
    fn new(view: View, largest_side: usize) -> Self {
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
        }
    }
}

/// It does not begin if the client has left.
fn decode(call: &Call, picture: &Picture, index: usize) -> Result<Rgb> {
    call.admission.block_on(async {
        let pixels = picture.decode();
        pixels.map_err(|error| tapetum_engine::Error::picture(index, error).into())
    })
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
    let pixels_each = MAX_PIXELS / prompt.pictures().count().max(1);
    let largest_side = pixels_each.isqrt().clamp(1, LARGEST_SIDE);

    let mut pictures = Vec::new();
    let costed = prompt.pictures().zip(prompt.picture_costs());
    for (index, ((picture, layout), cost)) in costed.enumerate() {
        let _decoding = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
        let views = layout.views(decode(call, picture, index)?);
        let tokens_with = |options| match prompts.picture_cost(cost.size, index, options) {
            Ok(other) => other.tokens,
            Err(_) => cost.tokens,
        };
        let describe = |view| ViewPreview::new(view, largest_side);
        pictures.push(PicturePreview {
            width: cost.size.width,
            height: cost.size.height,
            tokens: cost.tokens,
            min_tokens: tokens_with(&smallest),
            max_tokens: tokens_with(&largest),
            views: views.into_iter().map(describe).collect(),
        });
    }
    let preview = Preview {
        count: prompt.tokens().len(),
        max_model_len: prompts.context(),
        pictures,
    };
    Ok(Json(preview).into_response())
}
