//! `/v1/completions`

use std::slice;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::select_all;
use serde_json::{Value, json};
use tapetum_engine::{Input, Prompt, Token};

use super::generation;
use super::reply::{Reply, usage};
use crate::field::Field;
use crate::server::call::Call;
use crate::server::{Dialect, pictures, shrinking, unsupported};
use crate::service::{Error, Generation, Kind, Plan, Result, Served, Tools, split_raw};

const DEFAULT_MAX_TOKENS: usize = 16;
/// Limits on what the prompts and choices of one request multiply to.
const MAX_ANSWERS: usize = 2048;
const MAX_PROMPT_SCORES: usize = 1_000_000;

pub struct Prepared {
    generations: Vec<Generation>,
    reply: Reply,
    plan: Plan,
    is_streamed: bool,
    echo: bool,
    /// `echo` with `max_tokens` 0, which scores a prompt.
    echo_only: bool,
    prompt_logprobs: bool,
    /// For each choice of each prompt, the characters so far; `None` before its first part.
    offsets: Vec<Option<usize>>,
}

pub fn read_prompt(call: &Call, model: &Served, prompt: &Field<'_>) -> Result<Prompt> {
    let (body, options) = (call.body(), pictures::read_options(call, &call.body())?);
    unsupported::check_media(&body, &["multi_modal_data"])?;
    let media = body.get("multi_modal_data");
    if media
        .object()?
        .into_iter()
        .flatten()
        .any(|(kind, _)| kind != "image" && !media.get(kind).is_off())
    {
        return Err(media.error("may hold only `image`; video and audio are not read"));
    }
    let Value::String(text) = prompt.value else {
        if media.get("image").is_set() {
            return Err(media.error("needs a prompt of text, with a placeholder for each picture"));
        }
        let tokens = prompt
            .value
            .is_array()
            .then(|| prompt.tokens())
            .transpose()?
            .flatten();
        let tokens = tokens
            .ok_or_else(|| prompt.wrong("a string, a list of token ids, or a list of either"))?;
        return Ok(model
            .engine
            .prompts()
            .build(&Input::Tokens(tokens), &options)?);
    };
    let images = media.get("image");
    let images = if images.value.is_string() {
        vec![images]
    } else {
        images.items()?
    };
    let attached: Vec<&str> = images
        .iter()
        .map(Field::required_text)
        .collect::<Result<_>>()?;
    let text = model
        .config
        .templates
        .completion(text)
        .map_err(|problem| Error::new(Kind::Template, problem))?;
    let add_special_tokens = body.get("add_special_tokens").boolean()?.unwrap_or(true);
    call.admission.raw_prompt(
        model,
        &split_raw(&text, &attached, model)?,
        add_special_tokens,
        &options,
    )
}

pub fn prepare(call: &Call) -> Result<Prepared> {
    let body = call.body();
    let limits = &call.app.settings.limits;
    let model = call.model()?;
    let echo = body.get("echo").flag()?;
    let has_vllms_default = call.app.settings.dialect == Dialect::Vllm && !model.config.from_file;
    let default_tokens = model
        .config
        .defaults
        .max_new_tokens
        .or(has_vllms_default.then_some(DEFAULT_MAX_TOKENS));
    let mut options = generation::read(call, default_tokens, usize::from(!echo))?;
    let prompt_logprobs = options.scoring.prompt.is_some();
    let logprobs = body.get("logprobs");
    options.scoring.answer = if logprobs.value == false {
        None
    } else {
        logprobs.count(0..=limits.top_logprobs)?
    };
    if echo && !prompt_logprobs {
        options.scoring.prompt = options.scoring.answer;
    }
    let plan = call.admission.plan(&model, options, &Tools::default())?;
    let options = &plan.options;

    let field = body.get("prompt");
    let is_list = field.value[0].is_string() || field.value[0].is_array();
    let prompts = if is_list {
        field.items()?
    } else {
        vec![field.clone()]
    };
    if prompts.len() > limits.prompts {
        return Err(field.wrong(format!(
            "at most {} prompts (--max-client-batch-size)",
            limits.prompts
        )));
    }
    if prompts.len() * options.drawn_choices() > MAX_ANSWERS.max(limits.prompts).max(limits.choices)
    {
        return Err(field.error(format!(
            "and `n` ask for more than {MAX_ANSWERS} answers together"
        )));
    }
    let mut scores = 0;
    let submit = |given: &Field<'_>| {
        let mut prompt = read_prompt(call, &model, given)?;
        plan.truncate(&mut prompt)?;
        if given.value.is_string() {
            model.warn_if_unformatted(prompt.text());
        }
        scores += options
            .scoring
            .prompt
            .map_or(0, |top| prompt.tokens().len() * options.choices * (top + 1));
        if scores > MAX_PROMPT_SCORES {
            let problem = format!(
                "would be given more than {MAX_PROMPT_SCORES} log-probabilities; ask for fewer"
            );
            return Err(field.error(problem));
        }
        plan.submit(&call.admission, prompt)
    };
    Ok(Prepared {
        generations: prompts.iter().map(submit).collect::<Result<_>>()?,
        reply: Reply::read(call, &model, "cmpl-")?,
        is_streamed: body.get("stream").flag()?,
        echo,
        echo_only: options.stopping.max_tokens == Some(0),
        prompt_logprobs,
        offsets: vec![None; prompts.len() * options.choices],
        plan,
    })
}

