//! Patches from pixels, and rotary angles from positions.

use std::ops::Range;

use super::builder::{Builder, threads_for};
use super::program::{Values, words};
use crate::{BLANK_PATCH, PatchFormat, PatchSource, Pixels, Position, Rotary};

fn bytes_of<'a>(source: &PatchSource<'a>) -> &'a [u8] {
    match source.pixels {
        Pixels::Levels(levels) => levels,
        Pixels::Values(values) => bytemuck::cast_slice(values),
    }
}

/// The bytes of the pixels in one row of patches.
fn row_bytes(source: &PatchSource<'_>, format: &PatchFormat) -> usize {
    let value_bytes = if matches!(source.pixels, Pixels::Levels(_)) {
        1
    } else {
        4
    };
    format.side * source.width * 3 * value_bytes
}

impl Builder {
    /// Cuts a source's rows of patches into bands whose pixels fit the scratch buffer. Most sources
    /// are one band.
    pub fn bands(&self, source: &PatchSource<'_>, format: &PatchFormat) -> Vec<Range<usize>> {
        let rows = bytes_of(source).len() / row_bytes(source, format);
        let is_inside = |patch: &[u32; 2]| {
            (patch[0] as usize) < rows && (patch[1] as usize) < source.width / format.side
        };
        assert!(
            source
                .patches
                .iter()
                .all(|patch| *patch == BLANK_PATCH || is_inside(patch))
        );
        let at_once = self.scratch.sums.bytes / row_bytes(source, format);
        assert!(
            at_once > 0,
            "a row of patches does not fit this card's scratch memory"
        );
        (0..rows)
            .step_by(at_once)
            .map(|first| first..rows.min(first + at_once))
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
        self.upload(
            pixels,
            bytes_of(source)[band.start * row_bytes..band.end * row_bytes].to_vec(),
        );
        let levels = if matches!(source.pixels, Pixels::Levels(_)) {
            self.list(&format.levels)
        } else {
            0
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
        assert!(
            positions
                .iter()
                .all(|position| (position.set as usize) < sets)
        );
        assert!(
            rotary
                .frequencies
                .iter()
                .all(|frequency| frequency.axis < 3)
        );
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
