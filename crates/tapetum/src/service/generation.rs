//! One prompt's answers on their way from the engine, with their timings for the metrics and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tapetum_engine::{
    Choice, Event, Finish, PredictionCounts, Prompt, ReplyMemory, Request, Scoring, Start, Token,
};
use tapetum_models::ModelSpec;
use tapetum_models::chat::{Delta, Output, Reader};

use super::admission::Admission;
use super::error::Result;
use super::fewest_tokens::fewest_tokens;
use super::metrics::{self, Outcome};
use super::models::Served;

/// How much of a prompt is done.
#[derive(Clone, Copy)]
pub struct PromptProgress {
    pub tiles: usize,
    pub tokens: usize,
}

#[derive(Clone, Default)]
struct ChoiceProgress {
    tokens: usize,
    last_token: Option<Instant>,
    finish: Option<Finish>,
}

/// Dropping it cancels the work.
pub struct Generation {
    pub spec: Arc<ModelSpec>,
    pub prompt: Arc<Prompt>,
    /// Whether a raw prompt has been made a user's turn.
    pub is_wrapped_in_turn: bool,
    /// Whether the request has named the function to call.
    pub is_call_named: bool,
    /// The log-probabilities that the request has asked for.
    pub scoring: Scoring,
    /// It is known once [`Generation::begin`] has returned.
    pub start: Start,
    pub arrived: Instant,
    pub submitted: Instant,
    /// The time from its arrival to its first token.
    pub first_token: Duration,
    /// The tokens so far, of all choices.
    pub generated: usize,
    /// The tokens of reasoning among those that have been read, of all choices.
    pub reasoning_tokens: usize,
    /// What has become of the tokens that were drafted from predictions, so far and of all choices.
    pub prediction: PredictionCounts,
    /// Each choice is sure to have this many tokens.
    pub fewest_tokens: usize,
    /// What the whole reply holds, with the answers to its other prompts.
    pub memory: Arc<ReplyMemory>,
    /// It keeps the model loaded.
    model: Option<Arc<Served>>,
    model_name: String,
    logs_answer: bool,
    reasons: bool,
    events: tapetum_engine::Generation,
    /// One for each choice that is drawn.
    progress: Vec<ChoiceProgress>,
    /// One for each choice that is returned.
    readers: Vec<Reader>,
}

impl Generation {
    pub(super) fn start(
        admission: &Admission,
        model: &Arc<Served>,
        mut request: Request,
        readers: Vec<Reader>,
    ) -> Result<Self> {
        request.adapter = model.adapter.clone();
        Ok(Self {
            spec: Arc::clone(model.engine.prompts().spec()),
            prompt: Arc::clone(&request.prompt),
            is_wrapped_in_turn: false,
            is_call_named: false,
            scoring: request.scoring,
            start: Start::default(),
            arrived: admission.arrived,
            submitted: Instant::now(),
            first_token: Duration::ZERO,
            generated: 0,
            reasoning_tokens: 0,
            prediction: PredictionCounts::default(),
            fewest_tokens: fewest_tokens(&request, model.engine.prompts().context()),
            memory: Arc::clone(&request.reply_memory),
            model: Some(Arc::clone(model)),
            model_name: model.name().to_owned(),
            logs_answer: admission.service.settings.logs_answers,
            reasons: request.guidance.reasoning.is_some(),
            progress: vec![ChoiceProgress::default(); request.choices],
            readers,
            events: model.engine.generate(request)?,
        })
    }

    /// How many choices are returned.
    pub fn choices(&self) -> usize {
        self.readers.len()
    }

    pub fn is_finished(&self) -> bool {
        self.progress.iter().all(|choice| choice.finish.is_some())
    }

    /// Whether its answers are read for reasoning.
    pub fn reasons(&self) -> bool {
        self.reasons
    }

    /// Splits the next tokens of a returned choice into reasoning, text and calls. Each token is read once, in order.
    pub fn read_deltas(&mut self, choice: usize, tokens: &[Token]) -> Vec<Delta> {
        let reader = &mut self.readers[choice];
        let mut deltas = Vec::new();
        for token in tokens {
            let was_reasoning = reader.is_reasoning();
            deltas.extend(reader.read(&token.text, token.finish.is_some()));
            // The markers at its ends do not count.
            self.reasoning_tokens += usize::from(was_reasoning && reader.is_reasoning());
        }
        deltas
    }

