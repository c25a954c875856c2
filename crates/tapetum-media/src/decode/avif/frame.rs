//! Decodes one AV1 frame, and converts its YUV samples to RGB.

use image::Rgba;
use re_rav1d::pixel::YUVRange;
use re_rav1d::{Decoder, Picture, PixelLayout, PlanarImageComponent, Settings};

use crate::bitstream::colour::{ColourDescription, Matrix};
use crate::decode::failure::{damaged, unsupported};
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

/// One axis of a plane.
#[derive(Clone, Copy)]
struct Axis {
    /// The picture's pixels along it.
    pixels: usize,
    /// Whether the plane has one sample for every two of those.
    is_halved: bool,
}

impl Axis {
    /// Returns the sample that is nearest to a pixel, and the next nearest.
    fn neighbours(self, pixel: usize) -> [usize; 2] {
        if !self.is_halved {
            return [pixel, pixel];
        }
        let nearest = pixel / 2;
        let last = self.pixels.div_ceil(2) - 1;
        if pixel.is_multiple_of(2) {
            [nearest, nearest.saturating_sub(1)]
        } else {
            [nearest, (nearest + 1).min(last)]
        }
    }
}

struct Plane {
    samples: re_rav1d::Plane,
    /// The bytes from one row to the next.
    stride: usize,
    /// Whether a sample takes two bytes.
    is_deep: bool,
}

impl Plane {
    fn new(picture: &Picture, component: PlanarImageComponent) -> Self {
        Self {
            samples: picture.plane(component),
            stride: picture.stride(component) as usize,
            is_deep: picture.bit_depth() > 8,
        }
    }

    fn sample(&self, x: usize, y: usize) -> f32 {
        let row = &self.samples[y * self.stride..];
        if self.is_deep {
            u16::from_ne_bytes([row[2 * x], row[2 * x + 1]]).into()
        } else {
            row[x].into()
        }
    }

    /// On each axis, this takes three parts of the first sample and one of the second.
    fn interpolate(&self, columns: [usize; 2], rows: [usize; 2]) -> f32 {
        let mix = |[near, far]: [f32; 2]| 0.75 * near + 0.25 * far;
        let along_row = |y| mix(columns.map(|x| self.sample(x, y)));
        mix(rows.map(along_row))
    }
}

struct Chroma {
    blue: Plane,
    red: Plane,
    across: Axis,
    down: Axis,
    matrix: Matrix,
}

impl Chroma {
    /// Returns `None` for a grey picture, whose matrix does not matter.
    fn new(picture: &Picture, size: Size, matrix: u16) -> Result<Option<Self>, Error> {
        let layout = picture.pixel_layout();
        if layout == PixelLayout::I400 {
            return Ok(None);
        }
        Ok(Some(Self {
            matrix: Matrix::from_number(matrix)
                .map_err(|name| unsupported(format!("an AVIF {name}")))?,
            blue: Plane::new(picture, PlanarImageComponent::U),
            red: Plane::new(picture, PlanarImageComponent::V),
            across: Axis {
                pixels: size.width,
                is_halved: layout != PixelLayout::I444,
            },
            down: Axis {
                pixels: size.height,
                is_halved: layout == PixelLayout::I420,
            },
        }))
    }

    /// Returns a pixel's red, green and blue, from 0 to 1 like its `luma`.
    fn colour(&self, x: usize, y: usize, luma: f32, levels: &Levels) -> [f32; 3] {
        let rows = self.down.neighbours(y);
        let mut columns = self.across.neighbours(x);
        // As in libyuv, which viewers use, the last column is not interpolated.
        if x + 1 == self.across.pixels {
            columns[1] = columns[0];
        }
        let red_sample = self.red.interpolate(columns, rows);
        let blue_sample = self.blue.interpolate(columns, rows);

        let Matrix::Weighted {
            red: red_share,
            blue: blue_share,
        } = self.matrix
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
}

pub struct Frame {
    luma: Plane,
    chroma: Option<Chroma>,
    levels: Levels,
}

impl Frame {
    /// `size` is what the file declares. Its `colours`, if it has any, overrule the bitstream's.
    pub fn decode(
        data: Vec<u8>,
        size: Size,
        colours: Option<ColourDescription>,
    ) -> Result<Self, Error> {
        let picture = decode_av1(data, size)?;
        let colours = colours.unwrap_or_else(|| ColourDescription {
            matrix: picture.matrix_coefficients() as u16,
            is_full_range: picture.color_range() == YUVRange::Full,
        });
        Ok(Self {
            chroma: Chroma::new(&picture, size, colours.matrix)?,
            luma: Plane::new(&picture, PlanarImageComponent::Y),
            levels: Levels::new(picture.bit_depth(), colours.is_full_range),
        })
    }

    /// The pixel is opaque, since alpha is a frame of its own.
    pub fn pixel(&self, x: usize, y: usize) -> Rgba<u8> {
        let luma = self.levels.normalize(self.luma.sample(x, y));
        let [red, green, blue] = match &self.chroma {
            Some(chroma) => chroma.colour(x, y, luma, &self.levels),
            None => [luma; 3],
        };
        Rgba([red, green, blue, 1.0].map(|level| (level * 255.0 + 0.5) as u8))
    }
}

fn decode_av1(data: Vec<u8>, size: Size) -> Result<Picture, Error> {
    let mut settings = Settings::new();
    settings.set_n_threads(1);
    settings.set_max_frame_delay(1);
    settings.set_frame_size_limit(size.pixels().try_into().unwrap_or(u32::MAX));
    let mut decoder = Decoder::with_settings(&settings).map_err(damaged)?;
    // An error in sending counts only if no picture comes out, and is then the better explanation.
    let sent = decoder.send_data(data, None, None, None);
    let picture = decoder
        .get_picture()
        .map_err(|error| damaged(sent.err().unwrap_or(error)))?;
    if Size::new(picture.width() as usize, picture.height() as usize) != size {
        return Err(damaged("its frame is not of the size that it declares"));
    }
    Ok(picture)
}
