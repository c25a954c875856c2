//! What a TIFF's samples mean: their colour model, and their alpha.

use image::RgbImage;
use tiff::tags::Tag;

use super::compression::Compression;
use super::samples::{Layout, Samples};
use crate::decode::failure::{damaged, unsupported};
use crate::decode::ifd::Directory;
use crate::decode::levels::{blend, from_cmyk, shift_for};
use crate::error::Error;

// These are the values of the tag `PhotometricInterpretation`.
const WHITE_IS_ZERO: usize = 0;
pub const BLACK_IS_ZERO: usize = 1;
const RGB: usize = 2;
const PALETTE: usize = 3;
const MASK: usize = 4;
const INKS: usize = 5;
const YCBCR: usize = 6;

/// This value of the tag [`INK_SET`] says that the inks are not CMYK.
const OTHER_INKS: usize = 2;
const INK_SET: Tag = Tag::Unknown(332);
const YCBCR_COEFFICIENTS: Tag = Tag::Unknown(529);
const REFERENCE_BLACK_WHITE: Tag = Tag::Unknown(532);

enum Model {
    Grey,
    /// In this grey, zero is white.
    InvertedGrey,
    Palette(Vec<[u8; 3]>),
    Rgb,
    Cmyk,
    YCbCr,
}

impl Model {
    fn read(page: Directory<'_>, layout: &Layout, compression: Compression) -> Result<Self, Error> {
        // Fax software often leaves the tag out.
        let default = matches!(compression, Compression::Fax(_)).then_some(WHITE_IS_ZERO);
        let name = match page.number(Tag::PhotometricInterpretation).or(default) {
            Some(WHITE_IS_ZERO) => return Ok(Self::InvertedGrey),
            Some(BLACK_IS_ZERO) => return Ok(Self::Grey),
            Some(RGB) => return Ok(Self::Rgb),
            Some(PALETTE) => return palette(page, layout.bits).map(Self::Palette),
            Some(INKS) if page.number(INK_SET) != Some(OTHER_INKS) => return Ok(Self::Cmyk),
            Some(YCBCR) if is_plain_ycbcr(page, layout, compression) => return Ok(Self::YCbCr),
            Some(MASK) => "a transparency mask in place of a picture",
            Some(INKS) => "other inks than CMYK",
            Some(YCBCR) => "subsampled or rescaled YCbCr samples",
            Some(8..=10) => "Lab colour",
            Some(32803 | 34892) => "a camera's raw samples",
            _ => "an unknown colour model",
        };
        Err(unsupported(format!("a TIFF with {name}")))
    }

    fn channels(&self) -> usize {
        match self {
            Self::Grey | Self::InvertedGrey | Self::Palette(_) => 1,
            Self::Rgb | Self::YCbCr => 3,
            Self::Cmyk => 4,
        }
    }
}

fn palette(page: Directory<'_>, bits: usize) -> Result<Vec<[u8; 3]>, Error> {
    // It holds all the reds, then all the greens, then all the blues.
    let map: Vec<usize> = page.numbers(Tag::ColorMap).take(3 << 16).collect();
    let count = map.len() / 3;
    if count < 1 << bits {
        return Err(damaged("its palette does not fit its depth"));
    }
    // Old writers store 8-bit levels in the 16 bits, which libtiff also allows for.
    let shift = if map.iter().all(|&level| level < 256) {
        0
    } else {
        8
    };
    Ok((0..count)
        .map(|index| [0, 1, 2].map(|channel| (map[channel * count + index] >> shift) as u8))
        .collect())
}

/// Whether the samples come out of the decompressor as JFIF defines them: at full size, and over
/// the full range.
fn is_plain_ycbcr(page: Directory<'_>, layout: &Layout, compression: Compression) -> bool {
    if compression == Compression::Jpeg && !layout.is_planar {
        return true;
    }
    let is_default = |tag, defaults: &[f64]| {
        page.fractions(tag)
            .zip(defaults)
            .all(|(value, default)| (value - default).abs() < 0.001)
    };
    page.numbers(Tag::ChromaSubsampling).eq([1, 1])
        && is_default(YCBCR_COEFFICIENTS, &[0.299, 0.587, 0.114])
        && is_default(
            REFERENCE_BLACK_WHITE,
            &[0.0, 255.0, 128.0, 255.0, 128.0, 255.0],
        )
}

#[derive(Clone, Copy)]
struct Alpha {
    channel: usize,
    is_premultiplied: bool,
}

impl Alpha {
    fn read(page: Directory<'_>, channels: usize, colour_channels: usize) -> Option<Self> {
        const ASSOCIATED: usize = 1;
        const UNASSOCIATED: usize = 2;
        const COREL_UNASSOCIATED: usize = 999;
        if !page.has(Tag::ExtraSamples) {
            // If there is one further channel and the file does not describe it, Pillow takes it
            // for alpha.
            return (channels == colour_channels + 1).then_some(Self {
                channel: colour_channels,
                is_premultiplied: false,
            });
        }
        let mut extras = (colour_channels..channels).zip(page.numbers(Tag::ExtraSamples));
        let (channel, kind) = extras
            .find(|(_, kind)| matches!(*kind, ASSOCIATED | UNASSOCIATED | COREL_UNASSOCIATED))?;
        Some(Self {
            channel,
            is_premultiplied: kind == ASSOCIATED,
        })
    }
}