    /// Like [`Generation::read_deltas`], for all the tokens of a choice.
    pub fn read_output(&mut self, choice: usize, tokens: &[Token]) -> Output {
        self.read_deltas(choice, tokens).into_iter().collect()
    }

    /// Whether a call has begun in what has been read of a choice.
    pub fn has_calls(&self, choice: usize) -> bool {
        self.readers[choice].has_calls()
    }

    /// From now on it does not keep the model loaded, and ends with an error if the model is dropped.
    pub fn release_model(&mut self) {
        self.model = None;
    }

    /// Waits until the prompt is done, so that a picture which cannot be decoded fails before any token is passed on.
    pub async fn begin(&mut self) -> Result<()> {
        self.begin_reporting(|_| {}).await
    }

    /// Like [`Generation::begin`], and reports how far the prompt has come after each step.
    pub async fn begin_reporting(&mut self, mut report: impl FnMut(PromptProgress)) -> Result<()> {
        while let Some(event) = self.events.next().await {
            match event? {
                Event::Progress { tiles, tokens } => report(PromptProgress { tiles, tokens }),
                Event::Start(start) => {
                    self.start = start;
                    self.first_token = self.arrived.elapsed();
                    metrics::record_first_token(&self.model_name, self.first_token);
                    break;
                }
                Event::Token(_) | Event::Pooled(_) => {}
            }
        }
        Ok(())
    }

    /// The next token of any choice, or `None` once all have finished.
    pub async fn next(&mut self) -> Result<Option<Token>> {
        while let Some(event) = self.events.next().await {
            let Event::Token(token) = event? else {
                continue;
            };
            let progress = &mut self.progress[token.choice];
            let last_token = progress.last_token.replace(Instant::now());
            let since_last = last_token.map(|last| last.elapsed());
            metrics::record_token(&self.model_name, since_last);
            progress.tokens += 1;
            progress.finish.clone_from(&token.finish);
            self.generated += 1;
            self.prediction += token.prediction;
            return Ok(Some(token));
        }
        Ok(None)
    }

    /// Waits for the whole answers. If more were drawn than are to be returned, it keeps the likeliest.
    pub async fn collect(&mut self) -> Result<Vec<Choice>> {
        let mut choices = vec![Choice::default(); self.progress.len()];
        while let Some(token) = self.next().await? {
            self.memory.hold(token.bytes())?;
            choices[token.choice].tokens.push(token);
        }
        if choices.len() > self.choices() {
            choices.sort_by(|a, b| b.logprob().total_cmp(&a.logprob()));
            choices.truncate(self.choices());
        }
        Ok(choices)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let reason = |progress: &ChoiceProgress| match progress.finish {
            Some(Finish::Length) => "length",
            Some(Finish::Repetition) => "repetition",
            Some(_) => "stop",
            None => "abort",
        };
        let scheduled = self.submitted + self.start.queued;
        let first_token = self.arrived + self.first_token;
        let last_token = self
            .progress
            .iter()
            .filter_map(|choice| choice.last_token)
            .max();
        let longest = self.progress.iter().map(|choice| choice.tokens).max();
        let outcome = Outcome {
            model: &self.model_name,
            reasons: self.progress.iter().map(reason).collect(),
            prompt_tokens: self.prompt.tokens().len(),
            cached_tokens: self.start.cached_tokens,
            generated: self.generated,
            longest: longest.unwrap_or(0),
            queued: self.start.queued,
            prefill: first_token.duration_since(scheduled),
            decode: last_token
                .unwrap_or(first_token)
                .duration_since(first_token),
            total: self.arrived.elapsed(),
        };
        metrics::record_outcome(&outcome);
        if self.logs_answer {
            tracing::info!(
                model = outcome.model,
                prompt_tokens = outcome.prompt_tokens,
                cached_tokens = outcome.cached_tokens,
                generated = outcome.generated,
                finish = outcome.reasons[0],
                seconds = outcome.total.as_millis() as f64 / 1e3,
                "answered"
            );
        }
    }
}
