//! Replaces the URLs of a prompt with their bytes.

use futures_util::{StreamExt, TryStreamExt, stream};
use tapetum_engine::PromptBuilder;
use tapetum_media::ClipMetadata;
use tapetum_models::VideoOptions;

use super::names::{Counts, Name};
use crate::service::admission::Admission;
use crate::service::downloads::{MAX_CONCURRENT_FETCHES, is_remote};
use crate::service::error::{Error, Result};
use crate::service::input::{Piece, Source};
use crate::service::options::MediaOptions;

/// This bounds the downloads that one request can ask for as the frames of its clips.
const MAX_LISTED_FRAMES: usize = VideoOptions::MAX_FRAMES;
/// The rate that vLLM assumes for the frames of a `data:video/jpeg` URL.
const JPEG_FRAMES_FPS: f64 = 1.0;

/// vLLM's clients send a clip as one URL, in which commas part the frames' base64.
fn split_jpeg_frames(source: &mut Source, metadata: &ClipMetadata) {
    let Source::Url(url) = source else {
        return;
    };
    let Some((label, frames)) = url.trim().split_once(',') else {
        return;
    };
    if !label.eq_ignore_ascii_case("data:video/jpeg;base64") {
        return;
    }
    // The last item of a list that is too long holds all the rest.
    let frames = frames.splitn(MAX_LISTED_FRAMES + 1, ',');
    let mut metadata = metadata.clone();
    metadata.fps.get_or_insert(JPEG_FRAMES_FPS);
    *source = Source::Frames {
        frames: frames.map(|frame| Source::Url(frame.to_owned())).collect(),
        metadata,
    };
}

/// Gives each file of a prompt that has yet to be fetched, once their numbers are checked.
pub fn urls<'a>(
    groups: &'a mut [Vec<Piece>],
    prompts: &PromptBuilder,
    options: &MediaOptions,
) -> Result<Vec<(Name, &'a mut Source)>> {
    let is_url = |source: &Source| matches!(source, Source::Url(_));
    let mut counts = Counts::default();
    let mut listed_frames = 0;
    let mut urls = Vec::new();
    for piece in groups.iter_mut().flatten() {
        let Piece::Medium(attachment) = piece else {
            continue;
        };
        let name = counts.name_next(attachment.sent_as);
        let source = &mut attachment.source;
        split_jpeg_frames(source, &options.jpeg_frames);
        match source {
            Source::Url(_) => urls.push((name, source)),
            Source::Frames { frames, .. } => {
                for (index, frame) in frames.iter_mut().enumerate() {
                    if is_url(frame) {
                        urls.push((name.of_frame(index), frame));
                        listed_frames += 1;
                    }
                }
            }
            Source::Bytes(_) | Source::Pixels(_) | Source::Opened(_) => {}
        }
        if listed_frames > MAX_LISTED_FRAMES {
            return Err(Error::invalid(format!(
                "the prompt lists more than {MAX_LISTED_FRAMES} frames; send fewer, or send a video file"
            )));
        }
    }
    prompts.check_picture_count(counts.pictures + counts.files)?;
    prompts.check_clip_count(counts.videos)?;
    Ok(urls)
}

/// Fills in what has been downloaded for the request. In a first attempt, it lists what must be, and fails.
fn take_downloads(admission: &Admission, urls: &mut [(Name, &mut Source)]) -> Result<()> {
    let downloads = &admission.downloads;
    for (name, source) in urls {
        if let Source::Url(url) = &**source
            && is_remote(url)
        {
            match downloads.take_next() {
                Some(bytes) => **source = Source::Bytes(bytes.map_err(|error| name.blame(error))?),
                None => downloads.list(url),
            }
        }
    }
    if downloads.are_awaited() {
        return Err(Error::invalid("the pictures have yet to be downloaded"));
    }
    Ok(())
}

pub async fn fetch_all(admission: &Admission, mut urls: Vec<(Name, &mut Source)>) -> Result<()> {
    take_downloads(admission, &mut urls)?;
    let _permit = match &admission.service.backlog {
        Some(backlog) if !urls.is_empty() => backlog.wait_for_room(&admission.lease).await,
        _ => None,
    };
    let fetch = async |(name, source): (Name, &mut Source)| {
        if let Source::Url(url) = source {
            let fetcher = &admission.service.fetcher;
            let bytes = fetcher.read(url, &admission.lease.fetched).await;
            *source = Source::Bytes(bytes.map_err(|error| name.blame(error))?);
        }
        Ok(())
    };
    stream::iter(urls)
        .map(fetch)
        .buffered(MAX_CONCURRENT_FETCHES)
        .try_collect()
        .await
}
