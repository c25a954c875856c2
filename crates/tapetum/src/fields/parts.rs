//! One part of a message's content: a text or a medium, in the spellings of OpenAI, vLLM and `transformers`.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_untagged::UntaggedEnumVisitor;

use super::attachments::{self, FileFields, Link, Settings};
use super::unsupported::{self, OtherFields};
use crate::json::{self, FieldError, FieldResult, Texts, Within, is_off, required};
use crate::service::{Piece, SentAs, Source};

const ALLOWED_TYPES: &str = "text, image_url, video_url or file; audio is not read";

/// For each kind of part, the keys that may hold its source.
const OPENAI_PICTURE: &[&str] = &["image_url"];
const PICTURE: &[&str] = &["image", "image_url", "url", "path", "base64"];
const OPENAI_VIDEO: &[&str] = &["video_url"];
const VIDEO: &[&str] = &["video", "video_url", "url", "path", "base64"];
const FILE: &[&str] = &["file", "file_data", "file_url", "url", "path", "base64"];
const RESPONSES_FILE: &[&str] = &["file_data", "file_url", "file"];

#[derive(JsonSchema)]
#[schemars(untagged, rename = "ContentPart")]
pub enum Part {
    Text(String),
    // Only its `type` tells which of its fields are read, so they are read in a second step.
    Object(#[schemars(with = "PartFields")] OtherFields),
}

impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("an object")
            .string(|text| Ok(Self::Text(text.to_owned())))
            .map(|fields| fields.deserialize().map(Self::Object))
            .deserialize(deserializer)
    }
}

#[derive(JsonSchema)]
#[schemars(inline)]
#[expect(dead_code)]
struct PartFields {
    /// `text`, `input_text`, `output_text` or `refusal`; `image_url`, `input_image` or `image`; `file` or `input_file`;
    /// `video_url`, `input_video` or `video`. If it is missing, the other fields tell.
    #[schemars(rename = "type")]
    kind: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<Link>,
    /// Its URL may also be `data:video/jpeg;base64,` and frames with commas between them.
    video_url: Option<Link>,
    file: Option<FileFields>,
    #[schemars(flatten)]
    input_file: FileFields,
    /// A URL, a path or bare base64, as `transformers` takes it.
    image: Option<String>,
    /// The same for a clip, or a list of its frames.
    video: Option<Texts>,
    /// Another name for `image` or `video`.
    url: Option<String>,
    /// Another name for `image` or `video`.
    path: Option<String>,
    /// Another name for `image` or `video`.
    base64: Option<String>,
    #[schemars(flatten)]
    settings: Settings,
}

/// Some clients send every field that they know, also `"image_url": {"url": null, "detail": "auto"}` beside a text.
fn is_blank(value: &Value) -> bool {
    let is_unset = |(key, value): (&String, &Value)| key == "detail" || is_off(value);
    match value {
        Value::Object(entries) => entries.iter().all(is_unset),
        other => is_off(other),
    }
}

fn has(fields: &OtherFields, key: &str) -> bool {
    fields.get(key).is_some_and(|value| !is_blank(value))
}

fn take_string(fields: &mut OtherFields, key: &str) -> FieldResult<Option<String>> {
    json::read(&fields.remove(key).unwrap_or_default()).within(key)
}

/// The type of a part that does not say its own.
fn implied_type(fields: &OtherFields) -> &'static str {
    let mut types = ["image_url", "video_url", "file", "image", "video"].into_iter();
    types.find(|key| has(fields, key)).unwrap_or("text")
}

fn into_text(mut fields: OtherFields, key: &str) -> FieldResult<Piece> {
    let text = take_string(&mut fields, key)?;
    fields.retain(|_, value| !is_blank(value));
    unsupported::check_media(&fields, &[])?;
    required(text, key, "a string").map(Piece::Text)
}

/// `keys` may hold its source. If none does, the error names the first.
fn into_medium(mut fields: OtherFields, sent_as: SentAs, keys: &[&str]) -> FieldResult<Piece> {
    if has(&fields, "text") {
        let noun = sent_as.noun();
        let problem =
            format!("stands in a {noun}'s part, where it is not read; give it a part of its own");
        return Err(FieldError::new("text", problem));
    }
    let mut given = keys.iter().filter(|key| has(&fields, key));
    let key = *given.next().unwrap_or(&keys[0]);
    if let Some(second) = given.next() {
        let problem = format!("stands beside `{key}`, and a part has one source; send two parts");
        return Err(FieldError::new(second, problem));
    }
    let source = fields.remove(key).unwrap_or_default();
    fields.retain(|_, value| !is_blank(value));
    attachments::read(sent_as, key, source, fields).map(Piece::Medium)
}

fn into_piece(mut fields: OtherFields) -> FieldResult<Piece> {
    let kind = take_string(&mut fields, "type")?;
    match kind.as_deref().unwrap_or_else(|| implied_type(&fields)) {
        "text" | "input_text" | "output_text" => into_text(fields, "text"),
        "refusal" => into_text(fields, "refusal"),
        "image_url" | "input_image" => into_medium(fields, SentAs::Picture, OPENAI_PICTURE),
        "image" => into_medium(fields, SentAs::Picture, PICTURE),
        "video_url" | "input_video" => into_medium(fields, SentAs::Video, OPENAI_VIDEO),
        "video" => into_medium(fields, SentAs::Video, VIDEO),
        "file" => into_medium(fields, SentAs::File, FILE),
        "input_file" => into_medium(fields, SentAs::File, RESPONSES_FILE),
        other => Err(FieldError::wrong("type", &other.into(), ALLOWED_TYPES)),
    }
}

impl Part {
    /// Its texts, before they are checked.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Object(fields) => ["text", "refusal"]
                .into_iter()
                .filter_map(|key| fields.get(key)?.as_str())
                .collect(),
        }
    }

    pub fn into_piece(self) -> FieldResult<Piece> {
        match self {
            Self::Text(text) => Ok(Piece::Text(text)),
            Self::Object(fields) => into_piece(fields),
        }
    }

    /// An item of a message's `images` or `videos` may be a source, have one in `data` or `url`, or be a whole part.
    pub fn into_listed(self, sent_as: SentAs) -> FieldResult<Piece> {
        let url = match self {
            Self::Text(url) => url,
            Self::Object(fields) if implied_type(&fields) != "text" => return into_piece(fields),
            Self::Object(mut fields) => {
                let key = ["data", "url"].into_iter().find(|key| has(&fields, key));
                let key = key.unwrap_or("data");
                required(take_string(&mut fields, key)?, key, "a string")?
            }
        };
        Ok(Piece::medium(sent_as, Source::Url(url)))
    }
}
