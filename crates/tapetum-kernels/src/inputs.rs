//! Compact descriptions from which a backend computes a model's inputs: pixels become patches, and
//! positions become rotary angles.

use bytemuck::{Pod, Zeroable};

use crate::ZERO_ROW;

/// In place of a patch's row and column, this stands for a patch of zeros.
pub const BLANK_PATCH: [u32; 2] = [ZERO_ROW; 2];

/// Rows of interleaved red, green and blue.
#[derive(Clone, Copy)]
pub enum Pixels<'a> {
    /// Each value is an 8-bit level, which [`PatchFormat::levels`] normalises.
    Levels(&'a [u8]),
    /// The values are already normalised.
    Values(&'a [f32]),
    /// Each pixel has the three levels of each of [`PatchFormat::frames`] frames in turn.
    Frames(&'a [u8]),
}

/// One tile's pixels, and the patches to cut from them.
pub struct PatchSource<'a> {
    pub pixels: Pixels<'a>,
    /// The number of pixels in a row.
    pub width: usize,
    /// The row and the column of each patch that is wanted, counted in patches.
    pub patches: &'a [[u32; 2]],
}

/// A patch is laid out as a convolution's kernel is: channel, frame, row, column.
pub struct PatchFormat {
    /// The side of a square patch, in pixels.
    pub side: usize,
    /// A model that also reads video takes a still picture as several equal frames.
    pub frames: usize,
    /// For each channel, the normalised value of each level.
    pub levels: [[f32; 256]; 3],
}

impl PatchFormat {
    /// The number of values in a patch.
    pub fn width(&self) -> usize {
        3 * self.frames * self.side * self.side
    }

    /// Writes one patch's normalised values to `out`. `patch` is its row and column in the grid.
    pub(crate) fn cut(&self, source: &PatchSource<'_>, patch: [u32; 2], out: &mut [f32]) {
        if patch == BLANK_PATCH {
            return out.fill(0.0);
        }
        let [top, left] = patch.map(|index| index as usize * self.side);
        for (line, out) in out.chunks_mut(self.side).enumerate() {
            let channel = line / (self.frames * self.side);
            let frame = line / self.side % self.frames;
            let first_pixel = (top + line % self.side) * source.width + left;
            for (pixel, out) in (first_pixel..).zip(out) {
                *out = match source.pixels {
                    Pixels::Levels(levels) => {
                        self.levels[channel][usize::from(levels[3 * pixel + channel])]
                    }
                    Pixels::Values(values) => values[3 * pixel + channel],
                    Pixels::Frames(levels) => {
                        let level = levels[3 * (pixel * self.frames + frame) + channel];
                        self.levels[channel][usize::from(level)]
                    }
                };
            }
        }
    }
}

/// One term of a weighted sum of a table's rows.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tap {
    pub row: u32,
    pub weight: f32,
}

/// The rotary frequency of one pair of a head's values.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Frequency {
    /// The angle by which the pair turns for each step along its axis.
    pub radians: f32,
    /// An index into [`Position::axes`].
    pub axis: u32,
}

/// A token's rotary position. Multimodal RoPE uses up to three axes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Position {
    pub axes: [u32; 3],
    /// Which of the sets of frequencies applies.
    pub set: u32,
}

/// The frequencies of a rotary embedding.
pub struct Rotary {
    /// Half of a head's size.
    pub pairs: usize,
    /// `[sets, pairs]`
    pub frequencies: Vec<Frequency>,
    /// The factor that multiplies the cosines and the sines.
    /// A pair whose frequency is 0 is outside the rotary part of its head, and stays as it is.
    pub amplitude: f32,
}

impl Rotary {
    /// Writes the cosines, then the sines. An angle is a product in f32, as in `transformers`,
    /// whose rounding the models were trained with.
    pub(crate) fn angles(&self, position: Position, out: &mut [f32]) {
        let frequencies = &self.frequencies[position.set as usize * self.pairs..][..self.pairs];
        let (cosines, sines) = out.split_at_mut(self.pairs);
        for ((frequency, cosine), sine) in frequencies.iter().zip(cosines).zip(sines) {
            let angle = position.axes[frequency.axis as usize] as f32 * frequency.radians;
            let amplitude = if frequency.radians == 0.0 {
                1.0
            } else {
                self.amplitude
            };
            *cosine = angle.cos() * amplitude;
            *sine = angle.sin() * amplitude;
        }
    }
}
