//! Cubic interpolation as OpenCV and PyTorch do it on floats. Unlike Pillow's, it
//! takes four samples a side however much it shrinks, and neither rounds nor clamps.

use crate::{Rgb, Size};

const SHARPNESS: f32 = -0.75;

/// For each output, four source indices, repeated at the edges, and their weights.
pub fn cubic_taps(from: usize, to: usize) -> Vec<[(usize, f32); 4]> {
    let weight = |distance: f32| match distance.abs() {
        x if x <= 1.0 => ((SHARPNESS + 2.0) * x - (SHARPNESS + 3.0)) * x * x + 1.0,
        x => SHARPNESS * (((x - 5.0) * x + 8.0) * x - 4.0),
    };
    let taps = |output: usize| {
        let centre = ((output as f64 + 0.5) * (from as f64 / to as f64) - 0.5) as f32;
        [-1.0, 0.0, 1.0, 2.0]
            .map(|step| centre.floor() + step)
            .map(|source| ((source as usize).min(from - 1), weight(source - centre)))
    };
    (0..to).map(taps).collect()
}

impl Rgb {
    /// Interleaved levels, on the scale of 0 to 255.
    pub fn stretch_unrounded(&self, to: Size) -> Vec<f32> {
        let (across, mut values) = (
            cubic_taps(self.size().width, to.width),
            Vec::with_capacity(to.pixels() * 3),
        );
        for rows in cubic_taps(self.size().height, to.height) {
            for columns in &across {
                let along = |y: usize, channel: usize| {
                    columns
                        .iter()
                        .map(|&(x, weight)| f32::from(self.row(y)[x * 3 + channel]) * weight)
                        .sum::<f32>()
                };
                values.extend((0..3).map(|channel| {
                    rows.iter()
                        .map(|&(y, weight)| along(y, channel) * weight)
                        .sum::<f32>()
                }));
            }
        }
        values
    }
}
