//! AVIF: the primary picture's AV1 frames, turned into RGB with its alpha and its orientation.

use image::metadata::Orientation;
use image::{DynamicImage, GenericImage, Rgba, RgbaImage};
use re_rav1d::pixel::{MatrixCoefficients, YUVRange};
use re_rav1d::{Decoder, Picture, PixelLayout, PlanarImageComponent, Settings};

use super::heif::{self, Heif};
use super::{Header, damaged, metadata, unsupported};
use crate::{Error, Size};

/// Phones cut a photo into a few dozen.
const MAX_GRID_CELLS: usize = 1024;

fn incomplete() -> Error {
    damaged("its AVIF boxes are incomplete")
}

pub fn header(bytes: &[u8]) -> Result<Header, Error> {
    if heif::is_bare_sequence(bytes) {
        return Err(unsupported("an AVIF sequence without a still picture"));
    }
    let heif = Heif::open(bytes).ok_or_else(incomplete)?;
    let (width, height) = heif.size(heif.primary).ok_or_else(incomplete)?;
    let quarter_turns_left = heif
        .property(heif.primary, b"irot", &[])
        .and_then(<[u8]>::first)
        .map_or(0, |angle| angle % 4);
    // Mirroring follows rotation. Mirroring top to bottom is half a turn more, then mirroring left to right.
    let mirror = heif
        .property(heif.primary, b"imir", &[])
        .and_then(<[u8]>::first)
        .map(|axis| axis % 2);
    let choices = match mirror {
        None => [
            Orientation::NoTransforms,
            Orientation::Rotate270,
            Orientation::Rotate180,
            Orientation::Rotate90,
        ],
        Some(_) => [
            Orientation::FlipHorizontal,
            Orientation::Rotate270FlipH,
            Orientation::FlipVertical,
            Orientation::Rotate90FlipH,
        ],
    };
    let orientation = match choices
        [usize::from(quarter_turns_left + if mirror == Some(0) { 2 } else { 0 }) % 4]
    {
        Orientation::NoTransforms => xmp_orientation(&heif),
        turned => turned,
    };
    Ok(Header {
        stored: Size::new(width, height),
        resolution: None,
        orientation,
    })
}

/// AVIF's specification says that EXIF's orientation is not applied. Pillow applies XMP's, if EXIF has none.
fn xmp_orientation(heif: &Heif<'_>) -> Orientation {
    let descriptions = heif
        .references(b"cdsc")
        .into_iter()
        .filter(|&(_, to)| to == heif.primary)
        .take(4);
    let mut xmp = None;
    for data in descriptions.filter_map(|(item, _)| heif.data(item)) {
        match data.as_slice() {
            // An EXIF block starts with the offset of its header.
            [0, 0, 0, _, block @ ..] if metadata::exif_orientation(block).is_some() => {
                return Orientation::NoTransforms;
            }
            packet => xmp = xmp.or_else(|| metadata::xmp_orientation(packet)),
        }
    }
    metadata::orientation(xmp)
}

pub fn decode(bytes: &[u8], size: Size) -> Result<DynamicImage, Error> {
    let heif = Heif::open(bytes).ok_or_else(incomplete)?;
    // The container's description of the colours comes before the bitstream's.
    let described = heif
        .property(heif.primary, b"colr", b"nclx")
        .and_then(|fields| fields.get(4..7));
    let colours = described.map(|fields| {
        (
            u16::from_be_bytes([fields[0], fields[1]]),
            fields[2] >= 0x80,
        )
    });
    let mut image = assemble(&heif, heif.primary, size, colours)?;
    if let Some(item) = heif.alpha() {
        let premultiplied = heif.references(b"prem").contains(&(heif.primary, item));
        for (Rgba(pixel), &Rgba([alpha, ..])) in image
            .pixels_mut()
            .zip(assemble(&heif, item, size, None)?.pixels())
        {
            if premultiplied && alpha > 0 {
                *pixel =
                    pixel.map(|level| (f32::from(level) * 255.0 / f32::from(alpha)).round() as u8);
            }
            pixel[3] = alpha;
        }
    }
    Ok(image.into())
}

