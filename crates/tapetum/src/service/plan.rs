//! How a request's answers are to be made: what it asks for, and that with its model's defaults filled in.

use std::sync::Arc;

use tapetum_engine::{
    Beams, Constraint, End, Grammar, Prompt, Request, Sampling, Scoring, Stopping,
};

use super::admission::Admission;
use super::error::{Error, Result};
use super::generation::Generation;
use super::models::Served;
use super::tools::{CallReader, Tools};

/// What is not set comes from the model's file, then from its generation_config.json, and is otherwise neutral.
#[derive(Clone, Debug, Default)]
pub struct SamplingOptions {
    pub logit_bias: Vec<(u32, f32)>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub allowed_tokens: Option<Vec<u32>>,
    pub bad_words: Vec<String>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub seed: Option<u64>,
}

/// A format that answers must follow.
pub struct Format {
    pub constraint: Constraint,
    /// The name of the field that has asked for it, for errors.
    pub field: String,
}

#[derive(Clone, Copy)]
pub struct Truncation {
    /// No more are kept than a prompt may have in any case.
    pub tokens: usize,
    pub keep: End,
}

pub struct GenerationOptions {
    pub sampling: SamplingOptions,
    pub stopping: Stopping,
    pub scoring: Scoring,
    pub format: Option<Format>,
    /// The answers that are returned.
    pub choices: usize,
    /// The answers that are drawn, of which the likeliest are returned. With `length_penalty`, the number of beams.
    pub best_of: usize,
    /// If set, a beam search finds the answers.
    pub length_penalty: Option<f32>,
    pub truncation: Option<Truncation>,
    pub cache_salt: String,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            sampling: SamplingOptions::default(),
            stopping: Stopping::default(),
            scoring: Scoring::default(),
            format: None,
            choices: 1,
            best_of: 1,
            length_penalty: None,
            truncation: None,
            cache_salt: String::new(),
        }
    }
}

impl GenerationOptions {
    /// The sequences that the engine returns for each prompt.
    pub fn drawn_choices(&self) -> usize {
        if self.length_penalty.is_some() {
            self.choices
        } else {
            self.best_of
        }
    }
}

/// It may be submitted with any number of prompts.
pub struct Plan {
    pub options: GenerationOptions,
    /// Splits one answer into its text and its calls of tools.
    pub call_reader: CallReader,
    model: Arc<Served>,
    sampling: Sampling,
    grammar: Option<Grammar>,
}

/// A word is tokenized differently at the start of a text and after a space.
fn banned_sequences(model: &Served, words: &[String]) -> Result<Vec<Vec<u32>>> {
    let mut sequences = Vec::new();
    for word in words
        .iter()
        .map(|word| word.trim_start())
        .filter(|word| !word.is_empty())
    {
        for spelling in [word.to_owned(), format!(" {word}")] {
            let tokens = model.spec().tokenizer.encode(&spelling, None);
            sequences.push(tokens.map_err(|error| {
                Error::in_field("bad_words", format!("cannot be read: {error}"))
            })?);
        }
    }
    Ok(sequences)
}

impl Admission {
    fn sampling(&self, model: &Served, asked: SamplingOptions) -> Result<Sampling> {
        let config = &model.config;
        let defaults = Sampling::new(&model.defaults);
        Ok(Sampling {
            logit_bias: asked.logit_bias,
            repetition_penalty: asked
                .repetition_penalty
                .unwrap_or(defaults.repetition_penalty),
            presence_penalty: asked
                .presence_penalty
                .or(config.presence_penalty)
                .unwrap_or(0.0),
            frequency_penalty: asked
                .frequency_penalty
                .or(config.frequency_penalty)
                .unwrap_or(0.0),
            allowed_tokens: asked.allowed_tokens,
            banned_sequences: banned_sequences(model, &asked.bad_words)?,
            temperature: asked.temperature.unwrap_or(defaults.temperature),
            top_k: asked.top_k.unwrap_or(defaults.top_k),
            top_p: asked.top_p.unwrap_or(defaults.top_p),
            min_p: asked.min_p.unwrap_or(defaults.min_p),
            typical_p: asked.typical_p.or(config.typical_p).unwrap_or(1.0),
            seed: asked
                .seed
                .or(config.seed)
                .unwrap_or_else(|| self.service.next_seed()),
        })
    }

    fn compile(&self, model: &Served, format: &Format) -> Result<Grammar> {
        if !self.service.settings.grammars {
            let problem =
                "needs structured output, which is turned off (--disable-grammar-support)";
            return Err(Error::in_field(&format.field, problem));
        }
        let grammar = model
            .engine
            .grammars()
            .compile(&format.constraint, self.key.0);
        grammar.map_err(|error| Error::in_field(&format.field, format!("is refused: {error}")))
    }

    /// Blocks while it compiles the format, or that of a call which `tools` forces.
    pub fn plan(
        &self,
        model: &Arc<Served>,
        mut options: GenerationOptions,
        tools: &Tools,
    ) -> Result<Plan> {
        let sampling = self.sampling(model, std::mem::take(&mut options.sampling))?;
        let (forced, call_reader) =
            tools.plan(self.service.tool_format(model), options.format.is_some())?;
        let forced = forced.map(|constraint| Format {
            constraint,
            field: "tools".to_owned(),
        });
        let grammar = options
            .format
            .take()
            .or(forced)
            .map(|format| self.compile(model, &format))
            .transpose()?;
        Ok(Plan {
            options,
            call_reader,
            model: Arc::clone(model),
            sampling,
            grammar,
        })
    }
}

impl Plan {
    /// Cuts a prompt as the options ask. [`Plan::submit`] does this too.
    pub fn truncate(&self, prompt: &mut Prompt) -> Result<()> {
        if let Some(Truncation { tokens, keep }) = self.options.truncation {
            prompt.truncate(
                tokens.min(self.model.engine.prompts().longest_prompt()),
                keep,
            )?;
        }
        Ok(())
    }

    pub fn submit(&self, admission: &Admission, mut prompt: Prompt) -> Result<Generation> {
        let options = &self.options;
        self.truncate(&mut prompt)?;
        let mut request = Request::new(prompt, self.sampling.clone());
        request.stopping = options.stopping.clone();
        request
            .stopping
            .texts
            .extend(self.model.config.stop_texts.iter().cloned());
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
        request.grammar = self.grammar.clone();
        request.cache_salt = format!("{} {}", admission.key.0, options.cache_salt);
        request.lease = Some(Arc::clone(&admission.lease) as _);
        Generation::start(admission, &self.model, request, options.choices)
    }
}
