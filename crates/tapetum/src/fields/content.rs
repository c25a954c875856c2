//! The content of a message: text and pictures, in the spellings of chat completions and of responses.

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_untagged::UntaggedEnumVisitor;
use tapetum_engine::OwnSize;
use tapetum_models::LayoutOptions;

use super::unsupported::{self, OtherFields};
use crate::json::{self, FieldError, FieldResult, Keyword, Whole, Within, convert_each, required};
use crate::service::{Piece, Role, Source, Turn, split_markdown};

/// Other servers' settings of one picture.
const UNSUPPORTED_SETTINGS: [&str; 5] = [
    "resized_height",
    "resized_width",
    "max_dynamic_patch",
    "min_dynamic_patch",
    "max_long_side_pixel",
];

type Pixels = Whole<1, { LayoutOptions::MAX_SIZE as i64 }>;

/// What `![](URL)` in a message's text means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TextRule {
    /// It stays text.
    Verbatim,
    /// It is a picture, as in TGI.
    MarkdownPictures,
}

impl TextRule {
    fn split(self, text: String) -> Vec<Piece> {
        match self {
            Self::Verbatim => vec![Piece::Text(text)],
            Self::MarkdownPictures => split_markdown(&text),
        }
    }
}

#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting(Self::ALLOWED)
            .string(|text| Ok(Self::Text(text.to_owned())))
            .seq(|parts| parts.deserialize().map(Self::Parts))
            .deserialize(deserializer)
    }
}

impl Content {
    pub const ALLOWED: &str = "a string or a list of parts";

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.is_empty(),
        }
    }

    /// Its texts, before they are checked.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Parts(parts) => parts.iter().flat_map(Part::texts).collect(),
        }
    }

    pub fn into_turn(self, role: Role, rule: TextRule) -> FieldResult<Turn> {
        match self {
            Self::Text(text) => {
                let pieces = rule.split(text);
                let is_plain_text = matches!(pieces[..], [] | [Piece::Text(_)]);
                Ok(Turn {
                    is_plain_text,
                    ..Turn::parts(role, pieces)
                })
            }
            Self::Parts(parts) => {
                let mut pieces = Vec::new();
                for piece in convert_each(parts, Part::into_piece)? {
                    match piece {
                        Piece::Text(text) => pieces.extend(rule.split(text)),
                        picture => pieces.push(picture),
                    }
                }
                Ok(Turn::parts(role, pieces))
            }
        }
    }
}

