//! Pixtral's tower and picture layout, which Mistral 3 and LightOnOCR take over, and Mistral's own layout of files.

mod llava;
mod merger;
mod params;
mod vision;

pub use self::llava::read;
pub use self::merger::MergerConfig;
pub use self::params::read_params;
pub use self::vision::{Pixtral, Resizing, RowEnds, read_tower};
