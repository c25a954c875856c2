//! The headers of TGI's replies.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue};

use crate::server::shrinking::Shrinking;
use crate::service::Generation;

/// Those that are known before the answer.
pub fn opening(generation: &Generation, characters: usize, is_on_gpu: bool) -> HeaderMap {
    // TGI's router says this when its launcher has not named the cards.
    let compute_type = if is_on_gpu { "gpu+optimized" } else { "cpu" };
    let mut headers = Shrinking::of(&generation.prompt).headers();
    headers.insert("x-compute-type", HeaderValue::from_static(compute_type));
    headers.insert("x-compute-characters", characters.into());
    if generation.is_wrapped_in_turn {
        headers.insert("x-chat-template", HeaderValue::from_static("applied"));
    }
    headers
}

/// Adds the times and the counts of an answer that has finished.
pub fn add_timings(headers: &mut HeaderMap, generation: &Generation) {
    let total = generation.arrived.elapsed();
    let validation = generation.submitted - generation.arrived;
    let queued = generation.start.queued;
    let inference = total.saturating_sub(validation + queued);
    let per_token = inference.div_f64(generation.generated as f64);

    if let Ok(seconds) = total.as_secs_f64().to_string().try_into() {
        headers.insert("x-compute-time", seconds);
    }
    let milliseconds = |time: Duration| HeaderValue::from(time.as_millis() as u64);
    headers.insert("x-total-time", milliseconds(total));
    headers.insert("x-validation-time", milliseconds(validation));
    headers.insert("x-queue-time", milliseconds(queued));
    headers.insert("x-inference-time", milliseconds(inference));
    headers.insert("x-time-per-token", milliseconds(per_token));
    headers.insert("x-prompt-tokens", generation.prompt.tokens().len().into());
    headers.insert("x-generated-tokens", generation.generated.into());
}
