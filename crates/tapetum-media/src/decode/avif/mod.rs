//! Reads an AVIF file's primary picture from its AV1 frames, with its alpha and its orientation.

mod frame;
mod heif;

use image::metadata::Orientation;
use image::{DynamicImage, Rgba, RgbaImage};

use self::frame::Frame;
use self::heif::{Heif, Reference};
use super::failure::{damaged, unsupported};
use super::header::Header;
use super::metadata;
use crate::bitstream::colour::ColourDescription;
use crate::error::Error;
use crate::size::Size;

/// Phones cut a photo into a few dozen cells.
const MAX_GRID_CELLS: usize = 1024;
/// A picture has at most EXIF and XMP, so no more blocks of metadata than this are read.
const MAX_METADATA_ITEMS: usize = 4;

fn incomplete() -> Error {
    damaged("its AVIF boxes are incomplete")
}

/// Whether the file's first box names one of AVIF's brands.
pub fn is_avif(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(64)];
    let [_, _, _, _, b'f', b't', b'y', b'p', brands @ ..] = start else {
        return false;
    };
    brands
        .chunks(4)
        .any(|brand| brand == b"avif" || brand == b"avis")
}

pub fn header(bytes: &[u8]) -> Result<Header, Error> {
    if heif::is_bare_sequence(bytes) {
        return Err(unsupported("an AVIF sequence without a still picture"));
    }
    let heif = Heif::open(bytes).ok_or_else(incomplete)?;
    let stored = heif.size(heif.primary).ok_or_else(incomplete)?;
    let orientation = match container_orientation(&heif) {
        Orientation::NoTransforms => xmp_orientation(&heif),
        turned => turned,
    };
    Ok(Header {
        stored,
        resolution: None,
        orientation,
    })
}

/// The container turns the picture anticlockwise, and then may mirror it.
fn container_orientation(heif: &Heif<'_>) -> Orientation {
    const BY_QUARTER_TURNS: [Orientation; 4] = [
        Orientation::NoTransforms,
        Orientation::Rotate270,
        Orientation::Rotate180,
        Orientation::Rotate90,
    ];
    const MIRRORED_BY_QUARTER_TURNS: [Orientation; 4] = [
        Orientation::FlipHorizontal,
        Orientation::Rotate270FlipH,
        Orientation::FlipVertical,
        Orientation::Rotate90FlipH,
    ];
    let first_byte = |kind: &[u8]| heif.property(heif.primary, kind, &[])?.first().copied();
    let turns = usize::from(first_byte(b"irot").unwrap_or(0));
    match first_byte(b"imir") {
        None => BY_QUARTER_TURNS[turns % 4],
        // Mirroring top to bottom is half a turn more, and then mirroring left to right.
        Some(axis) if axis & 1 == 0 => MIRRORED_BY_QUARTER_TURNS[(turns + 2) % 4],
        Some(_) => MIRRORED_BY_QUARTER_TURNS[turns % 4],
    }
}

/// AVIF's specification says that EXIF's orientation is not applied. Pillow applies XMP's, if EXIF
/// has none.
fn xmp_orientation(heif: &Heif<'_>) -> Orientation {
    let mut items = heif.referring_to_primary(b"cdsc");
    items.truncate(MAX_METADATA_ITEMS);
    let mut xmp = None;
    for data in items.into_iter().filter_map(|item| heif.data(item)) {
        // An EXIF block starts with the offset of its header.
        if let [0, 0, 0, _, block @ ..] = data.as_slice()
            && metadata::exif_orientation(block).is_some()
        {
            return Orientation::NoTransforms;
        }
        xmp = xmp.or_else(|| metadata::xmp_orientation(&data));
    }
    metadata::orientation(xmp)
}

/// Returns the pixels as they are stored, which have the given `size`.
pub fn decode(bytes: &[u8], size: Size) -> Result<DynamicImage, Error> {
    let heif = Heif::open(bytes).ok_or_else(incomplete)?;
    let mut image = assemble(&heif, heif.primary, size, container_colours(&heif))?;
    if let Some(alpha_item) = heif.alpha() {
        let is_premultiplied = heif.references(b"prem").contains(&Reference {
            from: heif.primary,
            to: alpha_item,
        });
        let alphas = assemble(&heif, alpha_item, size, None)?;
        add_alpha(&mut image, &alphas, is_premultiplied);
    }
    Ok(image.into())
}

fn container_colours(heif: &Heif<'_>) -> Option<ColourDescription> {
    // The primaries and the transfer function come first, in two bytes each.
    let fields = heif.property(heif.primary, b"colr", b"nclx")?;
    let &[_, _, _, _, matrix_high, matrix_low, flags, ..] = fields else {
        return None;
    };
    Some(ColourDescription {
        matrix: u16::from_be_bytes([matrix_high, matrix_low]),
        is_full_range: flags & 0x80 != 0,
    })
}

/// `alphas` is a grey picture of the same size.
fn add_alpha(image: &mut RgbaImage, alphas: &RgbaImage, is_premultiplied: bool) {
    for (Rgba(pixel), &Rgba([alpha, ..])) in image.pixels_mut().zip(alphas.pixels()) {
        if is_premultiplied && alpha > 0 {
            *pixel = pixel.map(|level| (f32::from(level) * 255.0 / f32::from(alpha)).round() as u8);
        }
        pixel[3] = alpha;
    }
}

/// Lists the items that hold an item's frames: the cells of its grid, or else the item itself.
fn cells_of(heif: &Heif<'_>, item: usize) -> Vec<usize> {
    let mut cells = Vec::new();
    for reference in heif.references(b"dimg") {
        if reference.from == item {
            cells.push(reference.to);
        }
    }
    if cells.is_empty() {
        cells.push(item);
    }
    cells
}

/// An item is one frame, or a grid of equal frames in reading order that may reach past its size.
fn assemble(
    heif: &Heif<'_>,
    item: usize,
    size: Size,
    colours: Option<ColourDescription>,
) -> Result<RgbaImage, Error> {
    let cells = cells_of(heif, item);
    let cell_size = heif.size(cells[0]).ok_or_else(incomplete)?;
    if cell_size.width == 0 || cell_size.height == 0 {
        return Err(incomplete());
    }
    let columns = size.width.div_ceil(cell_size.width);
    let rows = size.height.div_ceil(cell_size.height);
    // Only the picture's own size has been checked against the limits, so a cell may not be much
    // larger.
    let max_cell_pixels = 4 * size.pixels().max(64 * 64);
    if cells.len() != columns * rows
        || cells.len() > MAX_GRID_CELLS
        || cell_size.width.saturating_mul(cell_size.height) > max_cell_pixels
    {
        return Err(damaged("its grid does not cover it"));
    }

    let mut image = RgbaImage::new(size.width as u32, size.height as u32);
    for (index, cell) in cells.into_iter().enumerate() {
        let data = heif.data(cell).filter(|data| !data.is_empty());
        let frame = Frame::decode(data.ok_or_else(incomplete)?, cell_size, colours)?;
        let left = index % columns * cell_size.width;
        let top = index / columns * cell_size.height;
        for y in top..size.height.min(top + cell_size.height) {
            for x in left..size.width.min(left + cell_size.width) {
                image.put_pixel(x as u32, y as u32, frame.pixel(x - left, y - top));
            }
        }
    }
    Ok(image)
}
