//! What a pooling model does with each picture, page, document or clip in a folder: it embeds it, or scores it against
//! a query.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::value::to_raw_value;
use tapetum_media::{Medium, Rgb, Size};

use super::ending::{Ending, FormatKind};
use super::question::Question;
use super::response::{PendingResponse, Response};
use crate::cli::files::piece_of;
use crate::server::{EmbeddingList, Encoding, ScoreList};
use crate::service::{
    self, Instruction, Item, LocalService, Pairs, Piece, Pooled, Pooling, PoolingOptions, Served,
    Source, block_on,
};

pub struct PoolingJob<'a> {
    local: &'a LocalService,
    model: Arc<Served>,
    is_reranker: bool,
    /// `--prompt`, which is a reranker's query or an embedding model's instruction. It is empty if it is not given.
    prompt: &'a str,
}

impl<'a> PoolingJob<'a> {
    /// Returns `None` if the model generates. What is refused would otherwise be an error for every picture.
    pub fn new(local: &'a LocalService, question: &'a Question) -> Result<Option<Self>> {
        let model = local.service().models.get(None);
        let model = model.map_err(|error| anyhow!(error.message))?;
        let Some(pooling) = &model.spec().pooling else {
            return Ok(None);
        };
        ensure!(
            question.schema.is_none()
                && question.max_tokens.is_none()
                && question.temperature == 0.0,
            "--json-schema, --max-tokens and --temperature are for a model that generates text"
        );
        let job = Self {
            local,
            is_reranker: pooling.is_reranker(),
            model,
            prompt: &question.prompt,
        };
        ensure!(
            !(job.is_reranker && job.prompt.is_empty()),
            "this model is a reranker, so give the query with --prompt"
        );
        // The trial is cancelled once its prompt is made, since its picture may take long.
        let pixel = Rgb::new(Size::new(1, 1), vec![0; 3]);
        match job.submit(Piece::picture(Source::Pixels(pixel))) {
            Err(error) if !matches!(error.kind, service::Kind::PromptLength { .. }) => {
                Err(anyhow!(error.message))
            }
            _ => Ok(Some(job)),
        }
    }

    /// An embedding is that of `/v1/embeddings` for an `input` that is the medium alone.
    fn submit(&self, medium: Piece) -> service::Result<Pooling> {
        let model = Arc::clone(&self.model);
        let is_reranker = self.is_reranker;
        let prompt = self.prompt.to_owned();
        block_on(self.local.pool(move |admission| {
            let media = &admission.service.settings.media;
            if is_reranker {
                let pairs = Pairs {
                    queries: vec![vec![Piece::Text(prompt)]],
                    documents: vec![vec![medium]],
                };
                return admission.score(&model, pairs, media, &PoolingOptions::default());
            }
            let options = PoolingOptions {
                instruction: (!prompt.is_empty()).then_some(Instruction::Text(prompt)),
                ..PoolingOptions::default()
            };
            let items = vec![Item::Content(vec![medium])];
            admission.embed(&model, items, media, &options)
        }))
    }

    /// Returns once the engine has the request.
    pub fn send(&self, medium: Medium) -> PendingResponse {
        let submitted = self.submit(piece_of(medium));
        let name = self.model.name().to_owned();
        let is_reranker = self.is_reranker;
        let task = self.local.runtime().spawn(async move {
            let pooled = match results(submitted).await {
                Ok(pooled) => pooled,
                Err(error) => return Response::refusal(&error),
            };
            let body = if is_reranker {
                to_raw_value(&ScoreList::new(&name, &pooled))?
            } else {
                to_raw_value(&EmbeddingList::new(&name, &pooled, Encoding::Float))?
            };
            Response::answer(body, Ending::Whole, FormatKind::Text)
        });
        Box::new(|| block_on(task).context("the engine has stopped")?)
    }
}

async fn results(submitted: service::Result<Pooling>) -> service::Result<Pooled> {
    submitted?.collect().await
}
