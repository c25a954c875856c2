//! `media_io_kwargs`, which says how files are read. A request and the flag `--media-io-kwargs` share it.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tapetum_media::{ClipMetadata, PageRanges, PdfOptions};
use tapetum_models::VideoOptions;

use super::frames::{FrameCount, FrameFields, MetadataFields, read_clip_metadata};
use super::unsupported::OtherFields;
use crate::json::{self, FieldError, FieldResult, Number, Whole, Within, is_off};
use crate::service::MediaOptions;

const ALLOWED_PAGES: &str = r#"page numbers from 1, such as "2-4,7,9-""#;
const ALLOWED_COLOUR: &str = "a list of three whole numbers from 0 to 255";

const DECODERS: [&str; 3] = ["opencv", "pyav", "torchcodec"];

type Dpi =
    Number<{ *PdfOptions::DPI_RANGE.start() as i64 }, { *PdfOptions::DPI_RANGE.end() as i64 }>;

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "MediaIoKwargs")]
pub struct MediaIoFields {
    image: Option<ImageFields>,
    /// For PDF files. `pages` also applies to a TIFF of several pages.
    pdf: Option<PdfFields>,
    /// In `fps` and `num_frames`, -1 leaves the choice to the model.
    #[schemars(with = "Option<VideoFields>")]
    video: Option<OtherFields>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(inline)]
struct ImageFields {
    /// The red, green and blue on which a transparent picture is shown. It is white by default.
    #[schemars(with = "Option<[u8; 3]>")]
    rgba_background_color: Value,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(inline)]
struct PdfFields {
    /// Ranges such as `2-4,7,9-`, a page's number, or a list of numbers. They count from 1.
    #[schemars(extend("type" = ["string", "integer", "array", "null"]))]
    pages: Value,
    /// The pixels to an inch at which a page is rendered. It is 144 by default.
    dpi: Option<Dpi>,
    #[serde(flatten)]
    other: OtherFields,
}

/// It only describes what `FrameFields` and `MetadataFields` read, once each -1 is left out.
#[derive(JsonSchema)]
#[schemars(inline)]
#[expect(dead_code)]
struct VideoFields {
    /// The frames that are taken from each second of a clip. For a list of frames, it is their rate.
    #[schemars(range(min = -1, max = VideoOptions::MAX_FPS))]
    fps: Option<f64>,
    /// The frames that are taken from a clip, evenly spread. Beside `fps`, it is the most.
    num_frames: Option<Whole<-1, { VideoOptions::MAX_FRAMES as i64 }>>,
    /// The most frames that are taken from a clip.
    max_frames: Option<FrameCount>,
    #[schemars(flatten)]
    metadata: MetadataFields,
}

/// The settings that have been given, once they are checked.
#[derive(Clone, Debug, Default)]
pub struct MediaIoKwargs {
    background: Option<[u8; 3]>,
    pdf: PdfOptions,
    video: VideoOptions,
    jpeg_frames: ClipMetadata,
}

/// A setting that is mistyped would change what the model sees, so none that is unknown is ignored. `is_neutral` tells
/// those of vLLM's that ask for nothing here.
fn refuse_unknown(
    settings: &OtherFields,
    known: &str,
    is_neutral: impl Fn(&str, &Value) -> bool,
) -> FieldResult<()> {
    for (key, value) in settings {
        if !value.is_null() && !is_neutral(key, value) {
            let problem = format!("is not implemented; there are: {known}");
            return Err(FieldError::at_unknown_key(key, problem));
        }
    }
    Ok(())
}

impl ImageFields {
    fn into_background(self) -> FieldResult<Option<[u8; 3]>> {
        let is_neutral = |key: &str, value: &Value| match key {
            "image_mode" => value == "RGB",
            "image_backend" => value == "pil",
            _ => false,
        };
        refuse_unknown(&self.other, "rgba_background_color", is_neutral)?;
        let sent = &self.rgba_background_color;
        match Option::<[Whole<0, 255>; 3]>::deserialize(sent) {
            Ok(colour) => Ok(colour.map(|levels| levels.map(|level| level.count() as u8))),
            Err(_) => Err(FieldError::wrong(
                "rgba_background_color",
                sent,
                ALLOWED_COLOUR,
            )),
        }
    }
}

