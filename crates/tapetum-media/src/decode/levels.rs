//! Converts samples of any depth, with or without alpha, to 8-bit RGB on a background.

use image::{DynamicImage, RgbImage};

pub const WHITE: [u8; 3] = [u8::MAX; 3];

/// How far 16-bit samples are shifted to leave 8 bits. Scanners, microscopes and X-ray machines
/// store 8, 10 or 12 bits in 16 without scaling them, and the high byte of those is nearly black.
pub fn shift_for(largest_sample: u16) -> u32 {
    match largest_sample {
        0..0x100 => 0,
        0x100..0x400 => 2,
        0x400..0x1000 => 4,
        _ => 8,
    }
}

pub fn is_wholly_transparent(image: &DynamicImage) -> bool {
    image
        .as_rgba8()
        .is_some_and(|image| image.pixels().all(|pixel| pixel[3] == 0))
}

pub fn flatten(image: DynamicImage, background: [u8; 3]) -> RgbImage {
    let color = image.color();
    let is_deep = color.bytes_per_pixel() > color.channel_count();
    if !is_deep && !color.has_alpha() {
        return image.into_rgb8();
    }
    let width = image.width();
    let height = image.height();
    let mut values = Vec::with_capacity(width as usize * height as usize * 3);
    if is_deep {
        flatten_deep(&image, background, &mut values);
    } else {
        for &[red, green, blue, alpha] in image.into_rgba8().as_chunks().0 {
            values.extend(blend([red, green, blue], alpha, background));
        }
    }
    RgbImage::from_raw(width, height, values).expect("each pixel gave three values")
}

fn flatten_deep(image: &DynamicImage, background: [u8; 3], values: &mut Vec<u8>) {
    let largest_grey = match image {
        DynamicImage::ImageLuma16(grey) => grey.iter().copied().max(),
        DynamicImage::ImageLumaA16(grey) => grey.pixels().map(|pixel| pixel[0]).max(),
        _ => None,
    };
    // In a colour picture, Pillow keeps the high byte.
    let shift = shift_for(largest_grey.unwrap_or(u16::MAX));
    // The picture is converted row by row, so that there is no second deep copy of it.
    for y in 0..image.height() {
        let row = image.crop_imm(0, y, image.width(), 1).into_rgba16();
        for &[red, green, blue, alpha] in row.as_chunks().0 {
            let colour = [red, green, blue].map(|value| (value >> shift) as u8);
            values.extend(blend(colour, (alpha >> 8) as u8, background));
        }
    }
}

/// Rounds to nearest, which gives the values of Pillow's `alpha_composite`.
pub fn blend(colour: [u8; 3], alpha: u8, background: [u8; 3]) -> [u8; 3] {
    std::array::from_fn(|channel| {
        let front = u32::from(colour[channel]) * u32::from(alpha);
        let back = u32::from(background[channel]) * u32::from(!alpha);
        ((front + back + 127) / 255) as u8
    })
}

pub fn from_cmyk([cyan, magenta, yellow, black]: [u8; 4]) -> [u8; 3] {
    [cyan, magenta, yellow].map(|ink| ((u32::from(!ink) * u32::from(!black) + 127) / 255) as u8)
}