/// An item is one frame, or a grid of equal frames in reading order that may reach past its size.
fn assemble(
    heif: &Heif<'_>,
    item: usize,
    size: Size,
    colours: Option<(u16, bool)>,
) -> Result<RgbaImage, Error> {
    let mut cells: Vec<usize> = heif
        .references(b"dimg")
        .into_iter()
        .filter(|&(from, _)| from == item)
        .map(|(_, to)| to)
        .collect();
    if cells.is_empty() {
        cells.push(item);
    }
    let (width, height) = heif
        .size(cells[0])
        .filter(|&(width, height)| width > 0 && height > 0)
        .ok_or_else(incomplete)?;
    let columns = size.width.div_ceil(width);
    if cells.len() != columns * size.height.div_ceil(height)
        || cells.len() > MAX_GRID_CELLS
        || width.saturating_mul(height) > 4 * size.pixels().max(4096)
    {
        return Err(damaged("its grid does not cover it"));
    }
    let mut image = RgbaImage::new(size.width as u32, size.height as u32);
    for (index, cell) in cells.into_iter().enumerate() {
        let frame = Frame::decode(
            heif.data(cell).ok_or_else(incomplete)?,
            Size::new(width, height),
            colours,
        )?;
        let (left, top) = (index % columns * width, index / columns * height);
        let shown = Size::new(width.min(size.width - left), height.min(size.height - top));
        let mut target = image.sub_image(
            left as u32,
            top as u32,
            shown.width as u32,
            shown.height as u32,
        );
        for y in 0..shown.height {
            (0..shown.width).for_each(|x| target.put_pixel(x as u32, y as u32, frame.pixel(x, y)));
        }
    }
    Ok(image)
}

struct Plane {
    samples: re_rav1d::Plane,
    stride: usize,
    size: Size,
    /// Whether each axis has half as many samples as the picture has pixels.
    halved: [bool; 2],
    deep: bool,
}

impl Plane {
    fn sample(&self, x: usize, y: usize) -> f32 {
        let row = &self.samples[y * self.stride..];
        if self.deep {
            u16::from_ne_bytes([row[2 * x], row[2 * x + 1]]).into()
        } else {
            row[x].into()
        }
    }

    /// A halved axis is interpolated: three parts of the nearest sample and one of the next. As in libyuv, which
    /// viewers use, the last column is not.
    fn at(&self, x: usize, y: usize, is_last_column: bool) -> f32 {
        let taps = |position: usize, halved: bool, count: usize| match halved {
            false => [position; 2],
            true => [
                position / 2,
                if position.is_multiple_of(2) {
                    (position / 2).saturating_sub(1)
                } else {
                    (position / 2 + 1).min(count - 1)
                },
            ],
        };
        let (columns, rows) = (
            taps(x, self.halved[0], self.size.width),
            taps(y, self.halved[1], self.size.height),
        );
        let columns = if is_last_column {
            [columns[0]; 2]
        } else {
            columns
        };
        let [near, far] =
            rows.map(|y| 0.75 * self.sample(columns[0], y) + 0.25 * self.sample(columns[1], y));
        0.75 * near + 0.25 * far
    }
}

struct Frame {
    luma: Plane,
    chroma: Option<[Plane; 2]>,
    /// The shares of red and blue in luma, or `None` where the planes are green, blue and red themselves.
    shares: Option<(f32, f32)>,
    /// The sample of black, the span of luma, the sample of no colour, and the span of chroma.
    levels: [f32; 4],
}

