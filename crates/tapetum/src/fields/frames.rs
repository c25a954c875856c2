//! Which frames of a clip are taken, and when those of a list were shown.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tapetum_media::ClipMetadata;
use tapetum_models::VideoOptions;

use crate::json::{self, FieldResult, Whole};

pub type FrameCount = Whole<1, { VideoOptions::MAX_FRAMES as i64 }>;

/// Frames a second. It keeps 64 bits, since a count of frames is a product with it that is rounded down.
#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, extend("exclusiveMinimum" = 0, "maximum" = VideoOptions::MAX_FPS))]
pub struct Rate(pub f64);

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let most = VideoOptions::MAX_FPS;
        match Value::deserialize(deserializer)?.as_f64() {
            Some(rate) if rate > 0.0 && rate <= most => Ok(Self(rate)),
            _ => Err(json::expected(&format!(
                "a number above 0 and at most {most}"
            ))),
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct FrameFields {
    /// The frames that are taken from each second of a clip. For a list of frames, it is their rate.
    fps: Option<Rate>,
    /// The frames that are taken from a clip, evenly spread. Beside `fps`, it is the most.
    #[serde(alias = "nframes")]
    num_frames: Option<FrameCount>,
    /// The most frames that are taken from a clip.
    max_frames: Option<FrameCount>,
}

impl FrameFields {
    pub fn options(&self) -> VideoOptions {
        VideoOptions {
            fps: self.fps.map(|rate| rate.0),
            num_frames: self.num_frames.map(Whole::count),
            max_frames: self.max_frames.map(Whole::count),
        }
    }
}

/// What vLLM and `transformers` say about the clip from which a list of frames was taken.
#[derive(Deserialize, JsonSchema)]
pub struct MetadataFields {
    #[schemars(skip)]
    fps: Option<Rate>,
    /// For a list of frames: the index of each in its clip.
    frames_indices: Option<Vec<Whole<0>>>,
    /// For a list of frames: how many its clip has.
    total_num_frames: Option<Whole<1>>,
    /// For a list of frames: the seconds of its clip.
    duration: Option<f64>,
    /// For a list of frames: whether it is sampled as a file is. By default, all of it is taken.
    do_sample_frames: Option<bool>,
}

/// Other keys are left alone.
pub fn read_clip_metadata(sent: &Value) -> FieldResult<ClipMetadata> {
    let fields: MetadataFields = json::read(sent)?;
    let counts = |indices: Vec<Whole<0>>| indices.into_iter().map(Whole::count).collect();
    Ok(ClipMetadata {
        fps: fields.fps.map(|rate| rate.0),
        frames_indices: fields.frames_indices.map(counts),
        total_num_frames: fields.total_num_frames.map(Whole::count),
        duration: fields.duration,
        do_sample_frames: fields.do_sample_frames,
    })
}
