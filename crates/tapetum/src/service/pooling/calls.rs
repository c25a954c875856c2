//! The two calls to a pooling model. Each makes all of its prompts before it submits any.

use std::sync::Arc;
use std::time::Instant;

use tapetum_engine::{Owner, Part, Prompt, Request, Sampling, Start};

use super::drafts::Drafter;
use super::request::{Item, Pairs, PoolingOptions, check_shared_bytes};
use super::results::{Finishing, Label, Pending, Pooling};
use super::truncation::shorten_texts;
use crate::service::admission::Admission;
use crate::service::error::{Error, Kind, Result};
use crate::service::input::Piece;
use crate::service::models::Served;
use crate::service::options::MediaOptions;

/// The names under which sentence-transformers looks for the instruction of each side.
const QUERY_NAMES: &[&str] = &["query"];
const DOCUMENT_NAMES: &[&str] = &["document", "passage", "corpus"];

fn labels(noun: &'static str, count: usize) -> impl Iterator<Item = Label> {
    (0..count).map(move |index| Label {
        noun,
        index: (count > 1).then_some(index),
    })
}

/// A request's prompts, as they are made.
struct Prompts<'a> {
    drafter: &'a Drafter<'a>,
    made: Vec<(Label, Prompt)>,
    /// It is set if an input has yet to be downloaded. The later ones then have their URLs listed too.
    unmade: Option<Error>,
}

impl<'a> Prompts<'a> {
    fn new(drafter: &'a Drafter<'a>) -> Self {
        Self {
            drafter,
            made: Vec::new(),
            unmade: None,
        }
    }

    /// Returns `None` if the work has to wait for a download.
    fn attempt<T>(&mut self, label: Label, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let admission = self.drafter.admission;
        admission.check_caller()?;
        match work() {
            Ok(value) => Ok(Some(value)),
            Err(error) if admission.awaits_downloads() => {
                self.unmade = Some(error);
                Ok(None)
            }
            Err(error) => Err(label.blame(error)),
        }
    }

    fn add(&mut self, label: Label, make: impl FnOnce() -> Result<Prompt>) -> Result<()> {
        let drafter = self.drafter;
        let Some(prompt) = self.attempt(label, make)? else {
            return Ok(());
        };
        // The engine keeps a second copy of the tokens.
        let bytes = 2 * size_of_val(prompt.tokens()) + prompt.text().len();
        if drafter.admission.lease.fetched.grow(bytes).is_none() {
            let message = "the prompts do not fit the memory that is left for waiting requests \
                           (--max-waiting-bytes); send fewer inputs at a time, or try again";
            return Err(Error::new(Kind::Overloaded, message));
        }
        self.made.push((label, prompt));
        Ok(())
    }

    /// Loads a query or a document. For a reranker, both vLLM and Qwen's own code put its media before its text.
    fn load_side(
        &mut self,
        label: Label,
        mut pieces: Vec<Piece>,
        most_tokens: Option<usize>,
    ) -> Result<Vec<Part>> {
        let drafter = self.drafter;
        let loaded = self.attempt(label, || {
            if drafter.pooling.is_reranker() {
                pieces.sort_by_key(|piece| piece.text().is_some());
            }
            if let Some(most) = most_tokens {
                shorten_texts(&mut pieces, most, &drafter.model.spec().tokenizer)?;
            }
            drafter.load(pieces)
        })?;
        // A side that is missing spoils only a first attempt, whose prompts are dropped.
        Ok(loaded.unwrap_or_default())
    }

    fn submit(self, model: &Arc<Served>, finishing: Finishing) -> Result<Pooling> {
        if let Some(error) = self.unmade {
            return Err(error);
        }
        let admission = self.drafter.admission;
        let owner = Owner {
            key: admission.key.0,
            ..Owner::unique()
        };
        let mut pending = Vec::new();
        for (label, prompt) in self.made {
            let mut request = Request::new(prompt, Sampling::new(&model.defaults));
            request.owner = owner;
            request.adapter = model.adapter.clone();
            request.cache_salt = format!("{} {}", admission.key.0, self.drafter.options.cache_salt);
            request.reply_memory = Arc::clone(&admission.reply_memory);
            request.lease = Some(Arc::clone(&admission.lease) as _);
            pending.push(Pending {
                label,
                prompt: Arc::clone(&request.prompt),
                model: Arc::clone(model),
                arrived: admission.arrived,
                submitted: Instant::now(),
                start: Start::default(),
                finished: None,
                events: model.engine.pool(request)?,
            });
        }
        Ok(Pooling {
            pending,
            finishing,
            memory: Arc::clone(&admission.reply_memory),
            logs_answer: admission.service.settings.logs_answers,
        })
    }
}