/// Gives `None` for a value that is no text, number or list of numbers.
fn ranges_as_text(pages: &Value) -> Option<String> {
    let number = |page: &Value| {
        Some(
            json::whole_number(page)
                .filter(|&page| page > 0)?
                .to_string(),
        )
    };
    match pages {
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => {
            let numbers: Option<Vec<String>> = items.iter().map(number).collect();
            Some(numbers?.join(","))
        }
        other => number(other),
    }
}

impl PdfFields {
    fn pages(&self) -> FieldResult<Option<PageRanges>> {
        if self.pages.is_null() {
            return Ok(None);
        }
        match ranges_as_text(&self.pages).and_then(|text| text.parse().ok()) {
            Some(ranges) => Ok(Some(ranges)),
            None => Err(FieldError::wrong("pages", &self.pages, ALLOWED_PAGES)),
        }
    }

    fn into_options(self) -> FieldResult<PdfOptions> {
        refuse_unknown(&self.other, "pages, dpi", |_, _| false)?;
        Ok(PdfOptions {
            pages: self.pages()?,
            dpi: self.dpi.map(Number::get),
        })
    }
}

/// Checks the keys of `video`, and leaves out vLLM's -1 for no limit.
fn video_settings(mut settings: OtherFields) -> FieldResult<Value> {
    let is_known = |key: &str, value: &Value| match key {
        "fps" | "num_frames" | "max_frames" => true,
        "frames_indices" | "total_num_frames" | "duration" | "do_sample_frames" => true,
        // These only choose a decoder. vLLM's other loaders also sample in ways of their own.
        "video_backend" | "backend" => DECODERS.iter().any(|decoder| value == decoder),
        _ => is_off(value),
    };
    refuse_unknown(&settings, "fps, num_frames, max_frames", is_known)?;
    settings.retain(|key, value| {
        !matches!(key.as_str(), "fps" | "num_frames") || value.as_f64() != Some(-1.0)
    });
    Ok(Value::Object(settings))
}

impl MediaIoKwargs {
    /// An error's path starts inside the value.
    pub fn read(sent: &Value) -> FieldResult<Self> {
        let fields: MediaIoFields = json::read(sent)?;
        // Sound is refused, so its settings change nothing.
        let is_neutral = |key: &str, value: &Value| key == "audio" || is_off(value);
        refuse_unknown(&fields.other, "image, pdf, video", is_neutral)?;
        let image = fields.image.unwrap_or_default();
        let pdf = fields.pdf.unwrap_or_default();
        let video = video_settings(fields.video.unwrap_or_default()).within("video")?;
        Ok(Self {
            video: json::read::<FrameFields>(&video).within("video")?.options(),
            jpeg_frames: read_clip_metadata(&video).within("video")?,
            background: image.into_background().within("image")?,
            pdf: pdf.into_options().within("pdf")?,
        })
    }

    /// What is not set here keeps its value.
    pub fn apply_to(&self, options: &mut MediaOptions) {
        options.background = self.background.or(options.background);
        options.pdf.pages = self.pdf.pages.clone().or(options.pdf.pages.take());
        options.pdf.dpi = self.pdf.dpi.or(options.pdf.dpi);
        let layout = std::mem::take(&mut options.pictures.layout);
        options.pictures.layout = layout.with_video(self.video);

        let own = self.jpeg_frames.clone();
        let earlier = std::mem::take(&mut options.jpeg_frames);
        options.jpeg_frames = ClipMetadata {
            fps: own.fps.or(earlier.fps),
            frames_indices: own.frames_indices.or(earlier.frames_indices),
            total_num_frames: own.total_num_frames.or(earlier.total_num_frames),
            duration: own.duration.or(earlier.duration),
            do_sample_frames: own.do_sample_frames.or(earlier.do_sample_frames),
        };
    }
}
