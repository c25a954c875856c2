//! How long an answer is sure to be, before it is generated.

use tapetum_engine::Request;

/// `context` is the model's. A grammar or a beam search may end an answer at any token.
pub fn fewest_tokens(request: &Request, context: usize) -> usize {
    if request.guidance.grammar.is_some() || request.beams.is_some() {
        return 0;
    }
    let stopping = &request.stopping;
    let room = context.saturating_sub(request.prompt.tokens().len());
    let most = stopping.max_tokens.unwrap_or(room).min(room);
    let has_stop_rule =
        !stopping.tokens.is_empty() || !stopping.texts.is_empty() || stopping.repetition.is_some();
    if stopping.ignore_end_tokens && !has_stop_rule {
        most
    } else {
        most.min(stopping.min_tokens)
    }
}
