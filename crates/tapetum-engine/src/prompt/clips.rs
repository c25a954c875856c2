//! Samples a prompt's clips, and shows their frames as pictures where a family has no form for video.

use std::borrow::Cow;

use tapetum_models::{LayoutOptions, ModelSpec, SampledClip};

use super::fitting;
use crate::error::Error;
use crate::input::{AttachedClip, Frame, Input, Part};
use crate::pictures::FrameGroup;

/// Returns the frames that the model is shown, and the options that they are laid out with.
/// `ceiling` lowers their number, whatever the request and the clip ask for.
pub fn sample(
    spec: &ModelSpec,
    attached: &AttachedClip,
    options: &LayoutOptions,
    ceiling: Option<usize>,
) -> Result<(SampledClip, LayoutOptions), Error> {
    let options = fitting::with_own_size(options, attached.size, attached.clip.size());
    let options = options.with_video(attached.video);
    let sample = |options| spec.sample(&attached.clip, options).map_err(Error::invalid);
    let sampled = sample(&options)?;
    match ceiling {
        Some(frames) if frames < sampled.indices.len() => {
            let fewer = fitting::with_max_frames(&options, frames);
            Ok((sample(&fewer)?, options))
        }
        _ => Ok((sampled, options)),
    }
}

/// Cuts the sampled frames into groups of `size`. The last frame is repeated to fill its group.
pub fn groups(attached: &AttachedClip, sampled: &SampledClip, size: usize) -> Vec<FrameGroup> {
    let mut groups = Vec::new();
    for (indices, times) in sampled.indices.chunks(size).zip(sampled.times.chunks(size)) {
        let padded = (0..size).map(|place| indices[place.min(indices.len() - 1)]);
        groups.push(FrameGroup {
            clip: attached.clip.clone(),
            indices: padded.collect(),
            times: times.into(),
        });
    }
    groups
}

/// Replaces each clip by its frames, unless the family has a form of its own for video. It fails if
/// there are more than `most_frames` in all, which bounds the work of the template.
pub fn frames_as_pictures<'a>(
    spec: &ModelSpec,
    input: &'a Input,
    options: &LayoutOptions,
    ceiling: Option<usize>,
    most_frames: usize,
) -> Result<Cow<'a, Input>, Error> {
    let clips = input.parts().filter_map(Part::as_clip);
    let clips: Vec<&AttachedClip> = clips.collect();
    if spec.video().is_some() || clips.is_empty() {
        return Ok(Cow::Borrowed(input));
    }
    let mut frames_by_clip = Vec::new();
    let mut frame_count = 0;
    for (clip_index, attached) in clips.into_iter().enumerate() {
        let (sampled, _) = sample(spec, attached, options, ceiling)?;
        frame_count += sampled.indices.len();
        if frame_count > most_frames {
            return Err(Error::TooLong(format!(
                "the videos come to more than {most_frames} frames, which cannot fit the context; \
                 send fewer, or set max_frames in mm_processor_kwargs"
            )));
        }
        let as_part = |group| {
            Part::Frame(Frame {
                clip_index,
                size: attached.size,
                group,
            })
        };
        let groups = groups(attached, &sampled, 1);
        frames_by_clip.push(groups.into_iter().map(as_part).collect());
    }
    let mut frames_by_clip = frames_by_clip.into_iter();
    let replace = |part| match part {
        Part::Clip(_) => frames_by_clip.next().unwrap_or_default(),
        other => vec![other],
    };
    Ok(Cow::Owned(input.clone().replace_parts(replace)))
}
