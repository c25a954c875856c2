//! What errors call the files of a prompt.

use std::fmt;

use crate::service::error::{Error, Kind};
use crate::service::input::SentAs;

/// Such as "file 2" or "frame 3 of video 1". Each kind of part is counted on its own.
#[derive(Clone, Copy)]
pub struct Name {
    sent_as: SentAs,
    number: usize,
    frame: Option<usize>,
}

impl Name {
    pub fn of_frame(self, index: usize) -> Self {
        Self {
            frame: Some(index + 1),
            ..self
        }
    }

    pub fn blame(self, error: tapetum_media::Error) -> Error {
        let is_whole_video = self.sent_as == SentAs::Video && self.frame.is_none();
        let kind = match error {
            tapetum_media::Error::Unknown if is_whole_video => {
                return Error::invalid(format!(
                    "{self} is not in a video format that is read; send MP4, MOV or WebM"
                ));
            }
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
pub struct Counts {
    pub pictures: usize,
    pub files: usize,
    pub videos: usize,
}

impl Counts {
    pub fn name_next(&mut self, sent_as: SentAs) -> Name {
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
