//! How errors and costs name the pictures, pages and clips of a prompt.

use std::fmt;

/// Each kind is counted apart. The indices count from 0, and are shown from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediumName {
    Picture(usize),
    Page {
        document: usize,
        /// The page's own number in its document, from 1.
        number: usize,
    },
    Clip(usize),
}

impl MediumName {
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Picture(_) => "picture",
            Self::Page { .. } => "page",
            Self::Clip(_) => "video",
        }
    }
}

impl fmt::Display for MediumName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Picture(index) => write!(f, "picture {}", index + 1),
            Self::Page { document, number } => {
                write!(f, "page {number} of document {}", document + 1)
            }
            Self::Clip(index) => write!(f, "video {}", index + 1),
        }
    }
}
