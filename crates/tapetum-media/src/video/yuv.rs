//! Converts a decoded frame to RGB as FFmpeg's `swscale` does, which is how models saw their video.

use crate::bitstream::colour::{ColourDescription, Matrix};
use crate::error::Error;
use crate::size::Size;

/// Rows of samples with no padding.
pub enum Plane {
    Bytes(Vec<u8>),
    Words(Vec<u16>),
}

impl Plane {
    /// Samples of more than 8 bits take two of the `bytes` each, the low one first.
    pub fn from_bytes(bytes: Vec<u8>, bit_depth: usize) -> Self {
        if bit_depth <= 8 {
            return Self::Bytes(bytes);
        }
        let pairs = bytes.as_chunks().0.iter();
        Self::Words(pairs.map(|&pair| u16::from_le_bytes(pair)).collect())
    }

    fn read_row(&self, y: usize, row: &mut [f32]) {
        fn widen<T: Copy + Into<f32>>(samples: &[T], row: &mut [f32]) {
            for (value, &sample) in row.iter_mut().zip(samples) {
                *value = sample.into();
            }
        }
        let place = y * row.len()..(y + 1) * row.len();
        match self {
            Self::Bytes(samples) => widen(&samples[place], row),
            Self::Words(samples) => widen(&samples[place], row),
        }
    }
}

/// Where a halved plane's first sample lies, along one axis.
#[derive(Clone, Copy, PartialEq)]
pub enum Siting {
    /// It lies between the first two pixels.
    Between,
    /// It lies on the first pixel.
    OnFirst,
}

pub struct Yuv {
    pub size: Size,
    /// The size of the two chroma planes.
    pub chroma_size: Size,
    /// These are luma, blue chroma and red chroma.
    pub planes: [Plane; 3],
    pub bit_depth: usize,
    pub colours: ColourDescription,
    pub siting_across: Siting,
    pub siting_down: Siting,
}

/// How much each sample adds to the channels, in 8-bit levels.
struct Weights {
    black: f32,
    luma: f32,
    red_in_red: f32,
    red_in_green: f32,
    blue_in_green: f32,
    blue_in_blue: f32,
}

impl Weights {
    /// `red` and `blue` are their shares of luma.
    fn new(red: f32, blue: f32, is_full_range: bool) -> Self {
        let (black, luma, chroma) = if is_full_range {
            (0.0, 1.0, 1.0)
        } else {
            (16.0, 255.0 / 219.0, 255.0 / 224.0)
        };
        let green = 1.0 - red - blue;
        let red_in_red = 2.0 * (1.0 - red) * chroma;
        let blue_in_blue = 2.0 * (1.0 - blue) * chroma;
        Self {
            black,
            luma,
            red_in_red,
            red_in_green: -red_in_red * red / green,
            blue_in_green: -blue_in_blue * blue / green,
            blue_in_blue,
        }
    }
}

/// Two neighbouring samples, and the share of the second.
#[derive(Clone, Copy)]
struct Tap {
    first: usize,
    second: usize,
    share: f32,
}

/// Returns the taps that stretch `from` samples to `to`. `is_halved` says whether the plane is.
fn taps(from: usize, to: usize, is_halved: bool, siting: Siting) -> Vec<Tap> {
    let is_on_first = is_halved && siting == Siting::OnFirst;
    let first_centre = if is_on_first { 0.25 } else { 0.5 };
    let tap = |index: usize| {
        let place = (index as f32 + 0.5) * from as f32 / to as f32 - first_centre;
        let place = place.clamp(0.0, (from - 1) as f32);
        Tap {
            first: place as usize,
            second: (place as usize + 1).min(from - 1),
            share: place.fract(),
        }
    };
    (0..to).map(tap).collect()
}

/// Gives a chroma plane's value at each pixel.
struct ChromaRows<'a> {
    plane: &'a Plane,
    across: Vec<Tap>,
    down: Vec<Tap>,
    upper: Vec<f32>,
    lower: Vec<f32>,
}

impl<'a> ChromaRows<'a> {
    fn new(frame: &Yuv, plane: &'a Plane) -> Self {
        let Size { width, height } = frame.size;
        let chroma = frame.chroma_size;
        let is_narrow = chroma.width < width;
        // Where it can, FFmpeg gives each pair of pixels the same chroma.
        let repeats = if is_narrow && width % 2 == 0 { 2 } else { 1 };
        let across = taps(
            chroma.width,
            width / repeats,
            is_narrow,
            frame.siting_across,
        );
        let across = across.into_iter();
        let is_low = chroma.height < height;
        Self {
            plane,
            across: across
                .flat_map(|tap| std::iter::repeat_n(tap, repeats))
                .collect(),
            down: taps(chroma.height, height, is_low, frame.siting_down),
            upper: vec![0.0; chroma.width],
            lower: vec![0.0; chroma.width],
        }
    }

