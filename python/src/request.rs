//! A request as Python has made it, and its conversion to the service's types.

use pyo3::exceptions::PyValueError;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyString;
use serde_json::Value;
use tapetum::internal::{
    self, AdapterRequest, Admission, AnswerLength, ConversationFields, Count, Error, Formatting,
    Generation, GenerationFields, GenerationOptions, Input, Limits, PictureFields, Piece,
    RawPrompt, Result, Served, Source, TextRule, check_unread_input, read_fields,
};

use crate::sources::to_sources;
use crate::values::to_value;

/// In a message, the URL `attachment:N` stands for the request's picture with the index N.
const ATTACHMENT_SCHEME: &str = "attachment:";

/// In Python, `max_tokens=None` asks for the rest of the context, whatever the model's default is.
const ANSWER_LENGTH: AnswerLength = AnswerLength {
    default: None,
    minimum: 1,
};

/// It holds no Python object, so the service's threads never need the interpreter.
pub struct Request {
    /// The parameters and the messages, under the names of OpenAI's and vLLM's APIs.
    pub fields: Value,
    pub prompt: Prompt,
    pub pictures: Vec<Source>,
    pub videos: Vec<Source>,
    /// Whether it asks for an embedding or a score.
    pub pools: bool,
    adapter: Option<AdapterRequest>,
}

pub enum Prompt {
    /// The messages, or a pooling model's parts, are in the request's fields.
    InFields,
    Text(String),
    Tokens(Vec<u32>),
}

/// A request that the engine has.
pub struct Submitted {
    pub generation: Generation,
    /// Whether more answers are drawn than are returned. Only the end tells which those are.
    pub picks_best: bool,
}

impl Prompt {
    fn extract(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if object.is_none() {
            return Ok(Self::InFields);
        }
        if object.is_instance_of::<PyString>() {
            return object.extract().map(Self::Text);
        }
        let tokens = object.extract().map_err(|_| {
            PyValueError::new_err("`prompt_token_ids` must be a list of whole numbers from 0 up")
        })?;
        Ok(Self::Tokens(tokens))
    }
}

impl Request {
    /// Copies a `tapetum._requests.Request`.
    pub fn extract(object: &Bound<'_, PyAny>, limits: &Limits) -> PyResult<Self> {
        let fields = to_value(&object.getattr("fields")?, limits.json_depth)?;
        let prompt = Prompt::extract(&object.getattr("prompt")?)?;
        let adapter: Option<(String, String, String, Option<String>)> =
            object.getattr("adapter")?.extract()?;
        Ok(Self {
            fields,
            prompt,
            pictures: to_sources(&object.getattr("pictures")?)?,
            videos: to_sources(&object.getattr("videos")?)?,
            pools: object.getattr("pools")?.extract()?,
            adapter: adapter.map(|(name, id, source, version)| AdapterRequest {
                name,
                id,
                source,
                version,
            }),
        })
    }

    /// Blocks while its adapter loads, if it has one.
    pub fn model(&self, admission: &Admission) -> Result<Arc<Served>> {
        let models = &admission.service.models;
        match &self.adapter {
            Some(adapter) => models.with_adapter(adapter),
            None => models.get(None),
        }
    }

    /// Whether its prompt has a link, which may be a picture's URL or mere text.
    pub fn may_download(&self) -> bool {
        let prompt_has_link = match &self.prompt {
            Prompt::InFields if self.pools => holds_link(&self.fields),
            Prompt::InFields => holds_link(&self.fields["messages"]),
            Prompt::Text(text) => has_link(text),
            Prompt::Tokens(_) => false,
        };
        prompt_has_link || self.pictures.iter().chain(&self.videos).any(is_link)
    }

