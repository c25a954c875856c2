//! `/v1/completions`

use std::slice;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::select_all;
use serde_json::{Value, json};
use tapetum_engine::{Input, Prompt, Token};

use super::format;
use super::generation::{Generation, best};
use super::reply::{Reply, usage};
use crate::server::call::Call;
use crate::server::error::{ApiError, ApiResult, Kind};
use crate::server::job::Job;
use crate::server::models::Served;
use crate::server::{Dialect, Field, pictures, turn_format, unsupported};

const DEFAULT_MAX_TOKENS: usize = 16;
/// Limits on what the prompts and choices of one request multiply to.
const MAX_ANSWERS: usize = 2048;
const MAX_PROMPT_SCORES: usize = 1_000_000;

pub struct Prepared {
    jobs: Vec<Job>,
    reply: Reply,
    generation: Generation,
    echo: bool,
    /// `echo` with `max_tokens` 0, which scores a prompt.
    echo_only: bool,
    prompt_logprobs: bool,
    /// For each choice of each prompt, the characters so far; `None` before its first part.
    offsets: Vec<Option<usize>>,
}

pub fn read_prompt(call: &Call, model: &Served, prompt: &Field<'_>) -> ApiResult<Prompt> {
    let (body, options) = (call.body(), pictures::read_options(call, &call.body())?);
    unsupported::check_media(&body, &["multi_modal_data"])?;
    let media = body.get("multi_modal_data");
    if media.object()?.into_iter().flatten().any(|(kind, _)| kind != "image" && !media.get(kind).is_off()) {
        return Err(media.error("may hold only `image`; video and audio are not read"));
    }
    let Value::String(text) = prompt.value else {
        if media.get("image").is_set() {
            return Err(media.error("needs a prompt of text, with a placeholder for each picture"));
        }
        let tokens = prompt.value.is_array().then(|| prompt.tokens()).transpose()?.flatten();
        let tokens = tokens.ok_or_else(|| prompt.wrong("a string, a list of token ids, or a list of either"))?;
        return Ok(model.engine.prompts().build(&Input::Tokens(tokens), &options)?);
    };
    let images = media.get("image");
    let images = if images.value.is_string() { vec![images] } else { images.items()? };
    let attached: Vec<&str> = images.iter().map(Field::required_text).collect::<ApiResult<_>>()?;
    let text = model.config.templates.completion(text).map_err(|problem| ApiError::new(Kind::Template, problem))?;
    let add_special_tokens = body.get("add_special_tokens").boolean()?.unwrap_or(true);
    pictures::raw_prompt(call, model, pictures::split_raw(&text, &attached, model)?, add_special_tokens, &options)
}

pub fn prepare(call: &Call) -> ApiResult<Prepared> {
    let (body, settings) = (call.body(), &call.app.settings);
    let model = call.app.models.get(&body.get("model"), settings.dialect)?;
    let echo = body.get("echo").flag()?;
    let default_length = model
        .config
        .defaults
        .max_new_tokens
        .or((settings.dialect == Dialect::Vllm && !model.config.from_file).then_some(DEFAULT_MAX_TOKENS));
    let mut generation = Generation::read(call, &model, default_length, usize::from(!echo))?;
    let prompt_logprobs = generation.scoring.prompt.is_some();
    let logprobs = body.get("logprobs");
    generation.scoring.answer =
        if logprobs.value == false { None } else { logprobs.count(0..=settings.limits.top_logprobs)? };
    generation.scoring.prompt = generation.scoring.prompt.or(generation.scoring.answer.filter(|_| echo));
    generation.grammar = format::compile(call, &model, format::read_constraint(call)?)?;

    let field = body.get("prompt");
    let prompts =
        if field.value[0].is_string() || field.value[0].is_array() { field.items()? } else { vec![field.clone()] };
    if prompts.len() > settings.limits.prompts {
        return Err(field.wrong(format!("at most {} prompts (--max-client-batch-size)", settings.limits.prompts)));
    }
    if prompts.len() * generation.best_of > MAX_ANSWERS.max(settings.limits.prompts).max(settings.limits.choices) {
        return Err(field.error(format!("and `n` ask for more than {MAX_ANSWERS} answers together")));
    }
    let mut scores = 0;
    let submit = |prompt: &Field<'_>| {
        let request = generation.request(read_prompt(call, &model, prompt)?)?;
        if prompt.value.is_string() {
            turn_format::warn_if_unformatted(&model, request.prompt.text());
        }
        scores += generation.scoring.prompt.map_or(0, |top| request.prompt.tokens().len() * generation.n * (top + 1));
        if scores > MAX_PROMPT_SCORES {
            return Err(
                field.error(format!("would be given more than {MAX_PROMPT_SCORES} log-probabilities; ask for fewer"))
            );
        }
        Job::submit(call, &model, request)
    };
    Ok(Prepared {
        jobs: prompts.iter().map(submit).collect::<ApiResult<_>>()?,
        reply: Reply::read(call, &model, "cmpl-")?,
        echo_only: generation.stopping.max_tokens == Some(0),
        offsets: vec![None; prompts.len() * generation.n],
        generation,
        echo,
        prompt_logprobs,
    })
}

