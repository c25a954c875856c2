//! Launches the kernels that make a model's inputs: patches from pixels, and rotary angles from
//! positions.

use std::ops::Range;

use super::builder::{Builder, threads_for};
use super::libraries::NULL;
use super::program::{Values, words};
use crate::{BLANK_PATCH, PatchFormat, PatchSource, Pixels, Position, Rotary};

fn bytes_of<'a>(source: &PatchSource<'a>) -> &'a [u8] {
    match source.pixels {
        Pixels::Levels(levels) | Pixels::Frames(levels) => levels,
        Pixels::Values(values) => bytemuck::cast_slice(values),
    }
}

/// The bytes of the pixels in one row of patches.
fn row_bytes(source: &PatchSource<'_>, format: &PatchFormat) -> usize {
    let value_bytes = match source.pixels {
        Pixels::Levels(_) => 1,
        Pixels::Values(_) => size_of::<f32>(),
        Pixels::Frames(_) => format.frames,
    };
    format.side * source.width * 3 * value_bytes
}

impl Builder {
    /// Cuts a source's rows of patches into bands whose pixels fit the scratch buffer. Most sources
    /// are one band.
    pub fn bands(&self, source: &PatchSource<'_>, format: &PatchFormat) -> Vec<Range<usize>> {
        let rows = bytes_of(source).len() / row_bytes(source, format);
        let columns = source.width / format.side;
        for &patch in source.patches {
            let [row, column] = patch.map(|index| index as usize);
            assert!(patch == BLANK_PATCH || (row < rows && column < columns));
        }
        let band_rows = self.scratch.sums.bytes / row_bytes(source, format);
        assert!(
            band_rows > 0,
            "a row of patches does not fit this card's scratch memory"
        );
        (0..rows)
            .step_by(band_rows)
            .map(|first| first..rows.min(first + band_rows))
            .collect()
    }

    /// Writes the patches that lie in one band, and the blank ones.
    pub fn cut_patches(
        &mut self,
        source: &PatchSource<'_>,
        format: &PatchFormat,
        band: Range<usize>,
        out: Values,
    ) {
        let pixels = self.scratch.sums.address;
        let row_bytes = row_bytes(source, format);
        let band_bytes = &bytes_of(source)[band.start * row_bytes..band.end * row_bytes];
        self.upload(pixels, band_bytes.to_vec());
        let levels = match source.pixels {
            Pixels::Levels(_) | Pixels::Frames(_) => self.list(&format.levels),
            Pixels::Values(_) => NULL,
        };
        let stored_frames = match source.pixels {
            Pixels::Levels(_) | Pixels::Values(_) => 1,
            Pixels::Frames(_) => format.frames,
        };
        let patches = self.list(source.patches);
        let arguments = words![
            pixels,
            source.width,
            band.start,
            band.end,
            patches,
            format.side,
            format.frames,
            stored_frames,
            levels,
            out
        ];
        self.launch(
            "cut_patches",
            [source.patches.len(), 1, 1],
            threads_for(format.side.pow(2), 256),
            arguments,
        );
    }

    pub fn angles(&mut self, rotary: &Rotary, positions: &[Position], out: Values) {
        let sets = rotary.frequencies.len() / rotary.pairs;
        for position in positions {
            assert!((position.set as usize) < sets);
        }
        for frequency in &rotary.frequencies {
            assert!(frequency.axis < 3);
        }
        let arguments = words![
            self.list(positions),
            self.list(&rotary.frequencies),
            rotary.pairs,
            rotary.amplitude,
            out
        ];
        self.launch(
            "compute_angles",
            [positions.len(), 1, 1],
            threads_for(rotary.pairs, 256),
            arguments,
        );
    }
}
