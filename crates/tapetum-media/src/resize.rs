//! Resampling to Pillow's arithmetic, value for value: the models were trained on its output.
//!
//! That arithmetic is two one-dimensional passes with 22-bit fixed-point weights, rounded to 8 bits
//! after each.

use std::f64::consts::PI;
use std::ops::Range;

use crate::rgb::Rgb;
use crate::size::Size;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
    Box,
    Hamming,
}

/// Whose rounding a resize follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    Pillow,
    /// The video processors of `transformers` resize with `torch`, whose weights have 16 bits, and
    /// whose horizontal pass always comes first.
    Torch,
}

impl Arithmetic {
    /// Returns how many bits an axis's weights keep after the point.
    fn fraction_bits(self, weights: impl Iterator<Item = f64>) -> u32 {
        if self == Self::Pillow {
            return FRACTION_BITS;
        }
        let largest = weights.fold(0.0, f64::max);
        let fits = |bits: &u32| (largest * f64::from(1 << bits)).round() <= f64::from(i16::MAX);
        (0..=FRACTION_BITS).rfind(fits).unwrap_or(0)
    }
}

impl Filter {
    /// Finds a filter by Pillow's number, which `resample` holds in a checkpoint's settings.
    pub fn from_number(number: usize) -> Option<Self> {
        [
            Self::Nearest,
            Self::Lanczos,
            Self::Bilinear,
            Self::Bicubic,
            Self::Box,
            Self::Hamming,
        ]
        .get(number)
        .copied()
    }

    fn radius(self) -> f64 {
        match self {
            Self::Nearest | Self::Box => 0.5,
            Self::Bilinear | Self::Hamming => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, offset: f64) -> f64 {
        let sinc = |x: f64| {
            if x == 0.0 {
                1.0
            } else {
                (x * PI).sin() / (x * PI)
            }
        };
        let x = offset.abs();
        match self {
            Self::Nearest | Self::Box => f64::from(offset > -0.5 && offset <= 0.5),
            Self::Lanczos if (-3.0..3.0).contains(&offset) => sinc(offset) * sinc(offset / 3.0),
            Self::Bilinear if x < 1.0 => 1.0 - x,
            Self::Hamming if x == 0.0 => 1.0,
            // Pillow has these two constants in single precision.
            Self::Hamming if x < 1.0 => {
                sinc(x) * (f64::from(0.54_f32) + f64::from(0.46_f32) * (x * PI).cos())
            }
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic if x < 2.0 => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
            _ => 0.0,
        }
    }
}

/// The run of source pixels behind one output pixel.
struct Taps {
    first: usize,
    /// These have [`FRACTION_BITS`] bits after the point.
    weights: Vec<i32>,
}

/// Returns the taps for the `wanted` outputs of an axis that goes from `from` pixels to `to`.
fn axis_taps(
    from: usize,
    to: usize,
    filter: Filter,
    arithmetic: Arithmetic,
    wanted: Range<usize>,
) -> Vec<Taps> {
    let single = |first| Taps {
        first,
        weights: vec![1 << FRACTION_BITS],
    };
    let scale = from as f64 / to as f64;
    if from == to {
        return wanted.map(single).collect();
    }
    if filter == Filter::Nearest {
        // Pillow steps by addition, and its rounding errors decide ties.
        let centres = std::iter::successors(Some(scale / 2.0), |centre| Some(centre + scale));
        return centres
            .take(wanted.end)
            .skip(wanted.start)
            .map(|centre| single((centre as usize).min(from - 1)))
            .collect();
    }
    // When a picture shrinks, the filter is stretched so that it covers every source pixel.
    let stretch = scale.max(1.0);
    let radius = filter.radius() * stretch;
    let shrink = stretch.recip();
    let exact_taps = |output: usize| {
        let centre = (output as f64 + 0.5) * scale;
        let first = (centre - radius + 0.5) as usize;
        let end = ((centre + radius + 0.5) as usize).min(from);
        let weights: Vec<f64> = (first..end)
            .map(|x| filter.weight((x as f64 - centre + 0.5) * shrink))
            .collect();
        let total: f64 = weights.iter().sum();
        let shares = weights.into_iter().map(move |weight| weight / total);
        (first, shares)
    };
    let bits = arithmetic.fraction_bits((0..to).flat_map(|output| exact_taps(output).1));
    let fixed = |weight: f64| {
        let rounded = (weight * f64::from(1 << bits) + 0.5_f64.copysign(weight)) as i32;
        rounded << (FRACTION_BITS - bits)
    };
    let taps = |output: usize| {
        let (first, weights) = exact_taps(output);
        Taps {
            first,
            weights: weights.map(fixed).collect(),
        }
    };
    wanted.map(taps).collect()
}

fn to_level(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

/// Makes the taps count from the first source pixel that any of them reads, and returns the pixels
/// read.
fn rebase(taps: &mut [Taps]) -> Range<usize> {
    let start = taps[0].first;
    let last = &taps[taps.len() - 1];
    let end = last.first + last.weights.len();
    for output in taps {
        output.first -= start;
    }
    start..end
}

/// A rectangle of a picture.
struct View<'a> {
    picture: &'a Rgb,
    columns: Range<usize>,
    rows: Range<usize>,
}

impl<'a> View<'a> {
    fn whole(picture: &'a Rgb) -> Self {
        Self {
            picture,
            columns: 0..picture.size().width,
            rows: 0..picture.size().height,
        }
    }