#[derive(JsonSchema)]
#[schemars(untagged, rename = "ContentPart")]
pub enum Part {
    Text(String),
    Object(Box<PartFields>),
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

impl Part {
    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Object(fields) => [&fields.text, &fields.refusal]
                .into_iter()
                .filter_map(Option::as_deref)
                .collect(),
        }
    }

    fn into_piece(self) -> FieldResult<Piece> {
        match self {
            Self::Text(text) => Ok(Piece::Text(text)),
            Self::Object(fields) => fields.into_piece(),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct PartFields {
    /// `text`, `input_text`, `output_text`, `refusal`, `image_url` or `input_image`. If it is missing, the other fields
    /// tell.
    #[serde(rename = "type")]
    kind: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<ImageUrl>,
    detail: Option<Keyword<Detail>>,
    min_pixels: Option<Pixels>,
    max_pixels: Option<Pixels>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Detail {
    Auto,
    Low,
    High,
    Original,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
enum ImageUrl {
    Url(String),
    Object(ImageFields),
    /// It is never read, and the part's type decides what the error says.
    #[schemars(skip)]
    List(Vec<IgnoredAny>),
}

impl<'de> Deserialize<'de> for ImageUrl {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a string")
            .string(|url| Ok(Self::Url(url.to_owned())))
            .seq(|items| items.deserialize().map(Self::List))
            .map(|fields| fields.deserialize().map(Self::Object))
            .deserialize(deserializer)
    }
}

impl ImageUrl {
    fn is_empty(&self) -> bool {
        match self {
            Self::Url(url) => url.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Object(image) => image.url.is_none() && image.other.is_empty(),
        }
    }
}

/// Clients put a picture's settings beside `image_url`, or inside it.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
struct ImageFields {
    /// An `http`, `https`, `data` or `file` URL, or bare base64.
    #[schemars(required)]
    url: Option<String>,
    detail: Option<Keyword<Detail>>,
    min_pixels: Option<Pixels>,
    max_pixels: Option<Pixels>,
    #[serde(flatten)]
    other: OtherFields,
}

impl PartFields {
    fn into_piece(self) -> FieldResult<Piece> {
        let kind = match self.kind.as_deref() {
            Some(kind) => kind,
            None if self.image_url.is_some() => "image_url",
            None => "text",
        };
        let (path, text) = match kind {
            "text" | "input_text" | "output_text" => ("text", self.text),
            "refusal" => ("refusal", self.refusal),
            "image_url" | "input_image" => return self.into_picture(),
            _ => {
                let allowed = "text or image_url; video, audio and files are not read";
                return Err(FieldError::wrong("type", &kind.into(), allowed));
            }
        };
        if self.image_url.is_some_and(|image| !image.is_empty()) {
            return Err(unsupported::unread_media("image_url"));
        }
        unsupported::check_media(&self.other, &[])?;
        required(text, path, "a string").map(Piece::Text)
    }

    fn into_picture(self) -> FieldResult<Piece> {
        unsupported::check_media(&self.other, &[])?;
        if self.text.is_some_and(|text| !text.is_empty()) {
            let problem =
                "stands in a picture's part, where it is not read; give it a part of its own";
            return Err(FieldError::new("text", problem));
        }
        unsupported::refuse(&self.other, &UNSUPPORTED_SETTINGS)?;

        let (url, inner) = match required(self.image_url, "image_url", "a string")? {
            ImageUrl::Url(url) => (url, ImageFields::default()),
            ImageUrl::List(items) => {
                return Err(FieldError::wrong_length(
                    "image_url",
                    items.len(),
                    "a string",
                ));
            }
            ImageUrl::Object(mut inner) => {
                unsupported::refuse(&inner.other, &UNSUPPORTED_SETTINGS).within("image_url")?;
                let url = required(inner.url.take(), "image_url.url", "a string")?;
                (url, inner)
            }
        };
        let size = OwnSize {
            low_detail: self.detail.or(inner.detail) == Some(Keyword(Detail::Low)),
            min_pixels: self.min_pixels.or(inner.min_pixels).map(Whole::count),
            max_pixels: self.max_pixels.or(inner.max_pixels).map(Whole::count),
        };
        Ok(Piece::Picture {
            source: Source::Url(url),
            size,
        })
    }

    /// An item of a message's `images` may be a picture's part, or have its source in `data` or `url`.
    fn into_listed_picture(mut self) -> FieldResult<Piece> {
        if self.image_url.is_some() {
            return self.into_picture();
        }
        let has = |key: &&str| self.other.get(*key).is_some_and(|value| !value.is_null());
        let key = ["data", "url"].into_iter().find(has).unwrap_or("data");
        let source = self.other.remove(key).unwrap_or_default();
        let url = json::read(&source).within(key)?;
        Ok(Piece::picture(Source::Url(url)))
    }
}

/// Where Ollama's and LocalAI's clients list a message's pictures: one source, or several.
#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum PictureList {
    One(Part),
    Many(Vec<Part>),
}

impl<'de> Deserialize<'de> for PictureList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a string")
            .string(|url| match url {
                "" => Ok(Self::Many(Vec::new())),
                url => Ok(Self::One(Part::Text(url.to_owned()))),
            })
            .bool(|is_set| match is_set {
                false => Ok(Self::Many(Vec::new())),
                true => Err(json::expected("a string")),
            })
            .map(|fields| fields.deserialize().map(Self::One))
            .seq(|items| items.deserialize().map(Self::Many))
            .deserialize(deserializer)
    }
}

impl PictureList {
    pub fn into_pieces(self) -> FieldResult<Vec<Piece>> {
        let picture = |item: Part| match item {
            Part::Text(url) => Ok(Piece::picture(Source::Url(url))),
            Part::Object(fields) => fields.into_listed_picture(),
        };
        match self {
            Self::One(item) => Ok(vec![picture(item)?]),
            Self::Many(items) => convert_each(items, picture),
        }
    }
}
