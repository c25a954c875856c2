//! Where the medium of a part comes from, and what the part says about its size and its frames.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_untagged::UntaggedEnumVisitor;
use tapetum_engine::OwnSize;
use tapetum_media::ClipMetadata;
use tapetum_models::{LayoutOptions, VideoOptions};
use url::Url;

use super::frames::{FrameFields, Rate};
use super::unsupported::{self, OtherFields};
use crate::json::{self, FieldError, FieldResult, Keyword, Whole, Within, is_off, required};
use crate::service::{Attachment, SentAs, Source};

/// Other servers' settings of one medium.
const UNSUPPORTED_SETTINGS: &[&str] = &[
    "resized_height",
    "resized_width",
    "max_dynamic_patch",
    "min_dynamic_patch",
    "max_long_side_pixel",
    "total_pixels",
    "min_frames",
    "raw_fps",
    "video_start",
    "video_end",
];

/// A longer text is taken for base64.
const MAX_PATH_BYTES: usize = 4096;

/// The rate that Qwen's tools assume for a list of frames.
const LISTED_FPS: f64 = 2.0;

type Pixels = Whole<1, { LayoutOptions::MAX_SIZE as i64 }>;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Detail {
    Auto,
    Low,
    High,
    Original,
}

#[derive(Deserialize, JsonSchema)]
struct SizeFields {
    detail: Option<Keyword<Detail>>,
    min_pixels: Option<Pixels>,
    max_pixels: Option<Pixels>,
}

/// Clients put them beside a part's source, or inside it.
#[derive(JsonSchema)]
pub struct Settings {
    #[schemars(flatten)]
    size: SizeFields,
    #[schemars(flatten, with = "FrameFields")]
    video: VideoOptions,
    /// The rate of a list of frames, in place of `fps`.
    sample_fps: Option<Rate>,
}

impl Settings {
    fn read(fields: OtherFields) -> FieldResult<Self> {
        unsupported::refuse(&fields, UNSUPPORTED_SETTINGS)?;
        let sent = Value::Object(fields);
        Ok(Self {
            size: json::read(&sent)?,
            video: json::read::<FrameFields>(&sent)?.options(),
            sample_fps: json::read(&sent["sample_fps"]).within("sample_fps")?,
        })
    }

    fn or(self, inner: Self) -> Self {
        Self {
            size: SizeFields {
                detail: self.size.detail.or(inner.size.detail),
                min_pixels: self.size.min_pixels.or(inner.size.min_pixels),
                max_pixels: self.size.max_pixels.or(inner.size.max_pixels),
            },
            video: VideoOptions {
                fps: self.video.fps.or(inner.video.fps),
                num_frames: self.video.num_frames.or(inner.video.num_frames),
                max_frames: self.video.max_frames.or(inner.video.max_frames),
            },
            sample_fps: self.sample_fps,
        }
    }

    fn size(&self) -> OwnSize {
        OwnSize {
            low_detail: self.size.detail == Some(Keyword(Detail::Low)),
            min_pixels: self.size.min_pixels.map(Whole::count),
            max_pixels: self.size.max_pixels.map(Whole::count),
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

impl FileFields {
    /// Also gives the fields that are left.
    fn into_url(self) -> FieldResult<(String, OtherFields)> {
        refuse_file_id(&self.other)?;
        let given = [self.file_data, self.file_url].into_iter().flatten();
        let mut urls = given.filter(|url| !url.is_empty());
        let url = required(urls.next(), "file_data", "a string")?;
        if urls.next().is_some() {
            let problem = "stands beside `file_data`; send one of them";
            return Err(FieldError::new("file_url", problem));
        }
        Ok((url, self.other))
    }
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
        "image" | "video" | "file" | "url" => text.contains('.'),
        _ => false,
    };
    if !is_path || text.len() >= MAX_PATH_BYTES || Url::parse(text).is_ok() {
        return None;
    }
    let path = std::path::absolute(text).ok()?;
    Url::from_file_path(path).ok().map(String::from)
}

/// What stands under a part's `key`: its URL, and any settings inside it.
fn read_url(key: &str, sent: &Value) -> FieldResult<(String, OtherFields)> {
    if key == "file" && !sent.is_string() {
        return json::read::<FileFields>(sent)?.into_url();
    }
    match json::read(sent)? {
        Link::Url(text) => Ok((file_url_of(key, &text).unwrap_or(text), OtherFields::new())),
        Link::Object(link) => Ok((required(link.url, "url", "a string")?, link.settings)),
    }
}

/// Qwen's examples give a clip as a list of its frames, all of which are taken.
fn listed_frames(sent: &Value, settings: &Settings) -> FieldResult<Source> {
    let to_source = |text: String| Source::Url(file_url_of("video", &text).unwrap_or(text));
    let texts: Vec<String> = json::read(sent)?;
    let fps = settings
        .sample_fps
        .map(|rate| rate.0)
        .or(settings.video.fps);
    Ok(Source::Frames {
        frames: texts.into_iter().map(to_source).collect(),
        metadata: ClipMetadata {
            fps: Some(fps.unwrap_or(LISTED_FPS)),
            ..ClipMetadata::default()
        },
    })
}

/// `sent` has stood under `key`, and `beside` are the other fields of its part.
pub fn read(
    sent_as: SentAs,
    key: &str,
    sent: Value,
    beside: OtherFields,
) -> FieldResult<Attachment> {
    refuse_file_id(&beside)?;
    unsupported::check_media(&beside, &[])?;
    let mut settings = Settings::read(beside)?;
    let source = if key == "video" && sent.is_array() {
        listed_frames(&sent, &settings).within(key)?
    } else {
        let (url, inner) = read_url(key, &sent).within(key)?;
        settings = settings.or(Settings::read(inner).within(key)?);
        Source::Url(url)
    };
    Ok(Attachment {
        source,
        sent_as,
        size: settings.size(),
        video: settings.video,
    })
}
