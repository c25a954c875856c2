//! `/v1/chat/completions`

mod message;
mod reply;
mod request;

use axum::response::Response;
use serde_json::Value;

pub use self::reply::{ChatChunk, ChatCompletion, ChatWriter};
pub use self::request::{ChatPrompt, ChatRequest};
use super::logprobs::LEAST_ENTRY_BYTES;
use super::reply::{ReplySettings, chunk_stream};
use crate::fields::AnswerLength;
use crate::server::call::Call;
use crate::server::events::data;
use crate::server::settings::Dialect;
use crate::server::shrinking::Shrinking;
use crate::server::whole::{check_size, whole_reply};
use crate::service::{Conversation, Generation, Input, Request, Result, Role};

pub struct Prepared {
    generation: Generation,
    writer: ChatWriter,
    dialect: Dialect,
}

/// As in vLLM, `echo` repeats the last message if the answer goes on in its role.
fn echoed_text(conversation: &Conversation) -> String {
    match conversation.turns.last() {
        Some(last) if last.role == Role::Assistant => last.joined_text(),
        _ => String::new(),
    }
}

pub fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    let request = ChatRequest::read(body)?;
    let model = call.model(&request.prompt.model, call.dialect())?;
    let model_name = model.name_for(request.prompt.model.model.as_deref());
    let is_streamed = request.generation.is_streamed();
    let settings = ReplySettings::new(request.reply, reply::ID_PREFIX, model_name, is_streamed);

    let (conversation, media) = request.prompt.into_conversation(call)?;
    let length = AnswerLength {
        default: model.defaults.max_new_tokens,
        minimum: 1,
    };
    let mut options = request.generation.into_options(length, call.limits())?;
    options.scoring.answer = request.chat.scoring(call.limits())?;
    request.chat.check_modalities()?;

    let echo = match request.chat.echo {
        Some(true) => echoed_text(&conversation),
        _ => String::new(),
    };
    let generation = call.admission.submit(Request {
        model,
        input: Input::Chat(conversation),
        media,
        options,
    })?;
    Ok(Prepared {
        generation,
        writer: ChatWriter {
            settings,
            echo,
            has_reasoning: request.chat.include_reasoning.unwrap_or(true),
            has_prompt_text: request.chat.return_prompt_text.unwrap_or(false),
        },
        dialect: call.dialect(),
    })
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let Prepared {
        mut generation,
        writer,
        dialect,
    } = prepared;
    if !writer.settings.is_streamed {
        check_size(std::slice::from_ref(&generation), LEAST_ENTRY_BYTES)?;
    }
    generation.begin().await?;
    let headers = Shrinking::of(&generation.prompt).headers();
    if !writer.settings.is_streamed {
        let answers = generation.collect().await?;
        return whole_reply(headers, generation.memory.clone(), move |body| {
            body.write(&writer.whole(&mut generation, &answers))
        })
        .await;
    }
    let chunks = async_stream::try_stream! {
        for index in 0..generation.choices() {
            yield data(&writer.opening_chunk(&generation, index));
        }
        while let Some(token) = generation.next().await? {
            yield data(&writer.token_chunk(&mut generation, &token));
        }
        if writer.settings.usage_at_end {
            yield data(&writer.usage_chunk(&generation));
        }
    };
    Ok(chunk_stream(headers, dialect, chunks))
}