impl Prepared {
    /// `tokens` are a whole choice, or its latest part.
    fn choice(&mut self, prompt: usize, choice: usize, tokens: &[Token]) -> Value {
        let (job, index) = (&mut self.jobs[prompt], prompt * self.generation.n + choice);
        let tokens = if self.echo_only { &[] } else { tokens };
        job.generated *= usize::from(!self.echo_only);
        let (is_first, logprobs) = (self.offsets[index].is_none(), self.reply.logprobs(&job.model));
        let (echoed, echoed_text) =
            if self.echo && is_first { (job.prompt.tokens(), job.prompt.text()) } else { (&[][..], "") };

        let text: String = [echoed_text].into_iter().chain(tokens.iter().map(|token| token.text.as_str())).collect();
        let prompt_scores = [None].into_iter().chain(job.start.prompt_scores.iter().map(Some));
        let scored = echoed
            .iter()
            .copied()
            .zip(prompt_scores)
            .chain(tokens.iter().map(|token| (token.id, token.score.as_ref())));
        let offset = self.offsets[index].get_or_insert(0);
        let scores = self.generation.scoring.answer.map(|_| logprobs.completion(scored, offset));
        let mut choice = self.reply.choice(json!({"text": text, "logprobs": scores}), index, tokens);
        if self.echo_only {
            choice["finish_reason"] = "length".into();
        }
        if self.reply.token_ids && is_first {
            choice["prompt_token_ids"] = job.prompt.tokens().into();
        }
        if self.prompt_logprobs {
            choice["prompt_logprobs"] = logprobs.prompt(job.prompt.tokens(), &job.start.prompt_scores);
        }
        self.reply.add_details(&mut choice, job, tokens);
        choice
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut reply = self.reply.envelope("text_completion", choices);
        if with_usage {
            reply["usage"] = usage(&self.jobs);
        }
        self.jobs.iter().for_each(|job| job.note_shrinking(&mut reply));
        reply
    }
}

pub async fn respond(mut completions: Prepared) -> ApiResult<Response> {
    futures_util::future::try_join_all(completions.jobs.iter_mut().map(Job::begin)).await?;
    let headers = completions
        .jobs
        .iter()
        .flat_map(|job| job.headers())
        .filter_map(|(name, value)| Some((name?, value)))
        .collect();
    if !completions.generation.stream {
        let mut choices = Vec::new();
        for prompt in 0..completions.jobs.len() {
            let kept = best(completions.jobs[prompt].collect().await?, completions.generation.n);
            choices.extend(
                kept.iter().enumerate().map(|(index, choice)| completions.choice(prompt, index, &choice.tokens)),
            );
        }
        return Ok((headers, Json(completions.envelope(choices, true))).into_response());
    }
    Ok(completions.reply.clone().stream(headers, async_stream::try_stream! {
        let mut running = vec![true; completions.jobs.len()];
        while running.contains(&true) {
            let jobs = completions.jobs.iter_mut().enumerate().filter(|(prompt, _)| running[*prompt]);
            let (prompt, token) = select_all(jobs.map(|(prompt, job)| job.next().map(move |token| (prompt, token)).boxed())).await.0;
            match token? {
                Some(token) => {
                    let choice = completions.choice(prompt, token.choice, slice::from_ref(&token));
                    yield completions.envelope(vec![choice], completions.reply.usage_in_each);
                }
                None => running[prompt] = false,
            }
        }
        if completions.reply.usage_at_end {
            yield completions.envelope(Vec::new(), true);
        }
    }))
}
