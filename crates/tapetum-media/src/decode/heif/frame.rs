//! Converts the YUV samples of a decoded frame to RGB.

use image::Rgba;

use crate::bitstream::colour::{ColourDescription, Matrix};
use crate::decode::failure::unsupported;
use crate::error::Error;
use crate::size::Size;

/// The values that samples take.
struct Levels {
    black: f32,
    /// The distance from black to white.
    luma_span: f32,
    /// The chroma sample of grey.
    neutral: f32,
    chroma_span: f32,
}

impl Levels {
    fn new(bit_depth: usize, is_full_range: bool) -> Self {
        // The standards give levels for 8 bits, and scale them by this for more.
        let scale = (1 << (bit_depth - 8)) as f32;
        let largest = ((1 << bit_depth) - 1) as f32;
        if is_full_range {
            Self {
                black: 0.0,
                luma_span: largest,
                neutral: 128.0 * scale,
                chroma_span: largest,
            }
        } else {
            Self {
                black: 16.0 * scale,
                luma_span: 219.0 * scale,
                neutral: 128.0 * scale,
                chroma_span: 224.0 * scale,
            }
        }
    }

    /// Maps black to 0 and white to 1.
    fn normalize(&self, sample: f32) -> f32 {
        (sample - self.black) / self.luma_span
    }
}

/// The axes along which chroma has one sample for every two pixels.
#[derive(Clone, Copy, Default)]
pub struct Subsampling {
    pub across: bool,
    pub down: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Upsampling {
    Nearest,
    Bilinear,
}

pub enum Samples {
    Bytes(re_rav1d::Plane),
    /// Each sample takes two bytes, in the machine's order.
    BytePairs(re_rav1d::Plane),
    Words(Vec<u16>),
}

pub struct Plane {
    pub samples: Samples,
    /// The samples from one row to the next.
    pub stride: usize,
}

impl Plane {
    fn sample(&self, x: usize, y: usize) -> f32 {
        let index = y * self.stride + x;
        match &self.samples {
            Samples::Bytes(bytes) => bytes[index].into(),
            Samples::BytePairs(bytes) => u16::from_ne_bytes(bytes.as_chunks().0[index]).into(),
            Samples::Words(words) => words[index].into(),
        }
    }

    /// On each axis, this takes three parts of the first sample and one of the second.
    fn interpolate(&self, columns: [usize; 2], rows: [usize; 2]) -> f32 {
        let mix = |[near, far]: [f32; 2]| 0.75 * near + 0.25 * far;
        let along_row = |y| mix(columns.map(|x| self.sample(x, y)));
        mix(rows.map(along_row))
    }
}

/// Returns the chroma sample that is nearest to a pixel, and the next nearest. The picture has
/// `extent` pixels along the axis.
fn neighbours(pixel: usize, extent: usize, is_halved: bool) -> [usize; 2] {
    if !is_halved {
        return [pixel, pixel];
    }
    let nearest = pixel / 2;
    let last = extent.div_ceil(2) - 1;
    if pixel.is_multiple_of(2) {
        [nearest, nearest.saturating_sub(1)]
    } else {
        [nearest, (nearest + 1).min(last)]
    }
}

pub struct Frame {
    pub size: Size,
    pub luma: Plane,
    /// These are blue and red. A grey picture has neither.
    pub chroma: Option<[Plane; 2]>,
    pub subsampling: Subsampling,
    pub upsampling: Upsampling,
    pub bit_depth: usize,
    pub colours: ColourDescription,
}

impl Frame {
    /// Returns a function from a place to its pixel. That is opaque, since alpha is a frame of its own.
    pub fn pixels(&self) -> Result<impl Fn(usize, usize) -> Rgba<u8>, Error> {
        let levels = Levels::new(self.bit_depth, self.colours.is_full_range);
        // The matrix of a grey picture does not matter.
        let matrix = match self.chroma {
            Some(_) => Matrix::from_number(self.colours.matrix),
            None => Ok(Matrix::Identity),
        };
        let matrix = matrix.map_err(|name| unsupported(format!("a picture {name}")))?;
        Ok(move |x, y| {
            let luma = levels.normalize(self.luma.sample(x, y));
            let [red, green, blue] = match &self.chroma {
                Some(planes) => colour(luma, self.chroma_at(planes, x, y), matrix, &levels),
                None => [luma; 3],
            };
            Rgba([red, green, blue, 1.0].map(|level| (level * 255.0 + 0.5) as u8))
        })
    }

    fn chroma_at(&self, planes: &[Plane; 2], x: usize, y: usize) -> [f32; 2] {
        let rows = neighbours(y, self.size.height, self.subsampling.down);
        let mut columns = neighbours(x, self.size.width, self.subsampling.across);
        // As in libyuv, the last column is not interpolated.
        if x + 1 == self.size.width {
            columns[1] = columns[0];
        }
        planes.each_ref().map(|plane| match self.upsampling {
            Upsampling::Nearest => plane.sample(columns[0], rows[0]),
            Upsampling::Bilinear => plane.interpolate(columns, rows),
        })
    }
}

/// Returns a pixel's red, green and blue, from 0 to 1 like its `luma`.
fn colour(luma: f32, chroma: [f32; 2], matrix: Matrix, levels: &Levels) -> [f32; 3] {
    let [blue_sample, red_sample] = chroma;
    let Matrix::Weighted {
        red: red_share,
        blue: blue_share,
    } = matrix
    else {
        return [
            levels.normalize(red_sample),
            luma,
            levels.normalize(blue_sample),
        ];
    };
    let channel = |sample: f32, share: f32| {
        luma + 2.0 * (1.0 - share) * (sample - levels.neutral) / levels.chroma_span
    };
    let red = channel(red_sample, red_share);
    let blue = channel(blue_sample, blue_share);
    let green_share = 1.0 - red_share - blue_share;
    let green = (luma - red_share * red - blue_share * blue) / green_share;
    [red, green, blue]
}