impl Prepared {
    /// `tokens` are a whole choice, or its latest part.
    fn choice(&mut self, prompt: usize, choice: usize, tokens: &[Token]) -> Value {
        let (generation, index) = (
            &mut self.generations[prompt],
            prompt * self.plan.options.choices + choice,
        );
        let tokens = if self.echo_only { &[] } else { tokens };
        generation.generated *= usize::from(!self.echo_only);
        let (is_first, logprobs) = (
            self.offsets[index].is_none(),
            self.reply.logprobs(&generation.spec),
        );
        let (echoed, echoed_text) = if self.echo && is_first {
            (generation.prompt.tokens(), generation.prompt.text())
        } else {
            (&[][..], "")
        };

        let text: String = [echoed_text]
            .into_iter()
            .chain(tokens.iter().map(|token| token.text.as_str()))
            .collect();
        let prompt_scores = [None]
            .into_iter()
            .chain(generation.start.prompt_scores.iter().map(Some));
        let scored = echoed
            .iter()
            .copied()
            .zip(prompt_scores)
            .chain(tokens.iter().map(|token| (token.id, token.score.as_ref())));
        let offset = self.offsets[index].get_or_insert(0);
        let scores = self
            .plan
            .options
            .scoring
            .answer
            .map(|_| logprobs.completion(scored, offset));
        let mut choice =
            self.reply
                .choice(json!({"text": text, "logprobs": scores}), index, tokens);
        if self.echo_only {
            choice["finish_reason"] = "length".into();
        }
        if self.reply.token_ids && is_first {
            choice["prompt_token_ids"] = generation.prompt.tokens().into();
        }
        if self.prompt_logprobs {
            choice["prompt_logprobs"] =
                logprobs.prompt(generation.prompt.tokens(), &generation.start.prompt_scores);
        }
        self.reply.add_details(&mut choice, generation, tokens);
        choice
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut reply = self.reply.envelope("text_completion", choices);
        if with_usage {
            reply["usage"] = usage(&self.generations);
        }
        self.generations
            .iter()
            .for_each(|generation| shrinking::note(&generation.prompt, &mut reply));
        reply
    }
}

pub async fn respond(mut completions: Prepared) -> Result<Response> {
    futures_util::future::try_join_all(completions.generations.iter_mut().map(Generation::begin))
        .await?;
    let headers = completions
        .generations
        .iter()
        .flat_map(|generation| shrinking::headers(&generation.prompt))
        .filter_map(|(name, value)| Some((name?, value)))
        .collect();
    if !completions.is_streamed {
        let mut choices = Vec::new();
        for prompt in 0..completions.generations.len() {
            let kept = completions.generations[prompt].collect().await?;
            choices.extend(
                kept.iter()
                    .enumerate()
                    .map(|(index, choice)| completions.choice(prompt, index, &choice.tokens)),
            );
        }
        return Ok((headers, Json(completions.envelope(choices, true))).into_response());
    }
    Ok(completions.reply.clone().stream(headers, async_stream::try_stream! {
        let mut running = vec![true; completions.generations.len()];
        while running.contains(&true) {
            let generations = completions.generations.iter_mut().enumerate().filter(|(prompt, _)| running[*prompt]);
            let (prompt, token) = select_all(generations.map(|(prompt, generation)| generation.next().map(move |token| (prompt, token)).boxed())).await.0;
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
