//! The body of a completions request.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_untagged::UntaggedEnumVisitor;

use crate::fields::unsupported::{self, OtherFields};
use crate::fields::{GenerationFields, PictureFields};
use crate::json::{
    self, Count, FieldError, FieldResult, TokenId, Within, convert_each, is_off, token_ids,
};
use crate::server::call::ModelField;
use crate::server::openai::reply::ReplyFields;
use crate::service::{Formatting, Input, Limits, RawPrompt, Source};

const ALLOWED_PROMPTS: &str = "a string, a list of token ids, or a list of either";

/// The part of a completions request that decides its prompts.
#[derive(JsonSchema)]
pub struct CompletionPrompts {
    #[schemars(flatten)]
    pub model: ModelField,
    #[schemars(flatten)]
    pub inputs: InputFields,
    #[schemars(flatten)]
    pub pictures: PictureFields,
}

impl CompletionPrompts {
    pub fn read(body: &Value) -> FieldResult<Self> {
        unsupported::check_unread_input(json::object(body)?, &["prompt", "multi_modal_data"])?;
        Ok(Self {
            model: json::read(body)?,
            inputs: json::read(body)?,
            pictures: json::read(body)?,
        })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct InputFields {
    // Only its first item tells a list of tokens from a list of prompts, so it is read in a second step.
    #[serde(default)]
    #[schemars(with = "PromptList", !default)]
    prompt: Value,
    /// The media of each prompt, which needs a placeholder for each.
    multi_modal_data: Option<MultiModalData>,
    /// It is true by default.
    add_special_tokens: Option<bool>,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
enum PromptList {
    One(OnePrompt),
    Many(Vec<OnePrompt>),
}

#[derive(JsonSchema)]
#[schemars(untagged, rename = "Prompt")]
enum OnePrompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

impl PromptList {
    fn read(sent: Value) -> FieldResult<Self> {
        match sent {
            Value::Array(items)
                if matches!(items[..], [Value::String(_) | Value::Array(_), ..]) =>
            {
                convert_each(items, OnePrompt::read).map(Self::Many)
            }
            one => OnePrompt::read(one).map(Self::One),
        }
    }
}

impl OnePrompt {
    fn read(sent: Value) -> FieldResult<Self> {
        match sent {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => json::read(&sent).map(Self::Tokens),
            other => Err(FieldError::wrong("", &other, ALLOWED_PROMPTS)),
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
struct MultiModalData {
    /// A document's placeholder stands for all its pages.
    image: Option<Urls>,
    video: Option<Urls>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
enum Urls {
    One(String),
    Many(Vec<String>),
}

impl<'de> Deserialize<'de> for Urls {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a list")
            .string(|url| Ok(Self::One(url.to_owned())))
            .seq(|urls| urls.deserialize().map(Self::Many))
            .deserialize(deserializer)
    }
}

impl Urls {
    fn into_sources(self) -> Vec<Source> {
        match self {
            Self::One(url) => vec![Source::Url(url)],
            Self::Many(urls) => urls.into_iter().map(Source::Url).collect(),
        }
    }
}

impl MultiModalData {
    fn check(&self, prompts: &[OnePrompt]) -> FieldResult<()> {
        if !self.other.values().all(is_off) {
            let problem = "may hold only `image`, which takes documents too, and `video`";
            return Err(FieldError::new("", problem));
        }
        let has_media = self.image.is_some() || self.video.is_some();
        let is_tokens = |prompt: &OnePrompt| matches!(prompt, OnePrompt::Tokens(_));
        if has_media && prompts.iter().any(is_tokens) {
            let problem = "needs a prompt of text, with a placeholder for each picture or video";
            return Err(FieldError::new("", problem));
        }
        Ok(())
    }
}

impl InputFields {
    /// Each input gets its copy of the media only when it is taken.
    pub fn into_inputs(self) -> FieldResult<impl ExactSizeIterator<Item = Input>> {
        let prompts = match PromptList::read(self.prompt).within("prompt")? {
            PromptList::One(prompt) => vec![prompt],
            PromptList::Many(prompts) => prompts,
        };
        let media = self.multi_modal_data.unwrap_or_default();
        media.check(&prompts).within("multi_modal_data")?;
        let pictures = media.image.map_or(Vec::new(), Urls::into_sources);
        let videos = media.video.map_or(Vec::new(), Urls::into_sources);
        let add_special_tokens = self.add_special_tokens.unwrap_or(true);
        let to_input = move |(prompt, (pictures, videos))| match prompt {
            OnePrompt::Tokens(tokens) => Input::Tokens(token_ids(tokens)),
            OnePrompt::Text(text) => Input::Raw(RawPrompt {
                text,
                pictures,
                videos,
                add_special_tokens,
                formatting: Formatting::CompletionTemplate,
            }),
        };
        let copies = std::iter::repeat_n((pictures, videos), prompts.len());
        Ok(prompts.into_iter().zip(copies).map(to_input))
    }

    /// For a route that takes no list of prompts.
    pub fn into_only_input(self) -> FieldResult<Input> {
        if self.prompt[0].is_string() || self.prompt[0].is_array() {
            let allowed = "one string, or one list of token ids";
            return Err(FieldError::wrong("prompt", &self.prompt, allowed));
        }
        json::required(self.into_inputs()?.next(), "prompt", ALLOWED_PROMPTS)
    }
}

#[derive(JsonSchema)]
pub struct CompletionRequest {
    #[schemars(flatten)]
    pub prompts: CompletionPrompts,
    #[schemars(flatten)]
    pub generation: GenerationFields,
    #[schemars(flatten)]
    pub reply: ReplyFields,
    #[schemars(flatten)]
    pub completion: CompletionFields,
}

impl CompletionRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    pub fn read(body: Value) -> FieldResult<Self> {
        Ok(Self {
            prompts: CompletionPrompts::read(&body)?,
            generation: GenerationFields::read(&body)?,
            reply: json::read(&body)?,
            completion: json::read(&body)?,
        })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CompletionFields {
    /// How many of the likeliest tokens to report at each position.
    logprobs: Count,
    /// The prompt is repeated before each answer. With it, `max_tokens` may be 0.
    pub echo: Option<bool>,
}

impl CompletionFields {
    /// Some clients send `logprobs: false`, as they do for chat.
    pub fn scoring(&self, limits: &Limits) -> FieldResult<Option<usize>> {
        if self.logprobs.is_false() {
            return Ok(None);
        }
        self.logprobs.check("logprobs", 0..=limits.top_logprobs)
    }
}
