//! `/v1/responses`, without stored state.

mod events;
mod items;
mod reply;
mod request;

use axum::response::{Response, sse};
use futures_util::Stream;
use serde_json::Value;

use self::events::EventWriter;
pub use self::events::ResponseEvent;
use self::reply::Answer;
pub use self::reply::ResponseObject;
pub use self::request::ResponseRequest;
use crate::fields::AnswerLength;
use crate::server::call::Call;
use crate::server::events::event_stream;
use crate::server::settings::Dialect;
use crate::server::shrinking::Shrinking;
use crate::server::whole::whole_reply;
use crate::service::{Input, Request, Result};

pub struct Prepared {
    answer: Answer,
    is_streamed: bool,
}

pub fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    let request = ResponseRequest::read(body)?;
    let model = call.model(&request.model, call.dialect())?;
    let model_name = model.name_for(request.model.model.as_deref()).to_owned();
    let is_streamed = request.generation.is_streamed();

    let rule = call.text_rule();
    let mut conversation = request.input.into_conversation(request.template, rule)?;
    conversation.continues_assistant |= call.dialect() == Dialect::Tgi;
    let length = AnswerLength {
        default: model.defaults.max_new_tokens,
        minimum: 1,
    };
    let mut options = request.generation.into_options(length, call.limits())?;
    options.scoring.answer = request.logprobs.scoring(call.limits())?;

    let generation = call.admission.submit(Request {
        model,
        input: Input::Chat(conversation),
        media: call.media_options(&request.pictures)?,
        options,
    })?;
    Ok(Prepared {
        answer: Answer::new(generation, model_name, request.repeated),
        is_streamed,
    })
}

/// Waits for one more token, and writes its events. Returns false once the stream has ended.
async fn advance(answer: &mut Answer, writer: &mut EventWriter) -> bool {
    match answer.generation.next().await {
        Ok(Some(token)) => {
            let text = answer.extend(vec![token]);
            writer.add_text(answer, &text);
            return true;
        }
        Ok(None) => writer.close(answer),
        Err(error) => writer.fail(&error),
    }
    false
}

fn stream(mut answer: Answer) -> impl Stream<Item = sse::Event> {
    async_stream::stream! {
        let mut writer = EventWriter::default();
        writer.open(&answer);
        let mut goes_on = true;
        loop {
            for event in writer.take() {
                yield event;
            }
            if !goes_on {
                break;
            }
            goes_on = advance(&mut answer, &mut writer).await;
        }
    }
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let mut answer = prepared.answer;
    answer.generation.begin().await?;
    let headers = Shrinking::of(&answer.generation.prompt).headers();
    if prepared.is_streamed {
        return Ok(event_stream(headers, stream(answer)));
    }
    let mut choices = answer.generation.collect().await?;
    whole_reply(headers, answer.generation.memory.clone(), move |body| {
        answer.extend(choices.remove(0).tokens);
        body.write(&answer.finished())
    })
    .await
}
