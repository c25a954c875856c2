//! Ollama's API.

mod answer;
mod chat;
mod context;
mod embed;
mod generate;
mod loading;
mod messages;
mod models;
mod options;
mod reply;

pub use self::loading::{model_key, only_unloads};
use self::reply::Reply;
use super::route::{Route, describing, immediate, staged};

pub fn routes() -> Vec<Route> {
    vec![
        Route::post::<chat::ChatRequest>(
            "/api/chat",
            "Answer a conversation, as Ollama does",
            staged(chat::prepare, answer::respond),
        )
        .replying::<Reply>()
        .streaming_lines::<Reply>(),
        Route::post::<generate::GenerateRequest>(
            "/api/generate",
            "Answer a prompt, as Ollama does",
            staged(generate::prepare, answer::respond),
        )
        .replying::<Reply>()
        .streaming_lines::<Reply>(),
        Route::post::<embed::EmbedRequest>(
            "/api/embed",
            "Embed texts, as Ollama does",
            staged(embed::prepare, embed::respond),
        )
        .replying::<embed::Embeddings>(),
        Route::post::<embed::EmbeddingRequest>(
            "/api/embeddings",
            "Embed one text",
            staged(embed::prepare_one, embed::respond_one),
        )
        .replying::<embed::Embedding>(),
        Route::get("/api/tags", "The models that are served", models::tags)
            .replying::<models::Listing>(),
        Route::get("/api/ps", "The models that are loaded", models::running)
            .replying::<models::Listing>(),
        Route::post::<models::NameFields>(
            "/api/show",
            "Describe a model, without loading it",
            describing(models::prepare_show, models::show),
        )
        .replying::<models::Shown>(),
        Route::post::<models::NameFields>(
            "/api/pull",
            "Load a model that is served",
            immediate(models::pull),
        )
        .replying::<models::Pulled>(),
        Route::get(
            "/api/version",
            "The version of Ollama whose API this is",
            models::version,
        )
        .replying::<models::Version>(),
    ]
}