    fn row(&self, y: usize) -> &'a [u8] {
        &self.picture.row(self.rows.start + y)[self.columns.start * 3..self.columns.end * 3]
    }

    fn copy(&self) -> Rgb {
        let rows: Vec<&[u8]> = (0..self.rows.len()).map(|y| self.row(y)).collect();
        Rgb::new(
            Size::new(self.columns.len(), self.rows.len()),
            rows.concat(),
        )
    }

    /// This is the horizontal pass.
    fn across(&self, taps: &[Taps]) -> Rgb {
        let size = Size::new(taps.len(), self.rows.len());
        let mut values = vec![0; size.pixels() * 3];
        for (y, out) in values.chunks_exact_mut(size.width * 3).enumerate() {
            let pixels = self.row(y).as_chunks::<3>().0;
            for (out, Taps { first, weights }) in out.as_chunks_mut::<3>().0.iter_mut().zip(taps) {
                let mut sums = [HALF; 3];
                for (pixel, weight) in pixels[*first..].iter().zip(weights) {
                    sums = std::array::from_fn(|channel| {
                        sums[channel] + i32::from(pixel[channel]) * weight
                    });
                }
                *out = sums.map(to_level);
            }
        }
        Rgb::new(size, values)
    }

    /// This is the vertical pass.
    fn down(&self, taps: &[Taps]) -> Rgb {
        let size = Size::new(self.columns.len(), taps.len());
        let mut values = Vec::with_capacity(size.pixels() * 3);
        let mut sums = vec![0; size.width * 3];
        for Taps { first, weights } in taps {
            sums.fill(HALF);
            for (y, weight) in (*first..).zip(weights) {
                for (sum, &value) in sums.iter_mut().zip(self.row(y)) {
                    *sum += i32::from(value) * weight;
                }
            }
            values.extend(sums.iter().copied().map(to_level));
        }
        Rgb::new(size, values)
    }
}

/// Scales `picture` to `to`, and returns only the given columns and rows of the result.
pub fn resize(
    picture: &Rgb,
    to: Size,
    filter: Filter,
    arithmetic: Arithmetic,
    columns: Range<usize>,
    rows: Range<usize>,
) -> Rgb {
    let from = picture.size();
    let mut across = axis_taps(from.width, to.width, filter, arithmetic, columns);
    let mut down = axis_taps(from.height, to.height, filter, arithmetic, rows);
    let source = View {
        picture,
        columns: rebase(&mut across),
        rows: rebase(&mut down),
    };
    // Rounding between the passes makes their order matter. This is the rule of Pillow 13.
    let lost_columns = from.width as isize - to.width as isize;
    let lost_rows = from.height as isize - to.height as isize;
    let is_down_first = arithmetic == Arithmetic::Pillow && lost_rows > (2 * lost_columns).max(0);
    if from == to {
        source.copy()
    } else if from.width == to.width {
        source.down(&down)
    } else if from.height == to.height {
        source.across(&across)
    } else if is_down_first {
        View::whole(&source.down(&down)).across(&across)
    } else {
        View::whole(&source.across(&across)).down(&down)
    }
}
