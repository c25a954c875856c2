//! Finds the one page of a TIFF file among its thumbnails, masks and reduced copies.

use tiff::tags::Tag;

use crate::decode::failure::{damaged, unsupported};
use crate::decode::ifd::{Container, Directory};
use crate::error::Error;

/// A pyramid with a mask for each level has a few dozen directories.
const MAX_DIRECTORIES: usize = 128;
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

pub fn only_page(file: Container<'_>) -> Result<Directory<'_>, Error> {
    let first = whole(file.first())?;
    let is_canon_raw = file.bytes.get(8..11) == Some(b"CR\x02");
    if is_canon_raw || first.has(DNG_VERSION) {
        return Err(unsupported("a camera's raw file"));
    }
    let mut directories = vec![first];
    let mut page = is_page(first).then_some(first);
    let mut next = first.next_start();
    // A chain that loops has nothing more to show.
    while let Some(start) = next
        && directories.iter().all(|seen| seen.start != start)
    {
        if directories.len() == MAX_DIRECTORIES {
            return Err(unsupported(format!(
                "a TIFF of more than {MAX_DIRECTORIES} pages or thumbnails"
            )));
        }
        let directory = whole(file.directory(start))?;
        if is_page(directory) {
            if page.is_some() {
                return Err(Error::SeveralPages);
            }
            page = Some(directory);
        }
        directories.push(directory);
        next = directory.next_start();
    }
    match page {
        Some(page) if is_imagej_stack(page) => Err(Error::SeveralPages),
        Some(page) => Ok(page),
        None if first.has(Tag::SubIfd) => Err(unsupported(
            "a camera's raw file, or a TIFF that is laid out like one",
        )),
        None => Ok(first),
    }
}