impl Frame {
    fn decode(data: Vec<u8>, size: Size, colours: Option<(u16, bool)>) -> Result<Self, Error> {
        let mut settings = Settings::new();
        settings.set_n_threads(1);
        settings.set_max_frame_delay(1);
        settings.set_frame_size_limit(size.pixels().try_into().unwrap_or(u32::MAX));
        let mut decoder = Decoder::with_settings(&settings).map_err(damaged)?;
        if data.is_empty() {
            return Err(incomplete());
        }
        let sent = decoder.send_data(data, None, None, None);
        let picture = decoder
            .get_picture()
            .map_err(|error| damaged(sent.err().unwrap_or(error)))?;
        if Size::new(picture.width() as usize, picture.height() as usize) != size {
            return Err(damaged("its frame is not of the size that it declares"));
        }
        Self::new(&picture, size, colours)
    }

    fn new(picture: &Picture, size: Size, colours: Option<(u16, bool)>) -> Result<Self, Error> {
        let plane = |component, halved: [bool; 2]| {
            let size = Size::new(
                size.width.div_ceil(1 + usize::from(halved[0])),
                size.height.div_ceil(1 + usize::from(halved[1])),
            );
            Plane {
                samples: picture.plane(component),
                stride: picture.stride(component) as usize,
                size,
                halved,
                deep: picture.bit_depth() > 8,
            }
        };
        let halved = match picture.pixel_layout() {
            PixelLayout::I400 => None,
            PixelLayout::I420 => Some([true, true]),
            PixelLayout::I422 => Some([true, false]),
            PixelLayout::I444 => Some([false, false]),
        };
        // The numbers are those of ITU-T H.273. Unspecified is taken as BT.601.
        let (matrix, full_range) = colours.unwrap_or_else(|| {
            (
                picture.matrix_coefficients() as u16,
                picture.color_range() == YUVRange::Full,
            )
        });
        let shares = match matrix {
            _ if matrix == MatrixCoefficients::Identity as u16 => None,
            1 => Some((0.2126, 0.0722)),
            2 | 5 | 6 => Some((0.299, 0.114)),
            4 => Some((0.30, 0.11)),
            7 => Some((0.212, 0.087)),
            9 | 10 => Some((0.2627, 0.0593)),
            // Grey has no use for a matrix.
            _ if halved.is_none() => None,
            8 | 16 | 17 => return Err(unsupported("an AVIF in YCgCo colour")),
            _ => return Err(unsupported(format!("an AVIF with colour matrix {matrix}"))),
        };
        let (unit, top) = (
            (1 << (picture.bit_depth() - 8)) as f32,
            ((1 << picture.bit_depth()) - 1) as f32,
        );
        Ok(Self {
            luma: plane(PlanarImageComponent::Y, [false; 2]),
            chroma: halved.map(|halved| {
                [PlanarImageComponent::U, PlanarImageComponent::V]
                    .map(|component| plane(component, halved))
            }),
            levels: if full_range {
                [0.0, top, 128.0 * unit, top]
            } else {
                [16.0, 219.0, 128.0, 224.0].map(|level| level * unit)
            },
            shares,
        })
    }

    fn pixel(&self, x: usize, y: usize) -> Rgba<u8> {
        let [black, span, grey, chroma_span] = self.levels;
        let luma = (self.luma.sample(x, y) - black) / span;
        let [red, green, blue] = match (
            self.chroma.as_ref().map(|planes| {
                planes
                    .each_ref()
                    .map(|plane| plane.at(x, y, x + 1 == self.luma.size.width))
            }),
            self.shares,
        ) {
            (None, _) => [luma; 3],
            (Some([blue, red]), None) => [(red - black) / span, luma, (blue - black) / span],
            (Some([blue, red]), Some((red_share, blue_share))) => {
                let [red, blue] = [(red, red_share), (blue, blue_share)].map(|(sample, share)| {
                    luma + 2.0 * (1.0 - share) * (sample - grey) / chroma_span
                });
                [
                    red,
                    (luma - red_share * red - blue_share * blue) / (1.0 - red_share - blue_share),
                    blue,
                ]
            }
        };
        Rgba([red, green, blue, 1.0].map(|level| (level * 255.0 + 0.5) as u8))
    }
}
