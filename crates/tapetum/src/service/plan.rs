//! A request's options with its model's defaults filled in, and its format compiled.

use std::sync::Arc;

use tapetum_engine::{BannedSequences, Beams, Owner, Prompt, Sampling};

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::generation::Generation;
use super::input::Conversation;
use super::models::Served;
use super::options::{GenerationOptions, SamplingOptions, Truncation};
use super::predictions::Predictions;
use super::prompts::Origin;
use super::steering::Steering;

/// It may be submitted with any number of prompts.
pub struct Plan<'a> {
    pub options: GenerationOptions,
    admission: &'a Admission,
    model: Arc<Served>,
    /// All of the plan's prompts have one share of the engine.
    owner: Owner,
    sampling: Sampling,
    predictions: Predictions,
    steering: Steering,
}

/// A word is tokenized differently at the start of a text and after a space.
fn banned_sequences(model: &Served, words: &[String]) -> Result<BannedSequences> {
    let unreadable = |error| Error::in_field("bad_words", format!("cannot be read: {error}"));
    let mut sequences = BannedSequences::default();
    for word in words {
        let word = word.trim_start();
        if word.is_empty() {
            continue;
        }
        for spelling in [word.to_owned(), format!(" {word}")] {
            let tokens = model.spec().tokenizer.encode(&spelling, None);
            sequences.insert(&tokens.map_err(unreadable)?);
        }
    }
    Ok(sequences)
}

/// Each draw reads the list, which is then no longer than the vocabulary.
fn without_repeats(mut tokens: Vec<u32>) -> Arc<[u32]> {
    tokens.sort_unstable();
    tokens.dedup();
    tokens.into()
}

fn with_defaults(
    admission: &Admission,
    model: &Served,
    asked: SamplingOptions,
) -> Result<Sampling> {
    let config = &model.config;
    let defaults = Sampling::new(&model.defaults);
    let presence_penalty = asked.presence_penalty.or(config.presence_penalty);
    let frequency_penalty = asked.frequency_penalty.or(config.frequency_penalty);
    let seed = asked.seed.or(config.seed);
    Ok(Sampling {
        logit_bias: asked.logit_bias.into(),
        repetition_penalty: asked
            .repetition_penalty
            .unwrap_or(defaults.repetition_penalty),
        presence_penalty: presence_penalty.unwrap_or(0.0),
        frequency_penalty: frequency_penalty.unwrap_or(0.0),
        penalty_window: asked.penalty_window,
        allowed_tokens: asked.allowed_tokens.map(without_repeats),
        banned_sequences: banned_sequences(model, &asked.bad_words)?.into(),
        temperature: asked.temperature.unwrap_or(defaults.temperature),
        top_k: asked.top_k.unwrap_or(defaults.top_k),
        top_p: asked.top_p.unwrap_or(defaults.top_p),
        min_p: asked.min_p.unwrap_or(defaults.min_p),
        typical_p: asked.typical_p.or(config.typical_p).unwrap_or(1.0),
        seed: seed.unwrap_or_else(|| admission.service.next_seed()),
    })
}

impl<'a> Plan<'a> {
    /// Blocks while it compiles the format, and the calls that the `conversation` allows.
    pub fn new(
        admission: &'a Admission,
        model: &Arc<Served>,
        mut options: GenerationOptions,
        conversation: Option<&Conversation>,
    ) -> Result<Self> {
        model.engine.check_generates()?;
        let sampling = with_defaults(admission, model, std::mem::take(&mut options.sampling))?;
        let stop_texts = options
            .stopping
            .texts
            .iter()
            .chain(&model.config.stop_texts);
        options.stopping.texts = stop_texts
            .filter(|text| !text.is_empty())
            .cloned()
            .collect();
        let predictions = Predictions::new(options.prediction.take());
        let format = options.format.take();
        let steering = Steering::new(admission, model, conversation, format.as_ref())?;
        Ok(Self {
            options,
            admission,
            model: Arc::clone(model),
            owner: Owner {
                key: admission.key.0,
                ..Owner::unique()
            },
            sampling,
            predictions,
            steering,
        })
    }

    /// Cuts a prompt as the options ask, and checks that the model takes what is left.
    pub fn fit(&self, prompt: &mut Prompt) -> Result<()> {
        let prompts = self.model.engine.prompts();
        if let Some(Truncation { tokens, keep }) = self.options.truncation {
            prompt.truncate(tokens.min(prompts.longest_prompt()), keep)?;
        }
        prompts.check_length(prompt).map_err(|error| {
            let fills_context = prompt.tokens().len() >= prompts.context();
            Error::new(Kind::PromptLength { fills_context }, error.to_string())
        })
    }

    /// Whether the engine would draft tokens for these answers.
    fn speculates(&self) -> bool {
        let models = &self.admission.service.models;
        let is_on = models.options().speculation.unwrap_or(!models.is_on_gpu());
        is_on && self.options.length_penalty.is_none()
    }

    /// Takes a prompt that has been through [`Plan::fit`]. Blocks while it reads the text layers of its pages.
    pub fn submit(&self, prompt: Prompt, origin: Origin) -> Result<Generation> {
        if origin == Origin::UncheckedText {
            self.model.warn_if_unformatted(prompt.text());
        }
        let options = &self.options;
        let mut request = tapetum_engine::Request::new(prompt, self.sampling.clone());
        request.owner = self.owner;
        request.stopping = options.stopping.clone();
        request.stopping.max_tokens = self.model.config.limit_answer(options.stopping.max_tokens);
        request.choices = options.drawn_choices();
        request.scoring = options.scoring;
        if request.choices > options.choices {
            // The likeliest are known only by their scores.
            request.scoring.answer.get_or_insert(0);
        }
        request.beams = options.length_penalty.map(|length_penalty| Beams {
            width: options.best_of,
            length_penalty,
        });
        let reader = self.steering.apply(&self.model, &mut request);
        if self.speculates() {
            request.predictions = self.predictions.gather(self.admission, &request.prompt)?;
        }
        request.cache_salt = format!("{} {}", self.admission.key.0, options.cache_salt);
        request.reply_memory = Arc::clone(&self.admission.reply_memory);
        request.lease = Some(Arc::clone(&self.admission.lease) as _);

        let readers = vec![reader; options.choices];
        let mut generation = Generation::start(self.admission, &self.model, request, readers)?;
        generation.is_call_named = self.steering.is_call_named;
        generation.scoring = options.scoring;
        generation.is_wrapped_in_turn = origin == Origin::WrappedInTurn;
        Ok(generation)
    }
}
