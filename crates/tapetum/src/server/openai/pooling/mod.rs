//! The routes of pooling models: OpenAI's embeddings, vLLM's scores, and Jina's and Cohere's reranking.

mod embeddings;
mod reply;
mod rerank;
mod score;

pub use self::embeddings::{EmbeddingList, Encoding};
pub use self::score::ScoreList;
use crate::server::route::{Route, staged};

pub fn routes() -> Vec<Route> {
    let mut routes = Vec::new();
    for prefix in ["/v1", ""] {
        routes.extend([
            Route::post::<embeddings::EmbeddingRequest>(
                &format!("{prefix}/embeddings"),
                "Embed texts, pictures or conversations",
                staged(embeddings::prepare, embeddings::respond),
            )
            .replying::<EmbeddingList>(),
            Route::post::<score::ScoreRequest>(
                &format!("{prefix}/score"),
                "Score pairs of a query and a document",
                staged(score::prepare, score::respond),
            )
            .replying::<ScoreList>(),
        ]);
    }
    for prefix in ["/v1", "/v2", ""] {
        let route = Route::post::<rerank::RerankRequest>(
            &format!("{prefix}/rerank"),
            "Order documents by how well they answer a query",
            staged(rerank::prepare, rerank::respond),
        );
        routes.push(route.replying::<rerank::Ranking>());
    }
    routes
}
