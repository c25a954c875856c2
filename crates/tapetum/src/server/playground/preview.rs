//! `/ui/preview`: a chat's token count, and each picture's pixels, tiles and range of costs.

use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};
use tapetum_engine::PictureOptions;
use tapetum_media::{Filter, Reframe, Size};
use tapetum_models::View;

use crate::server::call::Call;
use crate::server::{openai, pictures};
use crate::service::Result;

/// Views are scaled down to this many pixels a side, and to fewer if there are many.
const LARGEST_SIDE: usize = 768;
const MOST_PIXELS: usize = 16 * LARGEST_SIDE * LARGEST_SIDE;

/// Previews decode one picture at a time, however many are asked for.
static DECODING: Mutex<()> = Mutex::new(());

fn describe(View { pixels, tiles }: View, largest_side: usize) -> Value {
    let Size { width, height } = pixels.size();
    let shown = |side: usize| side.min(side * largest_side / width.max(height)).max(1);
    let image = pixels
        .reframe(&Reframe::resize(
            Size::new(shown(width), shown(height)),
            Filter::Bicubic,
        ))
        .to_data_url();
    json!({"width": width, "height": height, "image": image, "tiles": tiles})
}

pub fn preview(call: &Call) -> Result<Value> {
    let model = call.model()?;
    let (prompt, prompts) = (openai::chat_prompt(call, &model)?, model.engine.prompts());
    // What a request gets that has no budget of its own.
    let max_tokens = call.app.service.settings.pictures.max_tokens;
    let largest = PictureOptions {
        max_tokens,
        ..pictures::read_options(call, &call.body())?
    };
    let smallest = PictureOptions {
        layout: largest.layout.clone().with_side_limit(Some(1)),
        max_tokens: None,
        ..largest
    };
    let side = (MOST_PIXELS / prompt.pictures().count().max(1))
        .isqrt()
        .clamp(1, LARGEST_SIDE);
    let mut described = Vec::new();
    for (index, ((picture, layout), cost)) in
        prompt.pictures().zip(prompt.picture_costs()).enumerate()
    {
        let _turn = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
        let decode = async {
            picture
                .decode()
                .map_err(|error| tapetum_engine::Error::picture(index, error).into())
        };
        let pixels = call.admission.while_awaited(decode)?;
        let tokens = |options| {
            prompts
                .picture_cost(cost.size, index, options)
                .map_or(cost.tokens, |cost| cost.tokens)
        };
        let views: Vec<Value> = layout
            .views(pixels)
            .into_iter()
            .map(|view| describe(view, side))
            .collect();
        described.push(json!({
            "width": cost.size.width, "height": cost.size.height, "tokens": cost.tokens,
            "min_tokens": tokens(&smallest), "max_tokens": tokens(&largest), "views": views,
        }));
    }
    Ok(
        json!({"count": prompt.tokens().len(), "max_model_len": prompts.context(), "pictures": described}),
    )
}
