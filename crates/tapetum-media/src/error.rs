//! Why a picture, a document or a video cannot be used.

use serde::{Deserialize, Serialize};

use crate::size::Size;

/// This is JPEG's own limit. It bounds the resampling tables of a picture that is one pixel thin.
pub const MAX_SIDE: usize = 65_535;
pub const MAX_PAGES: usize = 50_000;
const FORMATS: &str = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF or PDF";

/// Each message continues a sentence that begins with the picture's name, and none repeats its
/// data.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("is empty")]
    Empty,
    #[error("is not valid base64; send it as data:image/png;base64,<data>")]
    NotBase64,
    #[error("is not in a picture format that is read; send {FORMATS}")]
    Unknown,
    #[error("is {0}, which is not read; convert it to {FORMATS}")]
    Unsupported(String),
    #[error("is a TIFF of several pages, where one picture is needed")]
    SeveralPages,
    #[error("has more than {MAX_PAGES} pages; split it")]
    TooManyPages,
    #[error("has no page {number}: its last page is {page_count}")]
    NoSuchPage { number: usize, page_count: usize },
    #[error("cannot be shown: page {number} {cause}")]
    OnPage { number: usize, cause: Box<Error> },
    #[error("is an encrypted PDF that needs a password or a key; save a copy without one")]
    Encrypted,
    #[error(
        "needs the font \"{0}\", which is neither embedded nor on this machine; embed it, or install it or another font \
         with its characters, such as Noto"
    )]
    MissingFont(String),
    #[error(
        "would have too many pixels at {dpi} dpi; ask for {most_dpi} dpi or less, or for no dpi to have it scaled"
    )]
    DpiTooHigh { dpi: f32, most_dpi: u32 },
    #[error(
        "is {0}, which is not read; convert it to H.264, H.265, VP9 or AV1 in an MP4, MOV or WebM file"
    )]
    UnsupportedVideo(String),
    #[error("has no video track, and sound is not read")]
    NoVideoTrack,
    #[error("{0}; shorten the video, or scale it down")]
    TooMuchVideo(String),
    /// Frames that were given as pictures do not make a clip.
    #[error("{0}")]
    BadFrames(String),
    #[error("takes longer to decode than the time limit of {seconds} seconds")]
    TooSlow { seconds: u64 },
    #[error("takes more memory to decode than the limit of {megabytes} MB")]
    OutOfMemory { megabytes: u64 },
    /// The fault is the machine's, and not the file's.
    #[error("could not be decoded, because no process could be started for it ({0})")]
    NoChild(String),
    #[error("is damaged or cut short ({0})")]
    Damaged(String),
    #[error("is {0}, over the limit of {MAX_SIDE} pixels a side; scale it down")]
    TooLong(Size),
    #[error(
        "is {size}, over the limit of {limit} pixels; scale it down, or raise --max-image-pixels"
    )]
    TooLarge { size: Size, limit: u64 },
    #[error(
        "is {size}, and there is memory to decode {limit} pixels of its kind; save it as PNG or JPEG, scale it down, \
         or raise --max-image-pixels"
    )]
    TooCostly { size: Size, limit: u64 },
    #[error("is not allowed: {0}")]
    Forbidden(String),
    #[error("could not be fetched: {0}")]
    Unfetchable(String),
    #[error(
        "finds no room: waiting requests hold all the memory that is set aside for them (--max-waiting-bytes); try again"
    )]
    NoRoom,
}

impl Error {
    /// Says which page of a document the error is about.
    pub(crate) fn on_page(self, number: usize) -> Self {
        match self {
            Self::NoChild(_) => self,
            cause => Self::OnPage {
                number,
                cause: Box::new(cause),
            },
        }
    }
}