impl Drafter<'_> {
    fn check_count(&self, field: &str, count: usize) -> Result<()> {
        let most = self.admission.service.settings.limits.pooled_inputs;
        if !(1..=most).contains(&count) {
            let problem = format!(
                "is a list of {count}, but must have from 1 to {most} items (--max-client-batch-size)"
            );
            return Err(Error::in_field(field, problem));
        }
        Ok(())
    }

    fn dimensions(&self) -> Result<usize> {
        let width = self.model.spec().decoder().width();
        let Some(asked) = self.options.dimensions else {
            return Ok(self.pooling.dimensions.unwrap_or(width));
        };
        let trained = &self.pooling.allowed_dimensions;
        let allowed = if !(1..=width).contains(&asked) {
            format!("a whole number from 1 to {width}")
        } else if !trained.is_empty() && !trained.contains(&asked) {
            format!("one of {trained:?}")
        } else {
            return Ok(asked);
        };
        let problem = format!("is {asked}, but must be {allowed} for this model");
        Err(Error::in_field("dimensions", problem))
    }

    fn use_activation(&self) -> bool {
        let usual = self.pooling.use_activation;
        self.options.use_activation.unwrap_or(usual)
    }

    fn score_together(&self, pairs: Pairs, prompts: &mut Prompts<'_>) -> Result<Finishing> {
        if self.options.dimensions.is_some() {
            return Err(Error::in_field(
                "dimensions",
                "is for embeddings, and a reranker makes none",
            ));
        }
        let guidance = self.guidance(&[])?;
        let template = self.pair_template()?;
        let mut queries = Vec::new();
        for (label, query) in labels("query", pairs.queries.len()).zip(pairs.queries) {
            queries.push(prompts.load_side(label, query, self.options.query_tokens)?);
        }
        let documents = labels("document", pairs.documents.len()).zip(pairs.documents);
        for ((label, document), query) in documents.zip(queries.iter().cycle()) {
            let document = prompts.load_side(label, document, self.options.document_tokens)?;
            prompts.add(label, || {
                self.fit_pair(query, document, guidance, template.as_ref())
            })?;
        }
        Ok(Finishing::Scores {
            uses_sigmoid: self.use_activation(),
        })
    }

    fn score_by_cosine(&self, pairs: Pairs, prompts: &mut Prompts<'_>) -> Result<Finishing> {
        let finishing = Finishing::Cosines {
            dimensions: self.dimensions()?,
            queries: pairs.queries.len(),
        };
        let template = self.own_template()?;
        let guidance = self.guidance(QUERY_NAMES)?;
        for (label, query) in labels("query", pairs.queries.len()).zip(pairs.queries) {
            let parts = prompts.load_side(label, query, self.options.query_tokens)?;
            prompts.add(label, || {
                self.fit(self.content(parts, guidance, template.as_ref())?)
            })?;
        }
        let guidance = self.usual_guidance(DOCUMENT_NAMES);
        for (label, document) in labels("document", pairs.documents.len()).zip(pairs.documents) {
            let parts = prompts.load_side(label, document, self.options.document_tokens)?;
            prompts.add(label, || {
                self.fit(self.content(parts, guidance, template.as_ref())?)
            })?;
        }
        Ok(finishing)
    }
}

impl Admission {
    fn drafter<'a>(
        &'a self,
        model: &'a Served,
        media: &'a MediaOptions,
        options: &'a PoolingOptions,
    ) -> Result<Drafter<'a>> {
        let Some(pooling) = &model.spec().pooling else {
            return Err(Error::invalid(
                "this model generates text, and gives no embeddings or scores; for those, load it with --runner \
                 pooling",
            ));
        };
        Ok(Drafter {
            admission: self,
            model,
            pooling,
            media,
            options,
        })
    }

    /// Blocks while it loads the media and builds the prompts.
    pub fn embed(
        &self,
        model: &Arc<Served>,
        items: Vec<Item>,
        media: &MediaOptions,
        options: &PoolingOptions,
    ) -> Result<Pooling> {
        let drafter = self.drafter(model, media, options)?;
        if drafter.pooling.is_reranker() {
            return Err(Error::invalid(
                "this model is a reranker (/v1/rerank or /v1/score), and gives no embeddings",
            ));
        }
        drafter.check_count("input", items.len())?;
        check_shared_bytes(options.shared_bytes(), items.len())?;
        let finishing = Finishing::Embeddings {
            dimensions: drafter.dimensions()?,
            normalizes: drafter.use_activation(),
        };
        let guidance = drafter.guidance(&[])?;
        let template = drafter.own_template()?;
        let mut prompts = Prompts::new(&drafter);
        for (label, item) in labels("input", items.len()).zip(items) {
            prompts.add(label, || {
                drafter.fit(drafter.item(item, guidance, template.as_ref())?)
            })?;
        }
        prompts.submit(model, finishing)
    }

    /// Scores pairs with a reranker, or else by the cosine of their embeddings. It blocks as [`Admission::embed`] does.
    pub fn score(
        &self,
        model: &Arc<Served>,
        pairs: Pairs,
        media: &MediaOptions,
        options: &PoolingOptions,
    ) -> Result<Pooling> {
        let drafter = self.drafter(model, media, options)?;
        let count = pairs.documents.len();
        drafter.check_count("documents", count)?;
        let shared_query: usize = match &pairs.queries[..] {
            [query] => query.iter().filter_map(Piece::text).map(str::len).sum(),
            queries if queries.len() == count => 0,
            queries => {
                return Err(Error::invalid(format!(
                    "there are {} queries for {count} document(s); give one, or one for each",
                    queries.len()
                )));
            }
        };
        check_shared_bytes(options.shared_bytes() + shared_query, count)?;
        let mut prompts = Prompts::new(&drafter);
        let finishing = if drafter.pooling.is_reranker() {
            drafter.score_together(pairs, &mut prompts)?
        } else {
            drafter.score_by_cosine(pairs, &mut prompts)?
        };
        prompts.submit(model, finishing)
    }
}
