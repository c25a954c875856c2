//! Cubic interpolation as OpenCV and PyTorch do it on floats. Unlike Pillow's, it
//! takes four samples a side however much it shrinks, and neither rounds nor clamps.

use crate::rgb::Rgb;
use crate::size::Size;

/// This is the parameter `a` of Keys's cubic kernel.
const SHARPNESS: f32 = -0.75;

/// Returns, for each output, four source indices, repeated at the edges, and their weights.
pub fn cubic_taps(from: usize, to: usize) -> Vec<[(usize, f32); 4]> {
    let weight = |distance: f32| match distance.abs() {
        x if x <= 1.0 => ((SHARPNESS + 2.0) * x - (SHARPNESS + 3.0)) * x * x + 1.0,
        x => SHARPNESS * (((x - 5.0) * x + 8.0) * x - 4.0),
    };
    let taps = |output: usize| {
        let centre = ((output as f64 + 0.5) * (from as f64 / to as f64) - 0.5) as f32;
        [-1.0, 0.0, 1.0, 2.0].map(|step| {
            let source = centre.floor() + step;
            // The cast takes a negative position to 0.
            let index = (source as usize).min(from - 1);
            (index, weight(source - centre))
        })
    };
    (0..to).map(taps).collect()
}

impl Rgb {
    /// Resizes to `to`, and returns interleaved levels on the scale of 0 to 255.
    pub fn stretch_unrounded(&self, to: Size) -> Vec<f32> {
        let column_taps = cubic_taps(self.size().width, to.width);
        let row_taps = cubic_taps(self.size().height, to.height);
        let mut values = Vec::with_capacity(to.pixels() * 3);
        for rows in &row_taps {
            for columns in &column_taps {
                for channel in 0..3 {
                    let level = |x: usize, y: usize| f32::from(self.row(y)[x * 3 + channel]);
                    let along_row = |y| weighted_sum(columns, |x| level(x, y));
                    values.push(weighted_sum(rows, along_row));
                }
            }
        }
        values
    }
}

fn weighted_sum(taps: &[(usize, f32); 4], value: impl Fn(usize) -> f32) -> f32 {
    taps.iter()
        .map(|&(index, weight)| value(index) * weight)
        .sum()
}
