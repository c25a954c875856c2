//! `/v1/completions`

mod merged;
mod reply;
mod request;

use std::slice;

use axum::response::Response;
use futures_util::future::try_join_all;
use serde_json::Value;

use self::merged::Merged;
pub use self::reply::Completion;
use self::reply::{CompletionWriter, Echo};
pub use self::request::{CompletionPrompts, CompletionRequest};
use super::reply::{ReplySettings, chunk_stream};
use crate::fields::AnswerLength;
use crate::server::call::Call;
use crate::server::events::data;
use crate::server::settings::Dialect;
use crate::server::shrinking::Shrinking;
use crate::server::whole::{check_size, whole_reply};
use crate::service::{Generation, Result, Served};

/// vLLM's default, and OpenAI's. TGI and LocalAI have none.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Prepared {
    /// One for each prompt.
    generations: Vec<Generation>,
    writer: CompletionWriter,
    dialect: Dialect,
}

fn answer_length(call: &Call, model: &Served, echoes: bool) -> AnswerLength {
    let follows_vllm = call.dialect() == Dialect::Vllm && !model.config.from_file;
    let configured = model.config.defaults.max_new_tokens;
    AnswerLength {
        default: configured.or(follows_vllm.then_some(DEFAULT_MAX_TOKENS)),
        minimum: if echoes { 0 } else { 1 },
    }
}

pub fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    let request = CompletionRequest::read(body)?;
    let prompts = request.prompts;
    let model = call.model(&prompts.model, call.dialect())?;
    let model_name = model.name_for(prompts.model.model.as_deref());
    let is_streamed = request.generation.is_streamed();

    let echoes = request.completion.echo.unwrap_or(false);
    let length = answer_length(call, &model, echoes);
    let mut options = request.generation.into_options(length, call.limits())?;
    let has_prompt_logprobs = options.scoring.prompt.is_some();
    options.scoring.answer = request.completion.scoring(call.limits())?;
    if echoes && !has_prompt_logprobs {
        options.scoring.prompt = options.scoring.answer;
    }
    let echo = match options.stopping.max_tokens {
        Some(0) => Echo::WithoutAnswer,
        _ if echoes => Echo::BeforeAnswer,
        _ => Echo::Off,
    };

    let media = call.media_options(&prompts.pictures)?;
    let inputs = prompts.inputs.into_inputs()?;
    let generations = call
        .admission
        .submit_each(&model, inputs, &media, options)?;
    let choices = generations.iter().map(Generation::choices).sum();
    let shrinking = Shrinking::of_last(generations.iter().map(|generation| &*generation.prompt));
    Ok(Prepared {
        generations,
        writer: CompletionWriter {
            settings: ReplySettings::new(request.reply, "cmpl-", model_name, is_streamed),
            echo,
            has_prompt_logprobs,
            shrinking,
            offsets: vec![None; choices],
        },
        dialect: call.dialect(),
    })
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    if prepared.writer.settings.is_streamed {
        stream(prepared).await
    } else {
        whole(prepared).await
    }
}

async fn whole(prepared: Prepared) -> Result<Response> {
    let Prepared {
        mut generations,
        mut writer,
        ..
    } = prepared;
    // Tokens with the same text share an entry, so no text is sure.
    check_size(&generations, 0)?;
    try_join_all(generations.iter_mut().map(Generation::begin)).await?;
    let mut answers = Vec::new();
    for generation in &mut generations {
        answers.push(generation.collect().await?);
    }
    let headers = writer.shrinking.headers();
    let memory = generations.first().map(|first| first.memory.clone());
    whole_reply(headers, memory.unwrap_or_default(), move |body| {
        let mut choices = Vec::new();
        for (generation, answers) in generations.iter().zip(&answers) {
            for answer in answers {
                choices.push(writer.choice(generation, choices.len(), &answer.tokens));
            }
        }
        body.write(&writer.completion(&generations, choices))
    })
    .await
}

async fn stream(prepared: Prepared) -> Result<Response> {
    let mut writer = prepared.writer;
    let headers = writer.shrinking.headers();
    let mut merged = Merged::new(prepared.generations);
    // All prompts have the same pictures, so one that cannot be decoded still decides the status.
    let mut next = merged.next().await?;
    let chunks = async_stream::try_stream! {
        while let Some((prompt, token)) = next {
            let generation = &merged.generations[prompt];
            let index = prompt * generation.choices() + token.choice;
            let choice = writer.choice(generation, index, slice::from_ref(&token));
            yield data(&writer.completion(&merged.generations, vec![choice]));
            next = merged.next().await?;
        }
        if writer.settings.usage_at_end {
            yield data(&writer.completion(&merged.generations, Vec::new()));
        }
    };
    Ok(chunk_stream(headers, prepared.dialect, chunks))
}
