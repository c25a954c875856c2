//! Turns and mirrors as matrices, which is how containers compose them.

use image::metadata::Orientation;

/// It shows the point (x, y) at (ax + cy, bx + dy), where y points down.
#[derive(Clone, Copy)]
pub struct Transform {
    pub a: i64,
    pub b: i64,
    pub c: i64,
    pub d: i64,
}

impl Transform {
    pub const IDENTITY: Self = Self {
        a: 1,
        b: 0,
        c: 0,
        d: 1,
    };

    /// Adds quarter turns anticlockwise.
    pub fn turned(self, quarters: usize) -> Self {
        (0..quarters % 4).fold(self, |Self { a, b, c, d }, _| Self {
            a: b,
            b: -a,
            c: d,
            d: -c,
        })
    }

    /// Adds an exchange of left and right.
    pub fn mirrored(self) -> Self {
        Self {
            a: -self.a,
            c: -self.c,
            ..self
        }
    }

    /// Ignores any scale, and rounds the angle to a quarter turn.
    pub fn nearest_orientation(self) -> Orientation {
        let Self { a, b, c, d } = self;
        if a.abs() >= b.abs() {
            match (a < 0, d < 0) {
                (false, false) => Orientation::NoTransforms,
                (true, true) => Orientation::Rotate180,
                (true, false) => Orientation::FlipHorizontal,
                (false, true) => Orientation::FlipVertical,
            }
        } else {
            match (b < 0, c < 0) {
                (false, true) => Orientation::Rotate90,
                (true, false) => Orientation::Rotate270,
                (false, false) => Orientation::Rotate90FlipH,
                (true, true) => Orientation::Rotate270FlipH,
            }
        }
    }
}
