//! Decoding takes no more memory than is planned for it. The allocator counts for the process, so
//! one test decodes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Cursor;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use image::codecs::png::PngEncoder;
use image::{ColorType, DynamicImage, ImageEncoder, ImageFormat};
use tapetum_media::{Error, Picture};

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: each call is passed on to the system's allocator as it is.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(
            HELD.fetch_add(layout.size(), Relaxed) + layout.size(),
            Relaxed,
        );
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const SIDE: u32 = 2000;
/// Rows, tables and a decompressor's window, which do not grow with the area.
const SLACK_BYTES: u64 = 1 << 20;
/// One EXIF entry: orientation 6.
const QUARTER_TURN: &[u8] = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";

fn turned_png(color: ColorType) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    encoder.set_exif_metadata(QUARTER_TURN.to_vec()).unwrap();
    encoder
        .write_image(
            DynamicImage::new(SIDE, SIDE, color).as_bytes(),
            SIDE,
            SIDE,
            color.into(),
        )
        .unwrap();
    file
}

fn tiff(color: ColorType) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    DynamicImage::new(SIDE, SIDE, color)
        .write_to(&mut file, ImageFormat::Tiff)
        .unwrap();
    file.into_inner()
}

/// How many pixels of this kind are let in by default, found by declaring more.
fn tiff_limit(color: ColorType) -> u64 {
    let mut file = Cursor::new(Vec::new());
    let mut encoder = tiff::encoder::TiffEncoder::new(&mut file).unwrap();
    let mut tags = encoder.image_directory().unwrap();
    let each = |value: u16| vec![value; color.channel_count().into()];
    let bits = color.bits_per_pixel() / u16::from(color.channel_count());
    for (tag, values) in [
        (256, vec![13_400]),
        (257, vec![13_400]),
        (258, each(bits)),
        (262, vec![2]),
        (273, vec![8]),
        (277, vec![color.channel_count().into()]),
        (279, vec![1]),
        (339, each(if bits == 32 { 3 } else { 1 })),
    ] {
        tags.write_tag(tiff::tags::Tag::from_u16_exhaustive(tag), &values[..])
            .unwrap();
    }
    if color.has_alpha() {
        tags.write_tag(tiff::tags::Tag::ExtraSamples, 2_u16)
            .unwrap();
    }
    tags.finish().unwrap();
    match Picture::new(file.into_inner(), Picture::DEFAULT_MAX_PIXELS) {
        Err(Error::TooCostly { limit, .. }) => limit,
        other => other.map(|_| Picture::DEFAULT_MAX_PIXELS).unwrap(),
    }
}

#[test]
fn the_largest_picture_of_each_kind_that_is_let_in_fits_the_plan() {
    use ColorType::{L16, La8, La16, Rgb8, Rgb16, Rgb32F, Rgba8, Rgba16, Rgba32F};
    let pngs = [La8, Rgb8, Rgba8, L16, La16, Rgb16, Rgba16]
        .map(|color| (color, turned_png(color), Picture::DEFAULT_MAX_PIXELS));
    let tiffs = [Rgba8, Rgb16, Rgba16, Rgb32F, Rgba32F]
        .into_iter()
        .map(|color| (color, tiff(color), tiff_limit(color)));
    for (color, file, most_pixels) in pngs.into_iter().chain(tiffs) {
        let picture = Picture::new(file, u64::MAX).unwrap();
        let before = HELD.load(Relaxed);
        PEAK.store(before, Relaxed);
        let pixels = picture.decode().unwrap().size().pixels() as u64;
        let taken = (PEAK.load(Relaxed) - before) as u64 - SLACK_BYTES;
        let planned = Picture::most_bytes(Picture::DEFAULT_MAX_PIXELS);
        assert!(
            taken * most_pixels / pixels <= planned,
            "{color:?} takes {taken} bytes for {pixels} pixels"
        );
    }
}
