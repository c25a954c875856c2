//! Fetches and opens the media of a prompt. A document becomes one picture for each page that is chosen.

use futures_util::{StreamExt, TryStreamExt, stream};
use tapetum_engine::{Attached, Part, PromptBuilder};
use tapetum_media::{Medium, Picture};

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::input::{Attachment, Piece, SentAs, Source};
use super::models::Served;
use super::options::MediaOptions;

/// How many of one request's URLs are fetched side by side.
const MAX_CONCURRENT_FETCHES: usize = 16;

/// What an error calls an attachment, such as "file 2". Each kind of part is counted on its own.
#[derive(Clone, Copy)]
struct Name {
    sent_as: SentAs,
    number: usize,
}

impl Name {
    fn blame(self, error: tapetum_media::Error) -> Error {
        let kind = match error {
            tapetum_media::Error::Unfetchable(_) => Kind::Unfetchable,
            tapetum_media::Error::NoRoom => Kind::Overloaded,
            _ => Kind::Invalid,
        };
        let noun = self.sent_as.noun();
        Error::new(kind, format!("{noun} {} {error}", self.number))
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
        }
    }
}

/// Replaces each URL with its bytes.
async fn fetch_all(admission: &Admission, mut sources: Vec<(Name, &mut Source)>) -> Result<()> {
    sources.retain(|(_, source)| matches!(source, Source::Url(_)));
    let _permit = match &admission.service.backlog {
        Some(backlog) if !sources.is_empty() => backlog.wait_for_room(&admission.lease).await,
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
    stream::iter(sources)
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
}

impl Opener<'_> {
    fn open_source(&self, source: Source) -> Result<Medium, tapetum_media::Error> {
        let max_pixels = self.prompts.limits().picture_pixels;
        match source {
            Source::Url(_) => unreachable!("every URL has been fetched"),
            Source::Bytes(bytes) => Medium::open(bytes, max_pixels),
            Source::Pixels(pixels) => Picture::from_pixels(pixels, max_pixels).map(Medium::Picture),
            Source::Opened(medium) => Ok(medium),
        }
    }

    fn on_background(&self, picture: Picture) -> Picture {
        match self.options.background {
            Some(colour) => picture.with_background(colour),
            None => picture,
        }
    }

    fn count_pages(&mut self, pages: usize) -> Result<()> {
        self.pictures += pages;
        let checked = self.prompts.check_picture_count(self.pictures);
        checked.map_err(|error| {
            Error::invalid(format!(
                "{error}. Each page counts as a picture, and media_io_kwargs.pdf.pages chooses among them"
            ))
        })
    }

    fn open(&mut self, attachment: Attachment) -> Result<Vec<Part>> {
        let name = self.attachments.name_next(attachment.sent_as);
        let blame = |error| name.blame(error);
        let pictures = match self.open_source(attachment.source).map_err(blame)? {
            Medium::Picture(picture) => {
                self.pictures += 1;
                vec![picture]
            }
            Medium::Document(document) => {
                let numbers = document.page_numbers(&self.options.pdf).map_err(blame)?;
                self.count_pages(numbers.len())?;
                document.pages(&self.options.pdf).map_err(blame)?
            }
            Medium::Clip(_) => return Err(Error::invalid("video is not read")),
        };
        let to_part = |picture| {
            Part::Picture(Attached {
                picture: self.on_background(picture),
                size: attachment.size,
                document: 0,
            })
        };
        Ok(pictures.into_iter().map(to_part).collect())
    }
}

/// Blocks until all the media are open. `groups` are a prompt's messages, or its one raw text.
pub fn load(
    admission: &Admission,
    model: &Served,
    mut groups: Vec<Vec<Piece>>,
    options: &MediaOptions,
) -> Result<Vec<Vec<Part>>> {
    let prompts = model.engine.prompts();
    let mut counts = Counts::default();
    let mut sources = Vec::new();
    for piece in groups.iter_mut().flatten() {
        if let Piece::Medium(attachment) = piece {
            sources.push((counts.name_next(attachment.sent_as), &mut attachment.source));
        }
    }
    prompts.check_picture_count(counts.pictures + counts.files)?;
    // Opening a document may take seconds, which must not count against the time of another's download.
    admission.block_on(fetch_all(admission, sources))?;

    let mut opener = Opener {
        prompts,
        options,
        attachments: Counts::default(),
        pictures: 0,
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
