//! Pictures sent as text: data URLs and bare base64.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use percent_encoding::percent_decode_str;

use crate::error::Error;
use crate::rgb::Rgb;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns the bytes of a data URL or of bare base64, which may be wrapped, unpadded, URL-safe or
/// percent-encoded. The declared media type is often wrong, and is not read.
pub fn decode_inline(text: &str) -> Result<Vec<u8>, Error> {
    let text = text.trim();
    let start = text.get(..5).unwrap_or_default();
    if !start.eq_ignore_ascii_case("data:") {
        return decode_base64(text);
    }
    let (label, payload) = text.split_once(',').ok_or(Error::NotBase64)?;
    let says_base64 = label
        .split(';')
        .any(|parameter| parameter.trim().eq_ignore_ascii_case("base64"));
    // Without that word, RFC 2397 makes the payload the bytes themselves. But senders forget it,
    // and no picture file is valid base64.
    match decode_base64(payload) {
        Err(_) if !says_base64 => Ok(percent_decode_str(payload).collect()),
        decoded => decoded,
    }
}

fn decode_base64(text: &str) -> Result<Vec<u8>, Error> {
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let digits: Vec<u8> = percent_decode_str(text)
        .filter(|byte| !byte.is_ascii_whitespace())
        .map(standard)
        .collect();
    BASE64.decode(digits).map_err(|_| Error::NotBase64)
}

impl Rgb {
    /// Returns a data URL that holds these pixels as a PNG file.
    pub fn to_data_url(&self) -> String {
        let width = self.size().width as u32;
        let height = self.size().height as u32;
        let mut file = Vec::new();
        PngEncoder::new(&mut file)
            .write_image(self.values(), width, height, ExtendedColorType::Rgb8)
            .expect("the values fit the size, and memory takes every write");
        format!("data:image/png;base64,{}", STANDARD.encode(file))
    }
}
