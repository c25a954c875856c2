//! Parses a PDF, and refuses one that the parser would show only in part.

use std::sync::Arc;

use hayro::hayro_syntax::object::Dict;
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{LoadPdfError, Pdf};
use serde::{Deserialize, Serialize};

use crate::error::{Error, MAX_PAGES};

const POINTS_AN_INCH: f64 = 72.0;
/// Acrobat's own limit on `UserUnit`.
const MAX_USER_UNIT: f64 = 75_000.0;

/// The size in inches at which a viewer shows a page: cropped, rotated, and in its own unit.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub width: f64,
    pub height: f64,
}

pub fn extent(page: &Page<'_>) -> Extent {
    let unit = page.raw().get::<f64>("UserUnit");
    let unit = unit.filter(|&unit| unit > 0.0 && unit <= MAX_USER_UNIT);
    let inches = |side: f32| f64::from(side.min(f32::MAX)) * unit.unwrap_or(1.0) / POINTS_AN_INCH;
    let (width, height) = page.render_dimensions();
    Extent {
        width: inches(width),
        height: inches(height),
    }
}

pub fn parse(bytes: &Arc<Vec<u8>>) -> Result<Pdf, Error> {
    if !has_end(bytes) {
        return Err(Error::Damaged("the PDF has no end".into()));
    }
    let pdf = Pdf::new(bytes.clone()).map_err(|error| match error {
        LoadPdfError::Decryption(_) => Error::Encrypted,
        // The parser does not say why it fails on a file whose table it has had to rebuild.
        LoadPdfError::Invalid if contains(bytes, b"/Encrypt") => Error::Encrypted,
        LoadPdfError::Invalid => Error::Damaged("the PDF's structure cannot be read".into()),
    })?;
    check_pages(&pdf)?;
    Ok(pdf)
}

fn contains(bytes: &[u8], word: &[u8]) -> bool {
    bytes.windows(word.len()).any(|window| window == word)
}

/// Whether a trailer follows the last object. The parser takes whatever it finds in half a file,
/// and then shows blank pages, or the file as it was before its last edits.
fn has_end(bytes: &[u8]) -> bool {
    const ENDS: [&[u8]; 3] = [b"%%EOF", b"startxref", b"trailer"];
    const OBJECT_MARKS: [&[u8]; 2] = [b"endobj", b" 0 obj"];
    for start in (0..bytes.len()).rev() {
        let is_here = |word: &&[u8]| bytes[start..].starts_with(word);
        if ENDS.iter().any(is_here) {
            return true;
        }
        if OBJECT_MARKS.iter().any(is_here) {
            return false;
        }
    }
    false
}

/// The parser leaves out the pages that it cannot find, which would also renumber the others.
fn check_pages(pdf: &Pdf) -> Result<(), Error> {
    let found = pdf.pages().len();
    if found > MAX_PAGES {
        return Err(Error::TooManyPages);
    }
    let catalog = pdf.xref().get::<Dict<'_>>(pdf.xref().root_id());
    let Some(tree) = catalog.and_then(|catalog| catalog.get::<Dict<'_>>("Pages")) else {
        return Err(Error::Damaged("the PDF's list of pages is missing".into()));
    };
    let declared = tree.get::<usize>("Count").unwrap_or(0);
    if found < declared {
        return Err(Error::Damaged(format!(
            "the PDF holds only {found} of its {declared} pages"
        )));
    }
    if found == 0 {
        return Err(Error::Damaged("the PDF has no pages".into()));
    }
    Ok(())
}
