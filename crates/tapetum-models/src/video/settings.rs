//! Finds a checkpoint's video settings where `transformers` looks for them.

use anyhow::{Result, ensure};
use tapetum_media::Filter;

use crate::checkpoint::{Checkpoint, Settings};
use crate::vision::PixelSettings;

const VIDEO_SETTINGS_FILE: &str = "video_preprocessor_config.json";

/// Newer checkpoints nest the settings in the processor's, and older ones share one file between pictures and video.
pub fn video_settings(checkpoint: &Checkpoint) -> Result<Settings> {
    let processor = checkpoint.settings("processor_config.json")?;
    if processor.has("video_processor") {
        return Ok(processor.section("video_processor"));
    }
    match checkpoint.optional_settings(VIDEO_SETTINGS_FILE)? {
        Some(settings) => Ok(settings),
        None => checkpoint.settings("preprocessor_config.json"),
    }
}

/// Returns the filter that resizes frames. The tower has one table of levels, so frames must be normalised as
/// `pictures` are.
pub fn read_filter(
    video: &Settings,
    defaults: PixelSettings,
    pictures: &PixelSettings,
) -> Result<Filter> {
    let frames = defaults.read(video)?;
    ensure!(
        frames.normalizes_like(pictures),
        "{}, image_std or rescale_factor differs from that of pictures, which tapetum does not implement",
        video.name("image_mean")
    );
    Ok(frames.filter)
}
