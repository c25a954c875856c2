//! A request, and its way to the engine.

use std::sync::Arc;

use super::admission::Admission;
use super::error::{Error, Result};
use super::generation::Generation;
use super::input::Input;
use super::instance::Service;
use super::models::Served;
use super::options::{GenerationOptions, MediaOptions};
use super::plan::Plan;

/// These two bound what the prompts and choices of one request multiply to.
const MAX_ANSWERS: usize = 2048;
const MAX_PROMPT_SCORES: usize = 1_000_000;

pub struct Request {
    pub model: Arc<Served>,
    pub input: Input,
    pub media: MediaOptions,
    pub options: GenerationOptions,
}

impl Service {
    /// A request to the first model, with the service's and the model's defaults. Blocks if the model has yet to load.
    pub fn request(&self, input: Input) -> Result<Request> {
        let model = self.models.get(None)?;
        let mut options = GenerationOptions::default();
        options.stopping.max_tokens = model.defaults.max_new_tokens;
        Ok(Request {
            model,
            input,
            media: self.settings.media.clone(),
            options,
        })
    }
}

impl Admission {
    /// Blocks while it compiles the format, loads the media and builds the prompt.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        let model = &request.model;
        let plan = match &request.input {
            Input::Chat(chat) => Plan::new(self, model, request.options, Some(chat))?,
            _ => Plan::new(self, model, request.options, None)?,
        };
        let (mut prompt, origin) = self.prompt_with_origin(model, request.input, &request.media)?;
        plan.fit(&mut prompt)?;
        plan.submit(prompt, origin)
    }

    /// Like [`Admission::submit`], for raw prompts that share their options. All are made before any is submitted.
    pub fn submit_each(
        &self,
        model: &Arc<Served>,
        inputs: impl ExactSizeIterator<Item = Input>,
        media: &MediaOptions,
        options: GenerationOptions,
    ) -> Result<Vec<Generation>> {
        self.check_answer_count(inputs.len(), &options)?;
        let plan = Plan::new(self, model, options, None)?;
        let scores_per_token = match plan.options.scoring.prompt {
            Some(top) => plan.options.choices * (top + 1),
            None => 0,
        };
        let mut scores = 0;
        let mut prompts = Vec::new();
        let mut unmade = None;
        for input in inputs {
            let (mut prompt, origin) = match self.prompt_with_origin(model, input, media) {
                Ok(made) => made,
                // The later prompts have their URLs listed too.
                Err(error) if self.awaits_downloads() => {
                    unmade = Some(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            plan.fit(&mut prompt)?;
            scores += prompt.tokens().len() * scores_per_token;
            if scores > MAX_PROMPT_SCORES {
                let problem = format!(
                    "would be given more than {MAX_PROMPT_SCORES} log-probabilities; ask for fewer"
                );
                return Err(Error::in_field("prompt", problem));
            }
            prompts.push((prompt, origin));
        }
        if let Some(error) = unmade {
            return Err(error);
        }
        let submit = |(prompt, origin)| plan.submit(prompt, origin);
        prompts.into_iter().map(submit).collect()
    }

    fn check_answer_count(&self, prompts: usize, options: &GenerationOptions) -> Result<()> {
        let limits = &self.service.settings.limits;
        if prompts > limits.prompts {
            let problem = format!(
                "is a list of {prompts}, but must be at most {} prompts (--max-client-batch-size)",
                limits.prompts
            );
            return Err(Error::in_field("prompt", problem));
        }
        // A limit that has been raised by a flag must stay within reach.
        let most = MAX_ANSWERS.max(limits.prompts).max(limits.choices);
        if prompts * options.drawn_choices() > most {
            let problem = format!("and `n` ask for more than {MAX_ANSWERS} answers together");
            return Err(Error::in_field("prompt", problem));
        }
        Ok(())
    }
}
