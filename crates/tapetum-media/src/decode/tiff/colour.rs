//! What a TIFF's samples mean: their colour model, and their alpha.

use image::RgbImage;
use tiff::tags::Tag;

use super::Compression;
use super::samples::{Layout, Samples};
use crate::Error;
use crate::decode::ifd::Directory;
use crate::decode::levels::{on_white, shift_for};
use crate::decode::{damaged, unsupported};

const WHITE_IS_ZERO: usize = 0;
pub const BLACK_IS_ZERO: usize = 1;
const INK_SET: Tag = Tag::Unknown(332);
const YCBCR_COEFFICIENTS: Tag = Tag::Unknown(529);
const REFERENCE_BLACK_WHITE: Tag = Tag::Unknown(532);

enum Model {
    Grey { white_is_zero: bool },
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
            Some(WHITE_IS_ZERO) => {
                return Ok(Self::Grey {
                    white_is_zero: true,
                });
            }
            Some(BLACK_IS_ZERO) => {
                return Ok(Self::Grey {
                    white_is_zero: false,
                });
            }
            Some(2) => return Ok(Self::Rgb),
            Some(3) => return palette(page, layout.bits).map(Self::Palette),
            Some(5) if page.number(INK_SET) != Some(2) => return Ok(Self::Cmyk),
            Some(6) if is_plain_ycbcr(page, layout, compression) => return Ok(Self::YCbCr),
            Some(4) => "a transparency mask in place of a picture",
            Some(5) => "other inks than CMYK",
            Some(6) => "subsampled or rescaled YCbCr samples",
            Some(8..=10) => "Lab colour",
            Some(32803 | 34892) => "a camera's raw samples",
            _ => "an unknown colour model",
        };
        Err(unsupported(format!("a TIFF with {name}")))
    }

    fn channels(&self) -> usize {
        match self {
            Self::Grey { .. } | Self::Palette(_) => 1,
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

/// Whether the samples come out of the decompressor as JFIF defines them: at full size, and over the full range.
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
            // Pillow takes one channel that is not described as alpha.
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
        if matches!(model, Model::Grey { .. }) && channels > 1 && alpha.is_none() {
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

    /// How far the colour samples are shifted to leave 8 bits, if they have more.
    fn shift(&self, samples: &Samples) -> u32 {
        let is_premultiplied = self.alpha.is_some_and(|alpha| alpha.is_premultiplied);
        match (&self.model, self.declared_largest) {
            _ if samples.layout.bits != 16 || is_premultiplied => 8,
            (Model::Grey { .. }, _) => shift_for(samples.largest(1)),
            (Model::Rgb, Some(declared)) => shift_for(declared.max(samples.largest(3))),
            _ => 8,
        }
    }

    pub fn render(&self, samples: &Samples) -> Result<RgbImage, Error> {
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
                let read = |channel: usize| match self.alpha {
                    Some(Alpha {
                        is_premultiplied: true,
                        ..
                    }) => unmultiplied(level(rows[channel][x], shift), opacity),
                    _ => level(rows[channel][x], shift),
                };
                let colour = match &self.model {
                    Model::Grey {
                        white_is_zero: false,
                    } => [read(0); 3],
                    Model::Grey {
                        white_is_zero: true,
                    } => [!read(0); 3],
                    Model::Palette(colours) => colours[usize::from(rows[0][x])],
                    Model::Rgb => [0, 1, 2].map(read),
                    Model::Cmyk => from_cmyk([0, 1, 2, 3].map(read)),
                    Model::YCbCr => from_ycbcr([0, 1, 2].map(read)),
                };
                *pixel = if opacity == u8::MAX {
                    colour
                } else {
                    on_white(colour, opacity)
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

fn from_cmyk([cyan, magenta, yellow, black]: [u8; 4]) -> [u8; 3] {
    [cyan, magenta, yellow].map(|ink| ((u32::from(!ink) * u32::from(!black) + 127) / 255) as u8)
}

/// As JFIF defines it.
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
