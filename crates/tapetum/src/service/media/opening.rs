//! Opens the files of a prompt. A document becomes one picture for each page that is chosen.

use tapetum_engine::{Attached, AttachedClip, Part, PromptBuilder};
use tapetum_media::{Claim, Clip, ClipMetadata, Document, Medium, Picture};
use tapetum_models::{OptionValue, VideoOptions};

use super::names::{Counts, Name};
use crate::service::error::{Error, Result};
use crate::service::input::{Attachment, Source};
use crate::service::options::MediaOptions;

/// Turns attachments that have been fetched into parts, in the prompt's order.
pub struct Opener<'a> {
    prompts: &'a PromptBuilder,
    options: &'a MediaOptions,
    /// The request's share of the memory for waiting requests.
    claim: &'a Claim,
    attachments: Counts,
    /// The pictures so far, pages included.
    pictures: usize,
    documents: usize,
}

impl<'a> Opener<'a> {
    pub fn new(prompts: &'a PromptBuilder, options: &'a MediaOptions, claim: &'a Claim) -> Self {
        Self {
            prompts,
            options,
            claim,
            attachments: Counts::default(),
            pictures: 0,
            documents: 0,
        }
    }

    fn open_file(&self, bytes: Vec<u8>, max_pixels: u64) -> Result<Medium, tapetum_media::Error> {
        let file_bytes = bytes.len();
        let medium = Medium::open(bytes, max_pixels)?;
        if let Medium::Clip(clip) = &medium {
            // A small file can have a large index of frames, which is held for as long as the file.
            let index_bytes = clip.byte_count().saturating_sub(file_bytes);
            self.claim
                .grow(index_bytes)
                .ok_or(tapetum_media::Error::NoRoom)?;
        }
        Ok(medium)
    }

    fn open_source(&self, source: Source, name: Name) -> Result<Medium> {
        let max_pixels = self.prompts.limits().picture_pixels;
        let opened = match source {
            Source::Url(_) => unreachable!("every URL has been fetched"),
            Source::Bytes(bytes) => self.open_file(bytes, max_pixels),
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

    pub fn open(&mut self, attachment: Attachment) -> Result<Vec<Part>> {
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
