//! What the headers of every codec tell.

use super::colour::ColourDescription;
use crate::size::Size;

/// What holds for the frames from a keyframe on.
#[derive(Clone, Copy)]
pub struct Format {
    /// The size after the codec's own cropping.
    pub size: Size,
    pub colours: ColourDescription,
}

/// A frame at which decoding can start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keyframe {
    /// No later frame refers to one before it.
    Closed,
    /// Frames that are decoded after it but shown before it may refer to earlier ones.
    Open,
}
