//! `/api/generate`

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::answer::{Prepared, prepare_answer};
use super::context;
use super::messages::{non_empty, turn_with_pictures};
use super::options::AnswerFields;
use super::reply::Shape;
use crate::fields::{PictureFields, unsupported};
use crate::json::{self, FieldError, FieldResult, TokenId, is_off, token_ids};
use crate::server::call::{Call, ModelField};
use crate::service::{Conversation, Formatting, Input, RawPrompt, Result, Role, Source, Turn};

#[derive(JsonSchema)]
#[schemars(rename = "OllamaGenerateRequest")]
pub struct GenerateRequest {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    prompt: PromptFields,
    #[schemars(flatten)]
    pictures: PictureFields,
    #[schemars(flatten)]
    answer: AnswerFields,
}

#[derive(Deserialize, JsonSchema)]
struct PromptFields {
    /// The user's message. With neither it nor `images`, the model is only loaded.
    prompt: Option<String>,
    /// Base64 or URLs.
    images: Option<Vec<String>>,
    system: Option<String>,
    /// That of an earlier reply, whose conversation goes on.
    context: Option<Vec<TokenId>>,
    /// No template applies, and each picture needs a placeholder such as `[img-0]`.
    raw: Option<bool>,
}

impl PromptFields {
    fn is_empty(&self) -> bool {
        self.prompt.as_ref().is_none_or(String::is_empty)
            && self.images.as_ref().is_none_or(Vec::is_empty)
    }

    fn into_raw(self) -> FieldResult<RawPrompt> {
        let problem = "needs the chat template, which `raw` turns off";
        if non_empty(self.system).is_some() {
            return Err(FieldError::new("system", problem));
        }
        if self.context.is_some_and(|context| !context.is_empty()) {
            return Err(FieldError::new("context", problem));
        }
        let images = self.images.unwrap_or_default();
        Ok(RawPrompt {
            text: self.prompt.unwrap_or_default(),
            pictures: images.into_iter().map(Source::Url).collect(),
            videos: Vec::new(),
            add_special_tokens: true,
            formatting: Formatting::AsWritten,
        })
    }

    /// A system message replaces that of the context, since clients send theirs each time.
    fn into_turns(self) -> FieldResult<Vec<Turn>> {
        let mut turns = context::read(&token_ids(self.context.unwrap_or_default()))?;
        if let Some(text) = non_empty(self.system) {
            turns.retain(|turn| turn.role != Role::System);
            turns.insert(0, Turn::text(Role::System, text));
        }
        let text = self.prompt.unwrap_or_default();
        let images = self.images.unwrap_or_default();
        turns.push(turn_with_pictures(Role::User, text, images));
        Ok(turns)
    }
}

impl GenerateRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    fn read(body: Value) -> FieldResult<Self> {
        let fields = json::object(&body)?;
        unsupported::refuse(fields, &["suffix", "tools"])?;
        unsupported::check_unread_input(fields, &["prompt", "system", "images"])?;
        if !is_off(&body["template"]) {
            let problem = "is not implemented; write the whole prompt, and set `raw`";
            return Err(FieldError::new("template", problem));
        }
        Ok(Self {
            model: json::read(&body)?,
            prompt: json::read(&body)?,
            pictures: json::read(&body)?,
            answer: AnswerFields::read(&body)?,
        })
    }
}

pub fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    let request = GenerateRequest::read(body)?;
    let mut context = None;
    let input = if request.prompt.is_empty() {
        None
    } else if request.prompt.raw == Some(true) {
        Some(Input::Raw(request.prompt.into_raw()?))
    } else {
        let turns = request.prompt.into_turns()?;
        for turn in &turns {
            let numbers = context.get_or_insert_default();
            context::append(numbers, turn.role, &turn.joined_text());
        }
        Some(Input::Chat(Conversation {
            thinking: request.answer.thinking(),
            ..Conversation::new(turns)
        }))
    };
    let media = call.media_options(&request.pictures)?;
    let shape = Shape::Generate { context };
    prepare_answer(call, request.model, input, media, request.answer, shape)
}
