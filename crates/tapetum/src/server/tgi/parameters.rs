//! From `{inputs, parameters}` to an engine request.

use tapetum_engine::{Content, End, Input, Message, Prompt, Request, Sampling, Scoring, Stopping};

use super::generate::Prepared;
use crate::server::call::Call;
use crate::server::error::{ApiError, ApiResult};
use crate::server::job::Job;
use crate::server::models::Served;
use crate::server::openai::{compile, read_stop_texts, read_tgi_grammar};
use crate::server::{Dialect, Field, pictures, turn_format, unsupported};

pub fn prepare(call: &Call) -> ApiResult<Prepared> {
    if call.body().get("stream").flag()? { prepare_stream(call) } else { prepare_whole(call) }
}

pub fn prepare_whole(call: &Call) -> ApiResult<Prepared> {
    read(call, false)
}

pub fn prepare_stream(call: &Call) -> ApiResult<Prepared> {
    read(call, true).map_err(|error| ApiError { as_event: true, ..error })
}

/// Greedy, unless the request has no parameters at all, sets `do_sample`, or sets anything that only sampling uses.
fn read_sampling(call: &Call, parameters: &Field<'_>) -> ApiResult<Sampling> {
    let mut sampling = Sampling {
        temperature: parameters.get("temperature").number(0.0..=1e6)?.unwrap_or(1.0),
        top_k: parameters.get("top_k").count(1..=usize::MAX)?.unwrap_or(0),
        top_p: parameters.get("top_p").positive(1.0)?.unwrap_or(1.0),
        typical_p: parameters.get("typical_p").positive(1.0)?.unwrap_or(1.0),
        repetition_penalty: parameters.get("repetition_penalty").positive(1e6)?.unwrap_or(1.0),
        frequency_penalty: parameters.get("frequency_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        seed: parameters.get("seed").seed()?.unwrap_or_else(|| call.app.next_seed()),
        ..Sampling::new(&Default::default())
    };
    let is_neutral = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.typical_p) == (1.0, 0, 1.0, 1.0);
    if !parameters.get("do_sample").flag()? && parameters.is_set() && is_neutral {
        sampling.temperature = 0.0;
    }
    Ok(sampling)
}

/// Also says whether the inputs have become a user's turn.
fn read_prompt(call: &Call, model: &Served, inputs: &str, parameters: &Field<'_>) -> ApiResult<(Prompt, bool)> {
    unsupported::check_media(&call.body(), &[])?;
    unsupported::check_media(parameters, &[])?;
    let options = pictures::read_options(call, parameters)?;
    let pieces = pictures::split_markdown(inputs);
    let format = if parameters.get("raw").flag()? { None } else { model.turn_format() };
    if let Some(turn) = format.and_then(|format| format.as_turn(&pieces)) {
        let parts = pictures::load(call, model, &[turn])?.concat();
        let chat = model.chat(vec![Message::new("user", Content::Parts(parts))]);
        return Ok((model.engine.prompts().build(&Input::Chat(chat), &options)?, true));
    }
    let prompt = pictures::raw_prompt(call, model, pieces, true, &options)?;
    if format.is_some() {
        turn_format::warn_if_unformatted(model, prompt.text());
    }
    Ok((prompt, false))
}

fn read(call: &Call, stream: bool) -> ApiResult<Prepared> {
    let (body, limits) = (call.body(), &call.app.settings.limits);
    let (inputs, parameters) = (body.get("inputs").required_text()?, body.get("parameters").section()?);
    if inputs.is_empty() {
        return Err(body.get("inputs").error("cannot be empty"));
    }
    let model = call.app.models.get(&body.get("model"), Dialect::Tgi)?;
    parameters.refuse(&["watermark", "adapter_id"])?;
    let sampling = read_sampling(call, &parameters)?;
    let stopping = Stopping {
        max_tokens: parameters.get("max_new_tokens").count(1..=usize::MAX)?,
        texts: read_stop_texts(call, &parameters.first(&["stop", "stop_sequences"]))?,
        keep_stop_text: true,
        ..Stopping::default()
    };
    let (best_of, prefill) = (parameters.get("best_of"), parameters.get("decoder_input_details"));
    let choices = best_of.count(1..=limits.choices)?.unwrap_or(1);
    if choices > 1 && (sampling.temperature == 0.0 || stream || parameters.get("seed").is_set()) {
        return Err(best_of.error("is above 1, which needs sampling, no `seed` and no streaming"));
    }
    if stream && prefill.flag()? {
        return Err(prefill.error("cannot be streamed"));
    }
    let (details, top) = (
        parameters.get("details").flag()? || prefill.flag()?,
        parameters.get("top_n_tokens").count(0..=limits.top_logprobs)?,
    );
    let answer = (details || stream || choices > 1).then_some(top.unwrap_or(0));
    let scoring = Scoring { answer, prompt: prefill.flag()?.then_some(0), processed: true };
    let grammar = compile(call, &model, read_tgi_grammar(call, &parameters.get("grammar"))?)?;

    let prompts = model.engine.prompts();
    let truncate = parameters.get("truncate").count(1..=prompts.longest_prompt())?;
    let (mut prompt, is_templated) = read_prompt(call, &model, inputs, &parameters)?;
    prompt.truncate(truncate.unwrap_or(usize::MAX), End::Last)?;
    prompts.check_length(&prompt).map_err(|error| {
        let rule = match prompt.tokens().len() {
            length if length >= prompts.context() => {
                format!("`inputs` tokens + `max_new_tokens` must be <= {}", prompts.context())
            }
            _ => format!("`inputs` must have from 1 to {} tokens", prompts.longest_prompt()),
        };
        ApiError::invalid(format!("{rule}. Given: {error}"))
    })?;

    Ok(Prepared {
        prefix: if parameters.get("return_full_text").flag()? { inputs.to_owned() } else { String::new() },
        characters: inputs.chars().count(),
        seed: (sampling.temperature > 0.0).then_some(sampling.seed),
        job: Job::submit(
            call,
            &model,
            Request { stopping, scoring, choices, grammar, ..Request::new(prompt, sampling) },
        )?,
        stream,
        details,
        is_templated,
        is_on_gpu: call.app.models.is_on_gpu(),
    })
}
