//! Reads the primary picture of an AVIF or HEIC file from its frames, with its alpha and its
//! orientation. Both are HEIF files, which differ in their codec.

mod av1;
mod frame;
mod geometry;
mod h265;
mod items;

use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{DynamicImage, Rgba, RgbaImage};

use self::frame::Frame;
use self::geometry::{Geometry, Window};
use self::items::{Heif, Reference};
use super::failure::{damaged, unsupported};
use super::header::Header;
use super::metadata;
use crate::bitstream::colour::ColourDescription;
use crate::error::{Error, MAX_SIDE};

/// Phones cut a photo into a few dozen cells.
const MAX_GRID_CELLS: usize = 1024;
/// A picture has at most EXIF and XMP, so no more blocks of metadata than this are read.
const MAX_METADATA_ITEMS: usize = 4;

fn incomplete() -> Error {
    damaged("its HEIF boxes are incomplete")
}

pub fn header(bytes: &[u8]) -> Result<Header, Error> {
    if items::is_bare_sequence(bytes) {
        return Err(unsupported(
            "an AVIF or HEIC sequence without a still picture",
        ));
    }
    let heif = Heif::open(bytes).ok_or_else(incomplete)?;
    let geometry = geometry(&heif)?;
    Ok(Header {
        stored: geometry.window.size,
        resolution: None,
        orientation: geometry.orientation,
    })
}

/// This follows Pillow, which crops only a HEIC, and reads XMP only in an AVIF.
fn geometry(heif: &Heif<'_>) -> Result<Geometry, Error> {
    let first_cell = cells_of(heif, heif.primary)[0];
    let is_heic = heif.property(first_cell, b"hvcC", &[]).is_some();
    let geometry = Geometry::read(heif, is_heic);
    let mut geometry = geometry.ok_or_else(|| damaged("its size or its crop is not sound"))?;
    if !is_heic && geometry.orientation == Orientation::NoTransforms {
        geometry.orientation = xmp_orientation(heif);
    }
    Ok(geometry)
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

/// Returns the pixels that the file's crop leaves, not yet upright.
pub fn decode(bytes: &[u8]) -> Result<DynamicImage, Error> {
    let heif = Heif::open(bytes).ok_or_else(incomplete)?;
    let Window { left, top, size } = geometry(&heif)?.window;
    let mut image = assemble(&heif, heif.primary, Role::Colour)?;
    if let Some(alpha_item) = heif.alpha() {
        let is_premultiplied = heif.references(b"prem").contains(&Reference {
            from: heif.primary,
            to: alpha_item,
        });
        let mut alphas = assemble(&heif, alpha_item, Role::Alpha)?;
        if alphas.dimensions() != image.dimensions() {
            alphas = imageops::resize(&alphas, image.width(), image.height(), FilterType::Nearest);
        }
        add_alpha(&mut image, &alphas, is_premultiplied);
    }
    let [left, top, width, height] = [left, top, size.width, size.height].map(|side| side as u32);
    if image.dimensions() != (width, height) {
        image = imageops::crop_imm(&image, left, top, width, height).to_image();
    }
    Ok(image.into())
}

/// What an item's frames hold.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Colour,
    Alpha,
}

fn container_colours(heif: &Heif<'_>, item: usize) -> Option<ColourDescription> {
    let properties = heif.properties(item)?.into_iter();
    properties
        .filter(|property| property.kind == b"colr")
        .find_map(|property| ColourDescription::from_colr(property.contents))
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
fn assemble(heif: &Heif<'_>, item: usize, role: Role) -> Result<RgbaImage, Error> {
    let size = heif.size(item).ok_or_else(incomplete)?;
    if size.width.max(size.height) > MAX_SIDE {
        return Err(Error::TooLong(size));
    }
    let cells = cells_of(heif, item);
    let cell_size = heif.size(cells[0]).ok_or_else(incomplete)?;
    if cell_size.width == 0 || cell_size.height == 0 {
        return Err(incomplete());
    }
    let columns = size.width.div_ceil(cell_size.width);
    let rows = size.height.div_ceil(cell_size.height);
    // The limits of time and memory follow the picture's size, so a cell may not be much larger.
    let max_cell_pixels = 4 * size.pixels().max(512 * 512);
    if cells.len() != columns * rows
        || cells.len() > MAX_GRID_CELLS
        || cell_size.width.saturating_mul(cell_size.height) > max_cell_pixels
    {
        return Err(damaged("its grid does not cover it"));
    }

    let mut image = RgbaImage::new(size.width as u32, size.height as u32);
    for (index, cell) in cells.into_iter().enumerate() {
        let mut frame = decode_cell(heif, cell, role)?;
        // The file overrules the bitstream. An iPhone's photos leave their colours to the bitstream.
        if role == Role::Colour {
            let stated = container_colours(heif, item).or_else(|| container_colours(heif, cell));
            frame.colours = stated.unwrap_or(frame.colours);
        }
        if frame.size.width < cell_size.width || frame.size.height < cell_size.height {
            return Err(damaged("its frame is not of the size that it declares"));
        }
        let pixel = frame.pixels()?;
        let left = index % columns * cell_size.width;
        let top = index / columns * cell_size.height;
        for y in top..size.height.min(top + cell_size.height) {
            for x in left..size.width.min(left + cell_size.width) {
                image.put_pixel(x as u32, y as u32, pixel(x - left, y - top));
            }
        }
    }
    Ok(image)
}

fn decode_cell(heif: &Heif<'_>, cell: usize, role: Role) -> Result<Frame, Error> {
    let data = heif.data(cell).filter(|data| !data.is_empty());
    let data = data.ok_or_else(incomplete)?;
    if heif.property(cell, b"av1C", &[]).is_some() {
        return av1::decode(data, heif.size(cell).ok_or_else(incomplete)?);
    }
    let Some(record) = heif.property(cell, b"hvcC", &[]) else {
        return Err(unsupported(
            "a HEIF file in a codec other than H.265 and AV1",
        ));
    };
    let mut frame = h265::decode(record, &data)?;
    // libheif takes the luma of alpha as it is, whatever the bitstream says.
    if role == Role::Alpha {
        frame.chroma = None;
        frame.colours.is_full_range = true;
    }
    Ok(frame)
}