    fn read_row(&mut self, y: usize, row: &mut [f32]) {
        let down = self.down[y];
        self.plane.read_row(down.first, &mut self.upper);
        self.plane.read_row(down.second, &mut self.lower);
        for (upper, lower) in self.upper.iter_mut().zip(&self.lower) {
            *upper += down.share * (lower - *upper);
        }
        for (value, tap) in row.iter_mut().zip(&self.across) {
            let first = self.upper[tap.first];
            *value = first + tap.share * (self.upper[tap.second] - first);
        }
    }
}

impl Yuv {
    /// Returns rows of interleaved red, green and blue.
    pub fn to_rgb(&self) -> Result<Vec<u8>, Error> {
        let matrix = Matrix::from_number(self.colours.matrix)
            .map_err(|name| Error::UnsupportedVideo(format!("a video {name}")))?;
        let is_subsampled = self.chroma_size != self.size;
        let (red, blue) = match matrix {
            Matrix::Weighted { red, blue } => (red, blue),
            // Subsampled planes cannot be RGB, so the number is a writer's default for BT.601.
            Matrix::Identity if is_subsampled => (0.299, 0.114),
            Matrix::Identity => return Ok(self.convert(|green, blue, red| [red, green, blue])),
        };
        let weights = Weights::new(red, blue, self.colours.is_full_range);
        if let [Plane::Bytes(luma), Plane::Bytes(blue), Plane::Bytes(red)] = &self.planes
            && is_subsampled
            && self.size.height.is_multiple_of(2)
        {
            return Ok(self.convert_bytes([luma, blue, red], &weights));
        }
        Ok(self.convert(|luma, blue, red| {
            let luma = (luma - weights.black) * weights.luma;
            let blue = blue - 128.0;
            let red = red - 128.0;
            [
                luma + weights.red_in_red * red,
                luma + weights.red_in_green * red + weights.blue_in_green * blue,
                luma + weights.blue_in_blue * blue,
            ]
        }))
    }

    /// Nearly all video takes this way. It repeats the fixed-point arithmetic of FFmpeg on x86-64,
    /// which rounds each product down, and so gives the same values.
    fn convert_bytes(&self, [luma, blue, red]: [&[u8]; 3], weights: &Weights) -> Vec<u8> {
        const FRACTION_BITS: u32 = 13;
        let products = |zero: f32, weight: f32| -> [i32; 256] {
            let weight = (weight * (1 << FRACTION_BITS) as f32).round() as i32;
            std::array::from_fn(|sample| ((sample as i32 - zero as i32) * weight) >> FRACTION_BITS)
        };
        let from_luma = products(weights.black, weights.luma);
        let red_in_red = products(128.0, weights.red_in_red);
        let red_in_green = products(128.0, weights.red_in_green);
        let blue_in_green = products(128.0, weights.blue_in_green);
        let blue_in_blue = products(128.0, weights.blue_in_blue);

        let Size { width, height } = self.size;
        let rows_a_chroma_row = height / self.chroma_size.height;
        let pixels_a_sample = width.div_ceil(self.chroma_size.width);
        let mut values = vec![0; 3 * self.size.pixels()];
        for (y, row) in values.chunks_exact_mut(3 * width).enumerate() {
            let chroma_start = y / rows_a_chroma_row * self.chroma_size.width;
            let chromas = blue[chroma_start..].iter().zip(&red[chroma_start..]);
            let lumas = luma[y * width..][..width].chunks(pixels_a_sample);
            let groups = row.chunks_mut(3 * pixels_a_sample).zip(lumas);
            for ((pixels, lumas), (&blue, &red)) in groups.zip(chromas) {
                let shifts = [
                    red_in_red[usize::from(red)],
                    red_in_green[usize::from(red)] + blue_in_green[usize::from(blue)],
                    blue_in_blue[usize::from(blue)],
                ];
                for (pixel, &luma) in pixels.as_chunks_mut().0.iter_mut().zip(lumas) {
                    let grey = from_luma[usize::from(luma)];
                    *pixel = shifts.map(|shift| (grey + shift).clamp(0, 255) as u8);
                }
            }
        }
        values
    }

    /// Interpolates chroma. `colour` maps a pixel's three samples to RGB, all in 8-bit levels.
    fn convert(&self, colour: impl Fn(f32, f32, f32) -> [f32; 3]) -> Vec<u8> {
        let width = self.size.width;
        let scale = 1.0 / (1 << (self.bit_depth - 8)) as f32;
        let [luma_plane, blue_plane, red_plane] = &self.planes;
        let mut blue_rows = ChromaRows::new(self, blue_plane);
        let mut red_rows = ChromaRows::new(self, red_plane);
        let mut luma = vec![0.0; width];
        let mut blue = vec![0.0; width];
        let mut red = vec![0.0; width];
        let mut values = vec![0; 3 * self.size.pixels()];
        for (y, row) in values.chunks_exact_mut(3 * width).enumerate() {
            luma_plane.read_row(y, &mut luma);
            blue_rows.read_row(y, &mut blue);
            red_rows.read_row(y, &mut red);
            for (x, pixel) in row.as_chunks_mut().0.iter_mut().enumerate() {
                let levels = colour(luma[x] * scale, blue[x] * scale, red[x] * scale);
                *pixel = levels.map(|level| (level + 0.5) as u8);
            }
        }
        values
    }
}
