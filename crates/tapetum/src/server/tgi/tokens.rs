//! TGI's `/tokenize` and `/chat_tokenize`.

use std::borrow::Cow;
use std::ops::Range;

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tapetum_engine::Prompt;
use tapetum_models::Markers;

use crate::fields::{PictureFields, unsupported};
use crate::json::{self, Within};
use crate::server::call::{Call, ModelField};
use crate::server::openai::chat::ChatPrompt;
use crate::server::settings::Dialect;
use crate::service::{Error, Formatting, Input, RawPrompt, Result, Served};

/// Each takes some tens of bytes in a reply.
const MAX_DESCRIBED_TOKENS: usize = 1 << 18;
/// A token is looked for behind at most this many characters of white space.
const MAX_SKIPPED_SPACES: usize = 256;

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "TgiTokenizeRequest")]
pub struct TokenizeRequest {
    model: Option<String>,
    /// It is read as written. A picture in it is `![](URL)`.
    #[schemars(required)]
    inputs: Option<String>,
    parameters: Option<PictureFields>,
    /// It is true by default.
    add_special_tokens: Option<bool>,
}

/// Offsets count bytes of the prompt's text. A token that is not in that text, such as a BOS or a picture's, has an
/// empty range.
#[derive(Serialize, JsonSchema)]
pub struct PromptToken<'a> {
    id: u32,
    text: Cow<'a, str>,
    start: usize,
    stop: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatTokenized<'a> {
    tokenize_response: Vec<PromptToken<'a>>,
    templated_text: &'a str,
}

/// Finds a prompt's tokens in its text.
struct Locator<'a> {
    text: &'a str,
    markers: Option<&'a Markers>,
}

impl Locator<'_> {
    /// It is empty if the offset is inside a character.
    fn rest(&self, offset: usize) -> &str {
        self.text.get(offset..).unwrap_or_default()
    }

    fn after_placeholder(&self, offset: usize) -> usize {
        let placeholder = self
            .markers
            .and_then(|markers| markers.read(self.rest(offset)));
        offset + placeholder.map_or(0, |(length, _)| length)
    }

    /// Some special tokens swallow the white space after them.
    fn after_space(&self, offset: usize) -> usize {
        let characters = self.rest(offset).chars().take(MAX_SKIPPED_SPACES);
        let spaces = characters.take_while(|character| character.is_whitespace());
        offset + spaces.map(char::len_utf8).sum::<usize>()
    }

    /// The range of a token that follows `offset`.
    fn find(&self, token: &[u8], offset: usize) -> Option<Range<usize>> {
        // SentencePiece adds a space that the text does not have.
        let spellings = [token, token.strip_prefix(b" ").unwrap_or(token)];
        let after_space = self.after_space(offset);
        let starts = [
            self.after_placeholder(offset),
            offset,
            self.after_placeholder(after_space),
            after_space,
        ];
        for start in starts {
            let rest = &self.text.as_bytes()[start..];
            if let Some(spelling) = spellings.iter().find(|bytes| rest.starts_with(bytes)) {
                return Some(start..start + spelling.len());
            }
        }
        None
    }
}

fn describe_tokens<'a>(model: &'a Served, prompt: &'a Prompt) -> Result<Vec<PromptToken<'a>>> {
    let count = prompt.tokens().len();
    if count > MAX_DESCRIBED_TOKENS {
        return Err(Error::invalid(format!(
            "the prompt has {count} tokens, and at most {MAX_DESCRIBED_TOKENS} are described"
        )));
    }
    let locator = Locator {
        text: prompt.text(),
        markers: model.spec().vision().map(|vision| vision.markers()),
    };
    let mut described = Vec::with_capacity(count);
    let mut offset = 0;
    for (index, &id) in prompt.tokens().iter().enumerate() {
        if prompt.is_first_slot(index) {
            offset = locator.after_space(offset);
        }
        let own_bytes = model.spec().tokenizer.bytes(id);
        let range = locator.find(own_bytes, offset).unwrap_or(offset..offset);
        let shown = if range.is_empty() {
            own_bytes
        } else {
            &prompt.text().as_bytes()[range.clone()]
        };
        described.push(PromptToken {
            id,
            text: String::from_utf8_lossy(shown),
            start: range.start,
            stop: range.end,
        });
        offset = range.end;
    }
    Ok(described)
}

pub fn tokenize(call: &Call, body: Value) -> Result<Response> {
    unsupported::check_unread_input(json::object(&body)?, &["inputs"])?;
    let request: TokenizeRequest = json::read(&body)?;
    drop(body);
    let model_field = ModelField {
        model: request.model,
    };
    let model = call.model(&model_field, Dialect::Tgi)?;
    let input = Input::Raw(RawPrompt {
        text: json::required(request.inputs, "inputs", "a string")?,
        pictures: Vec::new(),
        videos: Vec::new(),
        add_special_tokens: request.add_special_tokens.unwrap_or(true),
        formatting: Formatting::AsWritten,
    });
    let parameters = request.parameters.unwrap_or_default();
    let media = call.media_options(&parameters).within("parameters")?;
    let prompt = call.admission.prompt(&model, input, &media)?;
    Ok(Json(describe_tokens(&model, &prompt)?).into_response())
}

pub fn chat_tokenize(call: &Call, body: Value) -> Result<Response> {
    let request = ChatPrompt::read(&body)?;
    drop(body);
    let (model, prompt) = request.build(call, Dialect::Tgi)?;
    let reply = ChatTokenized {
        tokenize_response: describe_tokens(&model, &prompt)?,
        templated_text: prompt.text(),
    };
    Ok(Json(reply).into_response())
}
