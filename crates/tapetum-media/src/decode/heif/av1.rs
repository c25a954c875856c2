//! Decodes the AV1 frame of an AVIF's item.

use re_rav1d::pixel::YUVRange;
use re_rav1d::{Decoder, Picture, PixelLayout, PlanarImageComponent, Settings};

use super::frame::{Frame, Plane, Samples, Subsampling, Upsampling};
use crate::bitstream::colour::ColourDescription;
use crate::decode::failure::damaged;
use crate::error::Error;
use crate::size::Size;

/// `size` is what the file declares.
pub fn decode(data: Vec<u8>, size: Size) -> Result<Frame, Error> {
    let picture = decode_picture(data, size)?;
    let layout = picture.pixel_layout();
    let chroma = [PlanarImageComponent::U, PlanarImageComponent::V];
    Ok(Frame {
        size: Size::new(picture.width() as usize, picture.height() as usize),
        luma: plane(&picture, PlanarImageComponent::Y),
        chroma: (layout != PixelLayout::I400).then(|| chroma.map(|one| plane(&picture, one))),
        subsampling: Subsampling {
            across: layout != PixelLayout::I444,
            down: layout == PixelLayout::I420,
        },
        // This is what libyuv does, which Pillow and browsers use.
        upsampling: Upsampling::Bilinear,
        bit_depth: picture.bit_depth(),
        colours: ColourDescription {
            matrix: picture.matrix_coefficients() as u16,
            is_full_range: picture.color_range() == YUVRange::Full,
        },
    })
}

fn plane(picture: &Picture, component: PlanarImageComponent) -> Plane {
    let bytes = picture.plane(component);
    let stride = picture.stride(component) as usize;
    if picture.bit_depth() > 8 {
        Plane {
            samples: Samples::BytePairs(bytes),
            stride: stride / 2,
        }
    } else {
        Plane {
            samples: Samples::Bytes(bytes),
            stride,
        }
    }
}

fn decode_picture(data: Vec<u8>, size: Size) -> Result<Picture, Error> {
    let mut settings = Settings::new();
    settings.set_n_threads(1);
    settings.set_max_frame_delay(1);
    settings.set_frame_size_limit(size.pixels().try_into().unwrap_or(u32::MAX));
    let mut decoder = Decoder::with_settings(&settings).map_err(damaged)?;
    // An error in sending counts only if no picture comes out, and is then the better explanation.
    let sent = decoder.send_data(data, None, None, None);
    decoder
        .get_picture()
        .map_err(|error| damaged(sent.err().unwrap_or(error)))
}
