//! `/v1/responses`, without stored state.

mod answer;
mod events;
mod items;
mod reply;
mod request;

use axum::response::{Response, sse};
use futures_util::Stream;
use serde_json::Value;

use self::answer::Answer;
use self::events::EventWriter;
pub use self::events::ResponseEvent;
pub use self::reply::ResponseObject;
use self::reply::ResponseWriter;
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
    response: ResponseWriter,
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
        answer: Answer::new(generation),
        response: ResponseWriter::new(model_name, request.repeated),
        is_streamed,
    })
}

/// Waits for one more token, and writes its events. Returns false once the stream has ended.
async fn advance(answer: &mut Answer, response: &ResponseWriter, writer: &mut EventWriter) -> bool {
    match answer.generation.next().await {
        Ok(Some(token)) => {
            for growth in answer.push(token) {
                writer.add(answer, growth);
            }
            return true;
        }
        Ok(None) => writer.close(answer, &response.finished(answer)),
        Err(error) => writer.fail(&error),
    }
    false
}

fn stream(mut answer: Answer, response: ResponseWriter) -> impl Stream<Item = sse::Event> {
    async_stream::stream! {
        let mut writer = EventWriter::default();
        writer.open(&response.opening(&answer));
        let mut goes_on = true;
        loop {
            for event in writer.take() {
                yield event;
            }
            if !goes_on {
                break;
            }
            goes_on = advance(&mut answer, &response, &mut writer).await;
        }
    }
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let Prepared {
        mut answer,
        response,
        is_streamed,
    } = prepared;
    answer.generation.begin().await?;
    let headers = Shrinking::of(&answer.generation.prompt).headers();
    if is_streamed {
        return Ok(event_stream(headers, stream(answer, response)));
    }
    let mut choices = answer.generation.collect().await?;
    whole_reply(headers, answer.generation.memory.clone(), move |body| {
        for token in choices.remove(0).tokens {
            answer.push(token);
        }
        body.write(&response.finished(&answer))
    })
    .await
}
