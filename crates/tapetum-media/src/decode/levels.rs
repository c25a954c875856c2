//! Converts samples of any depth, with or without alpha, to 8-bit RGB on white.

use image::{DynamicImage, RgbImage};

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

pub fn flatten(image: DynamicImage) -> RgbImage {
    let color = image.color();
    let is_deep = color.bytes_per_pixel() > color.channel_count();
    if !is_deep && !color.has_alpha() {
        return image.into_rgb8();
    }
    let width = image.width();
    let height = image.height();
    let mut values = Vec::with_capacity(width as usize * height as usize * 3);
    if is_deep {
        flatten_deep(&image, &mut values);
    } else {
        for &[red, green, blue, alpha] in image.into_rgba8().as_chunks().0 {
            values.extend(on_white([red, green, blue], alpha));
        }
    }
    RgbImage::from_raw(width, height, values).expect("each pixel gave three values")
}

fn flatten_deep(image: &DynamicImage, values: &mut Vec<u8>) {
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
            values.extend(on_white(colour, (alpha >> 8) as u8));
        }
    }
}

/// Rounds to nearest, which gives the values of Pillow's `alpha_composite`.
pub fn on_white(colour: [u8; 3], alpha: u8) -> [u8; 3] {
    let alpha = u32::from(alpha);
    colour.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
}
