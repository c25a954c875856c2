//! Fetches and opens the media of a prompt. A document becomes one picture for each page that is chosen.

use std::fmt;

use futures_util::{StreamExt, TryStreamExt, stream};
use tapetum_engine::{Attached, AttachedClip, Part, PromptBuilder};
use tapetum_media::{Clip, ClipMetadata, Document, Medium, Picture};
use tapetum_models::{OptionValue, VideoOptions};

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::input::{Attachment, Piece, SentAs, Source};
use super::models::Served;
use super::options::MediaOptions;

/// How many of one request's URLs are fetched side by side.
const MAX_CONCURRENT_FETCHES: usize = 16;
/// This bounds the downloads that one request can ask for as the frames of its clips.
const MAX_LISTED_FRAMES: usize = VideoOptions::MAX_FRAMES;
/// The rate that vLLM assumes for the frames of a `data:video/jpeg` URL.
const JPEG_FRAMES_FPS: f64 = 1.0;

/// What an error calls a file, such as "file 2" or "frame 3 of video 1". Each kind of part is counted on its own.
#[derive(Clone, Copy)]
struct Name {
    sent_as: SentAs,
    number: usize,
    frame: Option<usize>,
}

impl Name {
    fn of_frame(self, index: usize) -> Self {
        Self {
            frame: Some(index + 1),
            ..self
        }
    }

    fn blame(self, error: tapetum_media::Error) -> Error {
        let kind = match error {
            tapetum_media::Error::Unfetchable(_) => Kind::Unfetchable,
            tapetum_media::Error::NoRoom => Kind::Overloaded,
            _ => Kind::Invalid,
        };
        Error::new(kind, format!("{self} {error}"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(frame) = self.frame {
            write!(f, "frame {frame} of ")?;
        }
        write!(f, "{} {}", self.sent_as.noun(), self.number)
    }
}

/// Counts a prompt's attachments as they come.
#[derive(Default)]
struct Counts {
    pictures: usize,
    files: usize,
    videos: usize,
}

impl Counts {
    fn name_next(&mut self, sent_as: SentAs) -> Name {
        let count = match sent_as {
            SentAs::Picture => &mut self.pictures,
            SentAs::File => &mut self.files,
            SentAs::Video => &mut self.videos,
        };
        *count += 1;
        Name {
            sent_as,
            number: *count,
            frame: None,
        }
    }
}

/// Replaces each URL with its bytes.
async fn fetch_all(admission: &Admission, urls: Vec<(Name, &mut Source)>) -> Result<()> {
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

/// Turns attachments that have been fetched into parts, in the prompt's order.
struct Opener<'a> {
    prompts: &'a PromptBuilder,
    options: &'a MediaOptions,
    attachments: Counts,
    /// The pictures so far, pages included.
    pictures: usize,
    documents: usize,
}

impl Opener<'_> {
    fn open_source(&self, source: Source, name: Name) -> Result<Medium> {
        let max_pixels = self.prompts.limits().picture_pixels;
        let opened = match source {
            Source::Url(_) => unreachable!("every URL has been fetched"),
            Source::Bytes(bytes) => Medium::open(bytes, max_pixels),
            Source::Pixels(pixels) => Picture::from_pixels(pixels, max_pixels).map(Medium::Picture),
            Source::Opened(medium) => Ok(medium),
            Source::Frames { frames, metadata } => {
                Clip::from_frames(self.open_frames(frames, name)?, metadata).map(Medium::Clip)
            }
        };
        opened.map_err(|error| name.blame(error))
    }

    fn open_frames(&self, sources: Vec<Source>, clip: Name) -> Result<Vec<Picture>> {
        let mut frames = Vec::new();
        for (index, source) in sources.into_iter().enumerate() {
            let name = clip.of_frame(index);
            let Medium::Picture(frame) = self.open_source(source, name)? else {
                return Err(Error::invalid(format!(
                    "{name} is a document or a clip, but must be one picture"
                )));
            };
            frames.push(self.on_background(frame));
        }
        Ok(frames)
    }

    fn on_background(&self, picture: Picture) -> Picture {
        match self.options.background {
            Some(colour) => picture.with_background(colour),
            None => picture,
        }
    }

    /// Their number is checked before they are listed.
    fn pages(&mut self, document: &Document, name: Name) -> Result<Vec<Picture>> {
        let blame = |error| name.blame(error);
        let choice = &self.options.pdf;
        self.pictures += document.page_numbers(choice).map_err(blame)?.len();
        if let Err(error) = self.prompts.check_picture_count(self.pictures) {
            return Err(Error::invalid(format!(
                "{error}. Each page counts as a picture, and media_io_kwargs.pdf.pages chooses among them"
            )));
        }
        document.pages(choice).map_err(blame)
    }

    /// Frames that come with no times are at the rate that their part or their request names, as in Qwen's examples.
    fn set_missing_rate(&self, metadata: &mut ClipMetadata, own: VideoOptions) {
        if metadata.fps.is_some() || metadata.duration.is_some() {
            return;
        }
        let mut options = self.options.pictures.layout.iter();
        let of_request = options.find_map(|option| match option {
            ("fps", OptionValue::Rate(rate)) => Some(rate),
            _ => None,
        });
        metadata.fps = own.fps.or(of_request);
    }

    fn open(&mut self, attachment: Attachment) -> Result<Vec<Part>> {
        let Attachment {
            mut source,
            sent_as,
            size,
            video,
        } = attachment;
        if let Source::Frames { metadata, .. } = &mut source {
            self.set_missing_rate(metadata, video);
        }
        let name = self.attachments.name_next(sent_as);
        let (pictures, document) = match self.open_source(source, name)? {
            Medium::Picture(picture) => {
                self.pictures += 1;
                (vec![picture], 0)
            }
            Medium::Document(document) => {
                let index = self.documents;
                self.documents += 1;
                (self.pages(&document, name)?, index)
            }
            Medium::Clip(clip) => return Ok(vec![Part::Clip(AttachedClip { clip, size, video })]),
        };
        let to_part = |picture| {
            Part::Picture(Attached {
                picture: self.on_background(picture),
                size,
                document,
            })
        };
        Ok(pictures.into_iter().map(to_part).collect())
    }
}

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
fn urls<'a>(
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

/// Blocks until all the media are open. `groups` are a prompt's messages, or its one raw text.
pub fn load(
    admission: &Admission,
    model: &Served,
    mut groups: Vec<Vec<Piece>>,
    options: &MediaOptions,
) -> Result<Vec<Vec<Part>>> {
    let prompts = model.engine.prompts();
    let urls = urls(&mut groups, prompts, options)?;
    // Opening a document may take seconds, which must not count against the time of another's download.
    admission.block_on(fetch_all(admission, urls))?;

    let mut opener = Opener {
        prompts,
        options,
        attachments: Counts::default(),
        pictures: 0,
        documents: 0,
    };
    let mut loaded = Vec::new();
    for pieces in groups {
        let mut parts = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => parts.push(Part::Text(text)),
                Piece::Medium(attachment) => {
                    admission.check_caller()?;
                    parts.extend(opener.open(attachment)?);
                }
            }
        }
        loaded.push(parts);
    }
    Ok(loaded)
}
