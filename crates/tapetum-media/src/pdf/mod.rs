//! An open PDF, as the parent process sees it. Everything else in this folder runs in a child.

mod annotations;
mod audit;
mod fonts;
mod job;
mod machine_fonts;
mod open;
mod overlay;
mod render;
mod streams;
mod text;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use serde::de::IgnoredAny;

pub use self::job::JOB;
use self::job::Request;
use self::open::Extent;
use crate::child::{Child, FileKey, Lane, Limits};
use crate::error::Error;
use crate::rgb::Rgb;
use crate::size::Size;

pub const DEFAULT_DPI: f32 = 144.0;
/// No model looks at more pixels than this, so only a resolution that was asked for may give more.
const USUAL_MAX_PIXELS: u64 = 4096 * 4096;
/// The renderer counts pixels in 16 bits, and rounds sides up to whole tiles.
const MAX_SIDE: f64 = 32_768.0;
/// Viewers look this far for the header, since mail and web programs may put lines before it.
const MAX_HEADER_OFFSET: usize = 1024;
/// The CPU time for opening a file, and for rendering one page.
const SECONDS: u64 = 10;
/// A page of more than the usual pixels gets a further second for each so many of them.
const PIXELS_A_SECOND: u64 = 4_000_000;
/// The renderer holds a page as RGBA, and may hold an image of the same size.
const BYTES_A_PIXEL: u64 = 8;
/// The text layer only saves time, so it is not worth waiting for.
const TEXT_PATIENCE: Duration = Duration::from_millis(500);
/// After this many pages whose text could not be had in time, a file is asked for no more.
const MAX_TEXT_FAILURES: usize = 3;

pub fn has_header(start: &[u8]) -> bool {
    let mut windows = start.windows(5).take(MAX_HEADER_OFFSET);
    let Some(offset) = windows.position(|word| word == b"%PDF-") else {
        return false;
    };
    // A text may mention the header, but no object follows it then.
    let mut following = start[offset..].windows(4).take(MAX_HEADER_OFFSET);
    offset == 0 || following.any(|word| word == b" obj")
}

pub struct Pdf {
    bytes: Vec<u8>,
    key: FileKey,
    extents: Vec<Extent>,
    text_failures: AtomicUsize,
}

impl Pdf {
    pub fn open(bytes: Vec<u8>) -> Result<Self, Error> {
        let mut pdf = Self {
            bytes,
            key: FileKey::new(),
            extents: Vec::new(),
            text_failures: AtomicUsize::new(0),
        };
        let mut child = pdf.child(Lane::Inspecting, 0, Duration::MAX)?;
        child.send(&Request::Extents, &[])?;
        pdf.extents = child.receive()?.0;
        child.keep_for(&pdf.key);
        Ok(pdf)
    }

    /// Gives a child that has the file open, and room for a page of `pixels` pixels.
    fn child(&self, lane: Lane, pixels: u64, patience: Duration) -> Result<Child, Error> {
        // Pages of usual sizes have the same limits, so one child can render them all.
        let counted_pixels = if pixels > USUAL_MAX_PIXELS { pixels } else { 0 };
        let limits = Limits {
            seconds: SECONDS + counted_pixels / PIXELS_A_SECOND,
            bytes: lane.bytes() + self.bytes.len() as u64 + counted_pixels * BYTES_A_PIXEL,
        };
        let mut child = Child::for_file(&self.key, &JOB, lane, limits, patience)?;
        if child.is_new() {
            child.send(&(), &self.bytes)?;
            child.receive::<IgnoredAny>()?;
        }
        Ok(child)
    }

    pub fn page_count(&self) -> usize {
        self.extents.len()
    }

    /// A page that is too large is scaled down, unless its resolution was asked for.
    pub fn page_size(
        &self,
        number: usize,
        dpi: Option<f32>,
        max_pixels: u64,
    ) -> Result<Size, Error> {
        let inches = self.extents[number - 1];
        let width = inches.width * f64::from(dpi.unwrap_or(DEFAULT_DPI));
        let height = inches.height * f64::from(dpi.unwrap_or(DEFAULT_DPI));
        let limit = match dpi {
            Some(_) => max_pixels,
            None => max_pixels.min(USUAL_MAX_PIXELS),
        };
        // As in PDFium, a part of a pixel counts as a whole one. A rounding error does not.
        let [whole_width, whole_height] = [width, height].map(|side| (side - 0.01).ceil().max(1.0));
        if whole_width * whole_height <= limit as f64 && whole_width.max(whole_height) <= MAX_SIDE {
            return Ok(Size::new(whole_width as usize, whole_height as usize));
        }
        let longest_side = MAX_SIDE.min(limit as f64);
        let scale = (limit as f64 / (whole_width * whole_height))
            .sqrt()
            .min(longest_side / whole_width.max(whole_height));
        if let Some(dpi) = dpi {
            let most_dpi = (f64::from(dpi) * scale) as u32;
            return Err(Error::DpiTooHigh { dpi, most_dpi });
        }
        let [width, height] = [width, height].map(|side| ((side * scale) as usize).max(1));
        Ok(Size::new(width, height))
    }

    pub fn render(&self, number: usize, size: Size) -> Result<Rgb, Error> {
        let mut child = self.child(Lane::Decoding, size.pixels() as u64, Duration::MAX)?;
        child.send(&Request::Pixels { number, size }, &[])?;
        let (outcome, values): (Result<(), Error>, _) = child.receive()?;
        // A page that was refused in good order leaves its child fit for the next.
        child.keep_for(&self.key);
        outcome?;
        Rgb::from_child(size, values)
    }

    /// Gives a page's own text, if it has some and it can be had quickly.
    pub fn text(&self, number: usize) -> Option<String> {
        if self.text_failures.load(Relaxed) >= MAX_TEXT_FAILURES {
            return None;
        }
        let Ok(text) = self.read_text(number) else {
            self.text_failures.fetch_add(1, Relaxed);
            return None;
        };
        (!text.is_empty()).then_some(text)
    }

    fn read_text(&self, number: usize) -> Result<String, Error> {
        let mut child = self.child(Lane::Inspecting, 0, TEXT_PATIENCE)?;
        child.send(&Request::Text { number }, &[])?;
        let (text, _) = child.receive()?;
        child.keep_for(&self.key);
        Ok(text)
    }
}
