//! `/api/chat`

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::answer::{Prepared, prepare_answer};
use super::messages::Message;
use super::options::AnswerFields;
use super::reply::Shape;
use crate::fields::{PictureFields, ToolFields, unsupported};
use crate::json::{self, FieldResult, Within, convert_each};
use crate::server::call::{Call, ModelField};
use crate::server::prefill::with_prefill;
use crate::service::{Conversation, Input, Result};

#[derive(JsonSchema)]
#[schemars(rename = "OllamaChatRequest")]
pub struct ChatRequest {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    list: MessageList,
    #[schemars(flatten)]
    tools: ToolFields,
    #[schemars(flatten)]
    pictures: PictureFields,
    #[schemars(flatten)]
    answer: AnswerFields,
}

#[derive(Deserialize, JsonSchema)]
struct MessageList {
    /// A last message of the assistant's is continued. With none, the model is only loaded.
    messages: Option<Vec<Message>>,
}

/// Ollama never checks a tool's schema, so its clients write some that are none: null for what is not set, and
/// `"string, integer"` for a union.
fn mend_schema(parameters: &mut Value) {
    let Some(keywords) = parameters.as_object_mut() else {
        return;
    };
    keywords.retain(|_, value| !value.is_null());
    let Some(Value::Object(properties)) = keywords.get_mut("properties") else {
        return;
    };
    for property in properties.values_mut().filter_map(Value::as_object_mut) {
        property.retain(|key, value| !value.is_null() || key == "const" || key == "default");
        if let Some(Value::String(names)) = property.get("type")
            && names.contains(", ")
        {
            let union = names.split(", ").collect();
            property.insert("type".to_owned(), union);
        }
    }
}

impl ChatRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    fn read(mut body: Value) -> FieldResult<Self> {
        unsupported::check_unread_input(json::object(&body)?, &["messages"])?;
        if let Some(Value::Array(tools)) = body.get_mut("tools") {
            let parameters = tools
                .iter_mut()
                .filter_map(|tool| tool.pointer_mut("/function/parameters"));
            parameters.for_each(mend_schema);
        }
        Ok(Self {
            model: json::read(&body)?,
            list: json::read(&body)?,
            tools: json::read(&body)?,
            pictures: json::read(&body)?,
            answer: AnswerFields::read(&body)?,
        })
    }
}

pub fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    let request = ChatRequest::read(body)?;
    let messages = request.list.messages.unwrap_or_default();
    let turns = convert_each(messages, Message::into_turn).within("messages")?;
    let conversation = Conversation {
        tools: request.tools.into_tools()?,
        thinking: request.answer.thinking(),
        ..with_prefill(turns)
    };
    let has_turns = !conversation.turns.is_empty();
    let input = has_turns.then_some(Input::Chat(conversation));
    let media = call.media_options(&request.pictures)?;
    prepare_answer(
        call,
        request.model,
        input,
        media,
        request.answer,
        Shape::Chat,
    )
}