pub struct Colours {
    model: Model,
    alpha: Option<Alpha>,
    /// The largest sample that the file says it may hold.
    declared_largest: Option<u16>,
}

impl Colours {
    pub fn read(
        page: Directory<'_>,
        layout: &Layout,
        compression: Compression,
    ) -> Result<Self, Error> {
        let Layout { channels, bits, .. } = *layout;
        let model = Model::read(page, layout, compression)?;
        if channels < model.channels() {
            return Err(damaged("it has fewer channels than its colours need"));
        }
        if compression == Compression::Jpeg && bits != 8 {
            return Err(unsupported(format!(
                "a TIFF with {bits}-bit JPEG compression"
            )));
        }
        let alpha = Alpha::read(page, channels, model.channels());
        // No one band of such a file is the picture.
        if matches!(model, Model::Grey | Model::InvertedGrey) && channels > 1 && alpha.is_none() {
            return Err(unsupported(format!("a TIFF with {channels} bands of grey")));
        }
        let declared_largest = page
            .numbers(Tag::MaxSampleValue)
            .max()
            .and_then(|value| value.try_into().ok());
        Ok(Self {
            model,
            alpha,
            declared_largest,
        })
    }

    fn is_premultiplied(&self) -> bool {
        self.alpha.is_some_and(|alpha| alpha.is_premultiplied)
    }

    /// How far the colour samples are shifted to leave 8 bits, if they have more.
    fn shift(&self, samples: &Samples) -> u32 {
        if samples.layout.bits != 16 || self.is_premultiplied() {
            return 8;
        }
        match (&self.model, self.declared_largest) {
            (Model::Grey | Model::InvertedGrey, _) => shift_for(samples.largest(1)),
            (Model::Rgb, Some(declared)) => shift_for(declared.max(samples.largest(3))),
            _ => 8,
        }
    }

    pub fn render(&self, samples: &Samples, background: [u8; 3]) -> Result<RgbImage, Error> {
        samples.check_range()?;
        let Layout { size, bits, .. } = samples.layout;
        let shift = self.shift(samples);
        let scale = if bits < 8 { 255 / ((1 << bits) - 1) } else { 1 };
        let level = |sample: u16, shift: u32| {
            if bits > 8 {
                (sample >> shift) as u8
            } else {
                (sample * scale) as u8
            }
        };

        let mut rows = vec![vec![0; size.width]; self.model.channels()];
        let mut alphas = vec![0; size.width];
        let mut image = RgbImage::new(size.width as u32, size.height as u32);
        for (y, pixels) in image.chunks_exact_mut(3 * size.width).enumerate() {
            for (channel, row) in rows.iter_mut().enumerate() {
                samples.read_row(y, channel, row);
            }
            if let Some(alpha) = self.alpha {
                samples.read_row(y, alpha.channel, &mut alphas);
            }
            for (x, pixel) in pixels.as_chunks_mut().0.iter_mut().enumerate() {
                let opacity = if self.alpha.is_some() {
                    level(alphas[x], 8)
                } else {
                    u8::MAX
                };
                let read = |channel: usize| {
                    let stored = level(rows[channel][x], shift);
                    if self.is_premultiplied() {
                        unmultiplied(stored, opacity)
                    } else {
                        stored
                    }
                };
                let colour = match &self.model {
                    Model::Grey => [read(0); 3],
                    Model::InvertedGrey => [u8::MAX - read(0); 3],
                    Model::Palette(colours) => colours[usize::from(rows[0][x])],
                    Model::Rgb => [0, 1, 2].map(read),
                    Model::Cmyk => from_cmyk([0, 1, 2, 3].map(read)),
                    Model::YCbCr => from_ycbcr([0, 1, 2].map(read)),
                };
                *pixel = if opacity == u8::MAX {
                    colour
                } else {
                    blend(colour, opacity, background)
                };
            }
        }
        Ok(image)
    }
}

/// Rounds down, as Pillow does.
fn unmultiplied(level: u8, alpha: u8) -> u8 {
    (u32::from(level) * 255)
        .checked_div(alpha.into())
        .map_or(0, |level| level.min(255) as u8)
}

/// Converts as JFIF defines it.
fn from_ycbcr([luma, blue, red]: [u8; 3]) -> [u8; 3] {
    let blue = f32::from(blue) - 128.0;
    let red = f32::from(red) - 128.0;
    [
        1.402 * red,
        -0.344_136 * blue - 0.714_136 * red,
        1.772 * blue,
    ]
    .map(|offset| (f32::from(luma) + offset).round() as u8)
}
