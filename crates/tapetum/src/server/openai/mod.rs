//! The OpenAI API, with vLLM's extensions.

pub mod chat;
pub mod completions;
pub mod logprobs;
mod models;
pub mod pooling;
mod reply;
mod responses;
pub mod tokens;

pub use self::reply::new_id;
use super::route::{Route, immediate, staged};

/// All but `/tokenize`, which it shares with TGI.
pub fn routes() -> Vec<Route> {
    let mut routes = Vec::new();
    for prefix in ["/v1", ""] {
        routes.extend([
            Route::post::<chat::ChatRequest>(
                &format!("{prefix}/chat/completions"),
                "Answer a conversation",
                staged(chat::prepare, chat::respond),
            )
            .replying::<chat::ChatCompletion>()
            .streaming::<chat::ChatChunk>(),
            Route::post::<completions::CompletionRequest>(
                &format!("{prefix}/completions"),
                "Continue raw prompts",
                staged(completions::prepare, completions::respond),
            )
            .replying::<completions::Completion>()
            .streaming::<completions::Completion>(),
            Route::get(
                &format!("{prefix}/models"),
                "The models that are served",
                models::list,
            )
            .replying::<models::ModelList>(),
            Route::get(
                &format!("{prefix}/models/{{*name}}"),
                "One model, whose name may have slashes",
                models::find,
            )
            .replying::<models::ModelCard>(),
        ]);
    }
    routes.extend([
        Route::post::<responses::ResponseRequest>(
            "/v1/responses",
            "Answer an input, without stored state",
            staged(responses::prepare, responses::respond),
        )
        .replying::<responses::ResponseObject>()
        .streaming::<responses::ResponseEvent>(),
        Route::post::<tokens::DetokenizeRequest>(
            "/detokenize",
            "The text of tokens",
            immediate(tokens::detokenize),
        )
        .replying::<tokens::Detokenized>(),
    ]);
    routes.extend(pooling::routes());
    routes
}
