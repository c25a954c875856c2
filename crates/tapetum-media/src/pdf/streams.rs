//! Decodes a PDF's streams strictly. The renderer draws what it can of a damaged one, and is silent.

use std::borrow::Cow;

use flate2::{Decompress, FlushDecompress, Status};
use hayro::hayro_syntax::Filter;
use hayro::hayro_syntax::object::{Name, Object, Stream};

use crate::decode;

/// Writers get the last bytes of compressed data wrong in many harmless ways.
const SLOPPY_END_BYTES: u64 = 8;

/// The parser skips a filter that it does not know, and takes its input for the data.
fn has_known_filters(stream: &Stream<'_>) -> bool {
    let declared = match stream.dict().get::<Object<'_>>("Filter") {
        Some(Object::Name(_)) => 1,
        Some(Object::Array(names)) => names.raw_iter().count(),
        _ => 0,
    };
    stream.filters().len() >= declared
}

/// Whether zlib data is free of faults before its last bytes. As in viewers, its header and its
/// checksum do not count.
fn inflates(zlib: &[u8]) -> bool {
    let deflated = zlib.get(2..).unwrap_or_default();
    let mut inflater = Decompress::new(false);
    let mut scratch = vec![0; 1 << 16];
    loop {
        let rest = &deflated[inflater.total_in() as usize..];
        match inflater.decompress(rest, &mut scratch, FlushDecompress::None) {
            Ok(Status::Ok) => {}
            Ok(Status::StreamEnd | Status::BufError) => return true,
            Err(_) => return inflater.total_in() + SLOPPY_END_BYTES >= deflated.len() as u64,
        }
    }
}

/// Gives the instructions of a page or a form, unless they are damaged.
pub fn instructions<'a>(stream: &Stream<'a>) -> Option<Cow<'a, [u8]>> {
    let is_deflated = stream.filters().first() == Some(&Filter::FlateDecode);
    if !has_known_filters(stream) || is_deflated && !inflates(&stream.raw_data()) {
        return None;
    }
    stream.decoded_data().ok()
}

/// Whether an image has all its rows. The renderer itself reports one that it cannot decode at all.
pub fn is_whole_image(stream: &Stream<'_>) -> bool {
    let dict = stream.dict();
    let number = |key| dict.get::<u32>(key).map(u64::from);
    let (Some(width), Some(height)) = (number("Width"), number("Height")) else {
        return false;
    };
    match stream.filters().as_slice() {
        _ if !has_known_filters(stream) => false,
        [Filter::DctDecode | Filter::JpxDecode] => decode::is_whole_jpeg(&stream.raw_data()),
        [
            ..,
            Filter::DctDecode | Filter::JpxDecode | Filter::Jbig2Decode | Filter::CcittFaxDecode,
        ] => true,
        _ => {
            // Any other colour space has one channel at least.
            let channels = match dict.get::<Name<'_>>("ColorSpace").as_deref() {
                Some(b"DeviceRGB") => 3,
                Some(b"DeviceCMYK") => 4,
                _ => 1,
            };
            let bits = number("BitsPerComponent").unwrap_or(1).min(16);
            let row_bytes = (width * channels * bits).div_ceil(8);
            // Some writers drop a part of the last row.
            let least_bytes = row_bytes.saturating_mul(height.saturating_sub(1));
            stream
                .decoded_data()
                .is_ok_and(|samples| samples.len() as u64 >= least_bytes)
        }
    }
}
