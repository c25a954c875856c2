//! Works out which part of a HEIF's primary item is shown, and which way up.

use image::metadata::Orientation;

use super::items::Heif;
use crate::boxes::Reader;
use crate::orientation::Transform;
use crate::size::Size;

/// A part of the pixels as they are stored.
#[derive(Clone, Copy)]
pub struct Window {
    pub left: usize,
    pub top: usize,
    pub size: Size,
}

pub struct Geometry {
    pub window: Window,
    pub orientation: Orientation,
}

impl Geometry {
    /// Applies the item's crop, turn and mirror in their order. Returns `None` if one is not sound.
    pub fn read(heif: &Heif<'_>, is_cropped: bool) -> Option<Self> {
        let mut window = Window {
            left: 0,
            top: 0,
            size: heif.size(heif.primary)?,
        };
        let mut transform = Transform::IDENTITY;
        for property in heif.properties(heif.primary)? {
            let first_byte = property.contents.first();
            match property.kind {
                b"irot" => transform = transform.turned(usize::from(*first_byte?)),
                // Mirroring top to bottom is half a turn, and then mirroring left to right.
                b"imir" if first_byte? & 1 == 0 => transform = transform.turned(2).mirrored(),
                b"imir" => transform = transform.mirrored(),
                b"clap" if is_cropped => window = crop(window, property.contents, transform)?,
                _ => {}
            }
        }
        Some(Self {
            window,
            orientation: transform.nearest_orientation(),
        })
    }
}

/// The box `clap` gives a size, and how far its centre is from that of the picture as `transform`
/// has left it.
fn crop(whole: Window, aperture: &[u8], transform: Transform) -> Option<Window> {
    let mut reader = Reader(aperture);
    let mut fraction = || Some(reader.signed(4)? as f64 / reader.signed(4)? as f64);
    let width = fraction()?.round();
    let height = fraction()?.round();
    let right = fraction()?;
    let down = fraction()?;
    // Returns the start and the length on a stored axis, which is shown along the given direction.
    let undo = |extent: usize, [x, y]: [i64; 2]| {
        let length = if x == 0 { height } else { width };
        let shift = x as f64 * right + y as f64 * down;
        let spare = extent as f64 - length;
        let start = (spare / 2.0 + shift).floor();
        let is_inside = length >= 1.0 && (0.0..=spare).contains(&start);
        is_inside.then_some((start as usize, length as usize))
    };
    let (left, width) = undo(whole.size.width, [transform.a, transform.b])?;
    let (top, height) = undo(whole.size.height, [transform.c, transform.d])?;
    Some(Window {
        left: whole.left + left,
        top: whole.top + top,
        size: Size::new(width, height),
    })
}
