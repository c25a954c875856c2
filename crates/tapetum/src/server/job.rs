//! One engine request on its way through the server, with its timings for the metrics and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use tapetum_engine::{Choice, Event, Finish, Generation, Prompt, Request, Start, Token};

use super::app::App;
use super::call::Call;
use super::error::ApiResult;
use super::metrics::{self, Outcome};
use super::models::Served;

pub struct Job {
    pub model: Arc<Served>,
    pub prompt: Arc<Prompt>,
    pub start: Start,
    pub arrived: Instant,
    pub submitted: Instant,
    /// Since it arrived.
    pub first_token: Duration,
    /// Tokens so far, of all choices.
    pub generated: usize,
    app: Arc<App>,
    generation: Generation,
    /// For each choice, when its last token came, and how it ended.
    choices: Vec<(Option<Instant>, Option<Finish>)>,
}

impl Job {
    pub fn submit(call: &Call, model: &Arc<Served>, mut request: Request) -> ApiResult<Self> {
        request.lease = Some(Arc::clone(&call.lease) as _);
        request.cache_salt = format!("{} {}", call.key.0, request.cache_salt);
        request.stopping.texts.extend(model.config.stop_texts.iter().cloned());
        let (prompt, choices) = (Arc::clone(&request.prompt), vec![(None, None); request.choices]);
        Ok(Self {
            generation: model.engine.generate(request)?,
            model: Arc::clone(model),
            app: Arc::clone(&call.app),
            start: Start::default(),
            arrived: call.arrived,
            submitted: Instant::now(),
            first_token: Duration::ZERO,
            generated: 0,
            prompt,
            choices,
        })
    }

    /// Waits until the prompt is done, so that a picture which cannot be decoded still gets an error status.
    pub async fn begin(&mut self) -> ApiResult<()> {
        while let Some(event) = self.generation.next().await {
            if let Event::Start(start) = event? {
                (self.start, self.first_token) = (start, self.arrived.elapsed());
                metrics::first_token(self.model.name(), self.first_token);
                break;
            }
        }
        Ok(())
    }

    pub async fn next(&mut self) -> ApiResult<Option<Token>> {
        while let Some(event) = self.generation.next().await {
            let Event::Token(token) = event? else { continue };
            let (last, finish) = &mut self.choices[token.choice];
            metrics::token(self.model.name(), last.replace(Instant::now()).map(|last| last.elapsed()));
            finish.clone_from(&token.finish);
            self.generated += 1;
            return Ok(Some(token));
        }
        Ok(None)
    }

    pub async fn collect(&mut self) -> ApiResult<Vec<Choice>> {
        let mut choices = vec![Choice::default(); self.choices.len()];
        while let Some(token) = self.next().await? {
            choices[token.choice].tokens.push(token);
        }
        Ok(choices)
    }

    /// Pictures are never shrunk silently: a reply says so in a field, and in a header.
    pub fn note_shrinking(&self, reply: &mut Value) {
        if let Some(budget) = self.prompt.shrunk_to() {
            reply["images_shrunk_to_tokens"] = budget.into();
        }
    }

    pub fn headers(&self) -> axum::http::HeaderMap {
        let shrunk = self
            .prompt
            .shrunk_to()
            .map(|budget| (axum::http::HeaderName::from_static("x-images-shrunk-to-tokens"), budget.into()));
        shrunk.into_iter().collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let reason = |(_, finish): &(_, Option<Finish>)| match finish {
            Some(Finish::Length) => "length",
            Some(_) => "stop",
            None => "abort",
        };
        let outcome = Outcome {
            model: self.model.name(),
            reasons: self.choices.iter().map(reason).collect(),
            prompt_tokens: self.prompt.tokens().len(),
            cached_tokens: self.start.cached_tokens,
            generated: self.generated,
            queued: self.start.queued,
            total: self.arrived.elapsed(),
        };
        metrics::finished(&outcome);
        if self.app.settings.logs_answers {
            let Outcome { model, prompt_tokens, cached_tokens, generated, total, .. } = outcome;
            let (finish, seconds) = (outcome.reasons[0], total.as_millis() as f64 / 1e3);
            tracing::info!(model, prompt_tokens, cached_tokens, generated, finish, seconds, "answered");
        }
    }
}
