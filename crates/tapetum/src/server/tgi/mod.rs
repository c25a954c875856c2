//! The API of Text Generation Inference.

mod generate;
mod headers;
mod info;
mod invocations;
mod reply;
mod request;
pub mod tokens;

use self::reply::{GenerateReply, StreamEvent};
use self::request::{GenerateRequest, RootRequest};
use super::openai::chat::ChatPrompt;
use super::route::{Route, immediate, staged};

/// All but `/tokenize`, which it shares with vLLM.
pub fn routes() -> Vec<Route> {
    vec![
        Route::post::<RootRequest>(
            "/",
            "TGI: a list of one answer, or a stream",
            staged(generate::prepare_at_root, generate::respond),
        )
        .replying::<[GenerateReply; 1]>()
        .streaming::<StreamEvent>(),
        Route::post::<GenerateRequest>(
            "/generate",
            "TGI: one answer",
            staged(generate::prepare_whole, generate::respond),
        )
        .replying::<GenerateReply>(),
        Route::post::<GenerateRequest>(
            "/generate_stream",
            "TGI: a stream of tokens",
            staged(generate::prepare_stream, generate::respond),
        )
        .streaming::<StreamEvent>(),
        Route::post::<ChatPrompt>(
            "/chat_tokenize",
            "TGI: a conversation's text and tokens",
            immediate(tokens::chat_tokenize),
        )
        .replying::<tokens::ChatTokenized>(),
        invocations::route(),
        Route::get("/info", "TGI: the model and the limits", info::info).replying::<info::Info>(),
    ]
}
