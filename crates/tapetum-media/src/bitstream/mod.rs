//! Reads the headers of coded frames, as far as seeking and colour need them. It decodes no pixel.

pub mod av1;
mod bits;
pub mod colour;
pub mod h264;
pub mod h265;
pub mod header;
pub mod nal;
pub mod vp9;
