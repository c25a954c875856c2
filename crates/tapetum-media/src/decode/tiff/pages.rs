//! Finds the pages of a TIFF file among its thumbnails, masks and reduced copies.

use std::collections::HashSet;

use tiff::tags::Tag;

use crate::decode::failure::{damaged, unsupported};
use crate::decode::ifd::{Container, Directory};
use crate::error::{Error, MAX_PAGES};

pub const STACK: &str = "a TIFF with a stack of slices in place of pages";
/// Each page may have a thumbnail and a mask.
const MAX_DIRECTORIES: usize = 3 * MAX_PAGES;
/// Opening all pages may read this many bytes more than the file has.
const SPARE_BYTES: usize = 16 << 20;
const DNG_VERSION: Tag = Tag::Unknown(50706);

fn is_page(directory: Directory<'_>) -> bool {
    const REDUCED_OR_MASK: usize = 0b101;
    const OLD_REDUCED: usize = 2;
    // The directory of an EXIF thumbnail has no width.
    directory.has(Tag::ImageWidth)
        && directory.number(Tag::NewSubfileType).unwrap_or(0) & REDUCED_OR_MASK == 0
        && directory.number(Tag::SubfileType) != Some(OLD_REDUCED)
}

/// ImageJ may write one directory for a whole stack, and count the frames in its description.
fn is_imagej_stack(directory: Directory<'_>) -> bool {
    let description = directory.bytes(Tag::ImageDescription).unwrap_or_default();
    let mut lines = description.split(|&byte| byte == b'\n');
    description.starts_with(b"ImageJ=")
        && directory.next_start().is_none()
        && lines.any(|line| line.starts_with(b"images=") && line != b"images=1")
        && pixels_fill_at_most_half(directory)
}

/// A page that is cut out of a stack may keep the stack's description, but its file has no room for
/// a second frame.
fn pixels_fill_at_most_half(directory: Directory<'_>) -> bool {
    let pixel_bytes = directory
        .numbers(Tag::StripByteCounts)
        .fold(0, usize::saturating_add);
    directory.number(Tag::Compression).unwrap_or(1) == 1
        && pixel_bytes <= directory.container.bytes.len() / 2
}

fn whole(directory: Option<Directory<'_>>) -> Result<Directory<'_>, Error> {
    match directory {
        Some(directory) if !directory.is_cut_short() => Ok(directory),
        _ => Err(damaged("a directory is missing")),
    }
}

/// Counts the bytes that are read when a page is opened. Directories may overlap and
/// share their values, so a small file could otherwise take minutes.
fn bytes_to_read(directory: Directory<'_>) -> usize {
    let long_tags = [Tag::ColorMap, Tag::MaxSampleValue];
    let value_bytes = long_tags.map(|tag| directory.bytes(tag).map_or(0, <[u8]>::len));
    directory.byte_count() + value_bytes.iter().sum::<usize>()
}

/// Lists the directories of the file's pages. There is one at least.
pub fn pages(file: Container<'_>) -> Result<Vec<Directory<'_>>, Error> {
    let first = whole(file.first())?;
    let is_canon_raw = file.bytes.get(8..11) == Some(b"CR\x02");
    if is_canon_raw || first.has(DNG_VERSION) {
        return Err(unsupported("a camera's raw file"));
    }
    let mut pages = Vec::new();
    let mut seen = HashSet::new();
    let mut work = 0;
    let mut next = Some(first.start);
    // A chain that loops has nothing more to show.
    while let Some(start) = next
        && seen.insert(start)
    {
        let directory = whole(file.directory(start))?;
        work += bytes_to_read(directory);
        if work > file.bytes.len() + SPARE_BYTES {
            return Err(damaged("its directories overlap"));
        }
        if is_page(directory) {
            pages.push(directory);
        }
        if pages.len() > MAX_PAGES || seen.len() > MAX_DIRECTORIES {
            return Err(Error::TooManyPages);
        }
        next = directory.next_start();
    }
    match pages[..] {
        [page] if is_imagej_stack(page) => Err(unsupported(STACK)),
        [] if first.has(Tag::SubIfd) => Err(unsupported(
            "a camera's raw file, or a TIFF that is laid out like one",
        )),
        [] => Ok(vec![first]),
        _ => Ok(pages),
    }
}
