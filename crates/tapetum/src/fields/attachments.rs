//! Where the medium of a part comes from, and what the part says about its size.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_untagged::UntaggedEnumVisitor;
use tapetum_engine::OwnSize;
use tapetum_models::LayoutOptions;
use url::Url;

use super::unsupported::{self, OtherFields};
use crate::json::{self, FieldError, FieldResult, Keyword, Whole, Within, is_off, required};
use crate::service::{Attachment, SentAs, Source};

/// Other servers' settings of one medium.
const UNSUPPORTED_SETTINGS: [&str; 5] = [
    "resized_height",
    "resized_width",
    "max_dynamic_patch",
    "min_dynamic_patch",
    "max_long_side_pixel",
];

/// A longer text is taken for base64.
const MAX_PATH_BYTES: usize = 4096;

type Pixels = Whole<1, { LayoutOptions::MAX_SIZE as i64 }>;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Detail {
    Auto,
    Low,
    High,
    Original,
}

/// Clients put them beside a part's source, or inside it.
#[derive(Default, Deserialize, JsonSchema)]
pub struct Settings {
    detail: Option<Keyword<Detail>>,
    min_pixels: Option<Pixels>,
    max_pixels: Option<Pixels>,
}

impl Settings {
    fn read(fields: OtherFields) -> FieldResult<Self> {
        unsupported::refuse(&fields, &UNSUPPORTED_SETTINGS)?;
        json::read(&Value::Object(fields))
    }

    fn or(self, inner: Self) -> Self {
        Self {
            detail: self.detail.or(inner.detail),
            min_pixels: self.min_pixels.or(inner.min_pixels),
            max_pixels: self.max_pixels.or(inner.max_pixels),
        }
    }

    fn size(&self) -> OwnSize {
        OwnSize {
            low_detail: self.detail == Some(Keyword(Detail::Low)),
            min_pixels: self.min_pixels.map(Whole::count),
            max_pixels: self.max_pixels.map(Whole::count),
        }
    }
}

#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum Link {
    Url(String),
    Object(LinkFields),
}

impl<'de> Deserialize<'de> for Link {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a string")
            .string(|url| Ok(Self::Url(url.to_owned())))
            .map(|fields| fields.deserialize().map(Self::Object))
            .deserialize(deserializer)
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct LinkFields {
    /// An `http`, `https`, `data` or `file` URL, or bare base64.
    #[schemars(required)]
    url: Option<String>,
    #[serde(flatten)]
    #[schemars(with = "Settings")]
    settings: OtherFields,
}

/// A document, or any other medium. Its `filename` is not shown to the model.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct FileFields {
    /// A `data` URL, or bare base64.
    file_data: Option<String>,
    /// An `http`, `https` or `file` URL.
    file_url: Option<String>,
    #[serde(flatten)]
    other: OtherFields,
}

fn refuse_file_id(fields: &OtherFields) -> FieldResult<()> {
    if fields.get("file_id").is_none_or(is_off) {
        return Ok(());
    }
    let problem =
        "names an uploaded file, and this server stores none; send its content or its URL";
    Err(FieldError::new("file_id", problem))
}

/// Under its own keys, `transformers` takes a path for a URL. As a `file` URL, the rules for local files apply to it.
pub fn file_url_of(key: &str, text: &str) -> Option<String> {
    let is_path = match key {
        "path" => true,
        // Base64 may begin with a slash, but has no full stop.
        "image" | "video" | "url" => text.contains('.'),
        _ => false,
    };
    if !is_path || text.len() >= MAX_PATH_BYTES || Url::parse(text).is_ok() {
        return None;
    }
    let path = std::path::absolute(text).ok()?;
    Url::from_file_path(path).ok().map(String::from)
}

/// What stands under a part's `key`: its source, and any settings inside it.
fn read_source(key: &str, sent: &Value) -> FieldResult<(Source, Settings)> {
    let (url, settings) = if key == "file" && !sent.is_string() {
        let file: FileFields = json::read(sent)?;
        refuse_file_id(&file.other)?;
        let mut urls = [file.file_data, file.file_url].into_iter().flatten();
        let url = urls.find(|url| !url.is_empty());
        if urls.any(|second| !second.is_empty()) {
            return Err(FieldError::new(
                "file_url",
                "stands beside `file_data`; send one of them",
            ));
        }
        (required(url, "file_data", "a string")?, file.other)
    } else {
        match json::read(sent)? {
            Link::Url(text) => (file_url_of(key, &text).unwrap_or(text), OtherFields::new()),
            Link::Object(link) => (required(link.url, "url", "a string")?, link.settings),
        }
    };
    Ok((Source::Url(url), Settings::read(settings)?))
}

/// `source` has stood under `key`, and `beside` are the other fields of its part.
pub fn read(
    sent_as: SentAs,
    key: &str,
    source: Value,
    beside: OtherFields,
) -> FieldResult<Attachment> {
    refuse_file_id(&beside)?;
    unsupported::check_media(&beside, &[])?;
    let outer = Settings::read(beside)?;
    let (source, inner) = read_source(key, &source).within(key)?;
    let settings = outer.or(inner);
    Ok(Attachment {
        source,
        sent_as,
        size: settings.size(),
    })
}
