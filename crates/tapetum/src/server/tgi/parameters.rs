//! From `{inputs, parameters}` to a request of the service.

use tapetum_engine::{End, Prompt, Scoring, Stopping};

use super::generate::Prepared;
use crate::field::Field;
use crate::server::call::Call;
use crate::server::error::Refusal;
use crate::server::openai::{read_stop_texts, read_tgi_grammar};
use crate::server::{Dialect, pictures, unsupported};
use crate::service::{
    Error, GenerationOptions, Result, SamplingOptions, Served, Tools, Truncation, split_markdown,
};

pub fn prepare(call: &Call) -> Result<Prepared, Refusal> {
    if call.body().get("stream").flag()? {
        prepare_stream(call)
    } else {
        Ok(prepare_whole(call)?)
    }
}

pub fn prepare_whole(call: &Call) -> Result<Prepared> {
    read(call, false)
}

pub fn prepare_stream(call: &Call) -> Result<Prepared, Refusal> {
    read(call, true).map_err(|error| Refusal {
        as_event: true,
        ..error.into()
    })
}

/// Greedy, unless the request has no parameters at all, sets `do_sample`, or sets anything that only sampling uses. Every
/// option is set, so that none of a model's defaults applies.
fn read_sampling(call: &Call, parameters: &Field<'_>) -> Result<SamplingOptions> {
    let temperature = parameters
        .get("temperature")
        .number(0.0..=1e6)?
        .unwrap_or(1.0);
    let top_k = parameters.get("top_k").count(1..=usize::MAX)?.unwrap_or(0);
    let top_p = parameters.get("top_p").positive(1.0)?.unwrap_or(1.0);
    let typical_p = parameters.get("typical_p").positive(1.0)?.unwrap_or(1.0);
    let is_neutral = temperature == 1.0 && top_k == 0 && top_p == 1.0 && typical_p == 1.0;
    let is_greedy = !parameters.get("do_sample").flag()? && parameters.is_set() && is_neutral;
    Ok(SamplingOptions {
        repetition_penalty: Some(
            parameters
                .get("repetition_penalty")
                .positive(1e6)?
                .unwrap_or(1.0),
        ),
        presence_penalty: Some(0.0),
        frequency_penalty: Some(
            parameters
                .get("frequency_penalty")
                .number(-2.0..=2.0)?
                .unwrap_or(0.0),
        ),
        temperature: Some(if is_greedy { 0.0 } else { temperature }),
        top_k: Some(top_k),
        top_p: Some(top_p),
        min_p: Some(0.0),
        typical_p: Some(typical_p),
        seed: Some(
            parameters
                .get("seed")
                .seed()?
                .unwrap_or_else(|| call.app.service.next_seed()),
        ),
        ..SamplingOptions::default()
    })
}

fn wants_details(parameters: &Field<'_>) -> Result<bool> {
    Ok(parameters.get("details").flag()? || parameters.get("decoder_input_details").flag()?)
}

fn read_options(
    call: &Call,
    model: &Served,
    parameters: &Field<'_>,
    stream: bool,
) -> Result<GenerationOptions> {
    let limits = &call.app.settings.limits;
    parameters.refuse(&["watermark", "adapter_id"])?;
    let sampling = read_sampling(call, parameters)?;
    let stopping = Stopping {
        max_tokens: parameters.get("max_new_tokens").count(1..=usize::MAX)?,
        texts: read_stop_texts(call, &parameters.first(&["stop", "stop_sequences"]))?,
        keep_stop_text: true,
        ..Stopping::default()
    };

    let best_of = parameters.get("best_of");
    let choices = best_of.count(1..=limits.choices)?.unwrap_or(1);
    if choices > 1
        && (sampling.temperature == Some(0.0) || stream || parameters.get("seed").is_set())
    {
        return Err(best_of.error("is above 1, which needs sampling, no `seed` and no streaming"));
    }
    let prefill = parameters.get("decoder_input_details");
    if stream && prefill.flag()? {
        return Err(prefill.error("cannot be streamed"));
    }
    let top = parameters
        .get("top_n_tokens")
        .count(0..=limits.top_logprobs)?
        .unwrap_or(0);
    let is_scored = wants_details(parameters)? || stream || choices > 1;
    let truncate = parameters
        .get("truncate")
        .count(1..=model.engine.prompts().longest_prompt())?;
    Ok(GenerationOptions {
        sampling,
        stopping,
        scoring: Scoring {
            answer: is_scored.then_some(top),
            prompt: prefill.flag()?.then_some(0),
            processed: true,
        },
        format: read_tgi_grammar(call, &parameters.get("grammar"))?,
        // TGI's replies have all of them, and rank them in their own way.
        choices,
        best_of: choices,
        truncation: truncate.map(|tokens| Truncation {
            tokens,
            keep: End::Last,
        }),
        ..GenerationOptions::default()
    })
}

/// Also says whether the inputs have become a user's turn.
fn read_prompt(
    call: &Call,
    model: &Served,
    inputs: &str,
    parameters: &Field<'_>,
) -> Result<(Prompt, bool)> {
    unsupported::check_media(&call.body(), &[])?;
    unsupported::check_media(parameters, &[])?;
    let options = pictures::read_options(call, parameters)?;
    let pieces = split_markdown(inputs);
    let is_raw = parameters.get("raw").flag()?;
    if !is_raw && let Some(prompt) = call.admission.prompt_as_turn(model, &pieces, &options)? {
        return Ok((prompt, true));
    }
    let prompt = call.admission.raw_prompt(model, &pieces, true, &options)?;
    if !is_raw {
        model.warn_if_unformatted(prompt.text());
    }
    Ok((prompt, false))
}

/// TGI's clients look for its own words in this error.
fn check_length(model: &Served, prompt: &Prompt) -> Result<()> {
    let prompts = model.engine.prompts();
    let Err(error) = prompts.check_length(prompt) else {
        return Ok(());
    };
    let rule = if prompt.tokens().len() >= prompts.context() {
        format!(
            "`inputs` tokens + `max_new_tokens` must be <= {}",
            prompts.context()
        )
    } else {
        format!(
            "`inputs` must have from 1 to {} tokens",
            prompts.longest_prompt()
        )
    };
    Err(Error::invalid(format!("{rule}. Given: {error}")))
}

fn read(call: &Call, stream: bool) -> Result<Prepared> {
    let body = call.body();
    let inputs = body.get("inputs").required_text()?;
    let parameters = body.get("parameters").section()?;
    if inputs.is_empty() {
        return Err(body.get("inputs").error("cannot be empty"));
    }
    let model = call.model_in(Dialect::Tgi)?;
    let options = read_options(call, &model, &parameters, stream)?;
    let seed = if options.sampling.temperature == Some(0.0) {
        None
    } else {
        options.sampling.seed
    };
    let plan = call.admission.plan(&model, options, &Tools::default())?;

    let (mut prompt, is_templated) = read_prompt(call, &model, inputs, &parameters)?;
    plan.truncate(&mut prompt)?;
    check_length(&model, &prompt)?;
    Ok(Prepared {
        prefix: if parameters.get("return_full_text").flag()? {
            inputs.to_owned()
        } else {
            String::new()
        },
        characters: inputs.chars().count(),
        seed,
        stream,
        details: wants_details(&parameters)?,
        is_templated,
        is_on_gpu: call.app.service.models.is_on_gpu(),
        generation: plan.submit(&call.admission, prompt)?,
    })
}