    /// Checks the fields, and blocks until the engine has the request.
    pub fn submit(self, admission: &Admission) -> Result<Submitted> {
        let settings = &admission.service.settings;
        let model = self.model(admission)?;
        let options = self.generation_options(&settings.limits)?;
        let media = read_fields::<PictureFields>(&self.fields)?.options(&settings.media)?;
        let picks_best = options.drawn_choices() > options.choices;

        let input = self.into_input(&model)?;
        let generation = if matches!(input, Input::Chat(_)) {
            admission.submit(internal::Request {
                model,
                input,
                media,
                options,
            })?
        } else {
            // This call also limits the log-probabilities of a raw prompt.
            let inputs = std::iter::once(input);
            let mut generations = admission.submit_each(&model, inputs, &media, options)?;
            generations.remove(0)
        };
        Ok(Submitted {
            generation,
            picks_best,
        })
    }

    fn generation_options(&self, limits: &Limits) -> Result<GenerationOptions> {
        let fields = GenerationFields::read(&self.fields)?;
        let mut options = fields.into_options(ANSWER_LENGTH, limits)?;
        let logprobs: Count = read_fields(&self.fields["logprobs"])?;
        // An error has the name that the server's route has for this count.
        let name = match self.prompt {
            Prompt::InFields => "top_logprobs",
            Prompt::Text(_) | Prompt::Tokens(_) => "logprobs",
        };
        if !logprobs.is_false() {
            options.scoring.answer = logprobs.check(name, 0..=limits.top_logprobs)?;
        }
        Ok(options)
    }

    fn into_input(self, model: &Served) -> Result<Input> {
        let Some(fields) = self.fields.as_object() else {
            return Err(Error::invalid("the fields of a request must be a dict"));
        };
        let input_field = match self.prompt {
            Prompt::InFields => "messages",
            Prompt::Text(_) | Prompt::Tokens(_) => "prompt",
        };
        check_unread_input(fields, &[input_field])?;

        match self.prompt {
            Prompt::InFields => {
                let fields = ConversationFields::read(&self.fields)?;
                let mut conversation = fields.into_conversation(TextRule::Verbatim)?;
                let mut attachments: Vec<_> = self.pictures.into_iter().map(Some).collect();
                for turn in &mut conversation.turns {
                    attach(&mut turn.pieces, &mut attachments);
                }
                Ok(Input::Chat(conversation))
            }
            Prompt::Text(text) => Ok(Input::Raw(raw_prompt(text, self.pictures, self.videos))),
            Prompt::Tokens(tokens) if self.pictures.is_empty() && self.videos.is_empty() => {
                Ok(Input::Tokens(tokens))
            }
            Prompt::Tokens(tokens) => {
                // Placeholders are found in text. This text has its special tokens already.
                let mut raw = raw_prompt(model.detokenize(&tokens)?, self.pictures, self.videos);
                raw.add_special_tokens = false;
                Ok(Input::Raw(raw))
            }
        }
    }
}

fn has_link(text: &str) -> bool {
    text.contains("://")
}

fn is_link(source: &Source) -> bool {
    match source {
        Source::Url(url) => has_link(url),
        Source::Frames { frames, .. } => frames.iter().any(is_link),
        Source::Bytes(_) | Source::Pixels(_) | Source::Opened(_) => false,
    }
}

fn holds_link(value: &Value) -> bool {
    match value {
        Value::String(text) => has_link(text),
        Value::Array(items) => items.iter().any(holds_link),
        Value::Object(entries) => entries.values().any(holds_link),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

fn raw_prompt(text: String, pictures: Vec<Source>, videos: Vec<Source>) -> RawPrompt {
    RawPrompt {
        text,
        pictures,
        videos,
        add_special_tokens: true,
        formatting: Formatting::CompletionTemplate,
    }
}

/// Puts each attachment in the place of the URL that stands for it.
pub fn attach(pieces: &mut [Piece], attachments: &mut [Option<Source>]) {
    for piece in pieces {
        let Piece::Medium(medium) = piece else {
            continue;
        };
        for source in medium.source.files_mut() {
            if let Some(attachment) = take_attachment(source, attachments) {
                *source = attachment;
            }
        }
    }
}

fn take_attachment(source: &Source, attachments: &mut [Option<Source>]) -> Option<Source> {
    let Source::Url(url) = source else {
        return None;
    };
    let index: usize = url.strip_prefix(ATTACHMENT_SCHEME)?.parse().ok()?;
    attachments.get_mut(index)?.take()
}
