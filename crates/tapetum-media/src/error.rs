//! Why a picture cannot be used.

use crate::size::Size;

/// This is JPEG's own limit. It bounds the resampling tables of a picture that is one pixel thin.
pub const MAX_SIDE: usize = 65_535;
const FORMATS: &str = "JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF";

/// Each message continues a sentence that begins with the picture's name, and none repeats its
/// data.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("is empty")]
    Empty,
    #[error("is not valid base64; send it as data:image/png;base64,<data>")]
    NotBase64,
    #[error("is not in a picture format that is read; send {FORMATS}")]
    Unknown,
    #[error("is {0}, which is not read; convert it to {FORMATS}")]
    Unsupported(String),
    #[error(
        "is a TIFF of several pages, and pages are not read; send each page as a picture of its own"
    )]
    SeveralPages,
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
