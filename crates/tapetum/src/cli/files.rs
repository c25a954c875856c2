//! Reads the media that the user names on the command line. They are the user's own, so any file or host will do.

use std::fs::Metadata;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use tapetum_media::{Claim, Fetcher, Medium};
use url::{Position, Url};

use crate::config::own_pictures;
use crate::service::{Piece, SentAs, Source};

const URL_PREFIXES: [&str; 4] = ["http://", "https://", "file://", "data:"];
const MAX_NAME_CHARACTERS: usize = 1024;
const PICTURE_EXTENSIONS: &[&str] = &[
    "apng", "avif", "bmp", "gif", "heic", "heif", "hif", "ico", "j2k", "jfif", "jp2", "jpe",
    "jpeg", "jpf", "jpg", "jpx", "jxl", "pam", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff",
    "webp",
];
const CLIP_EXTENSIONS: &[&str] = &[
    "3gp", "avi", "flv", "m2ts", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv",
];

/// Some of these formats are not read, such as JPEG XL and AVI. They count, so that they get an error that says so.
pub fn has_media_extension(path: &Path) -> bool {
    let Some(extension) = path.extension() else {
        return false;
    };
    let mut known = PICTURE_EXTENSIONS
        .iter()
        .chain(CLIP_EXTENSIONS)
        .chain(&["pdf"]);
    known.any(|known| extension.eq_ignore_ascii_case(known))
}

/// Returns `None` on a system that does not tell.
pub fn is_same_file(first: &Metadata, second: &Metadata) -> Option<bool> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        Some(first.dev() == second.dev() && first.ino() == second.ino())
    }
    #[cfg(not(unix))]
    None
}

pub fn as_url(path: &Path) -> Option<&str> {
    let name = path.to_str()?;
    let is_url = URL_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    is_url.then_some(name)
}

/// A name for messages. It is one line, with no picture data, and none of the parts of a URL that hold secrets.
pub fn display_name(path: &Path) -> String {
    let name = match as_url(path) {
        Some(url) if !url.starts_with("file://") => without_secrets(url),
        _ => path.to_string_lossy().into_owned(),
    };
    let shortened: String = name.chars().take(MAX_NAME_CHARACTERS).collect();
    shortened.replace(char::is_control, "\u{fffd}")
}

/// Leaves out a URL's user, password, query and fragment.
fn without_secrets(url: &str) -> String {
    match Url::parse(url) {
        Ok(url) if url.scheme() == "data" => "a data URL".to_owned(),
        Ok(url) => {
            let host_and_path = &url[Position::BeforeHost..Position::AfterPath];
            format!("{}://{host_and_path}", url.scheme())
        }
        Err(_) => "a URL".to_owned(),
    }
}

/// Reads an http, data or file URL.
pub fn fetch(url: &str) -> Result<Vec<u8>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let fetcher = Fetcher::new(own_pictures());
    let bytes = runtime.block_on(fetcher.read(url, &Claim::unlimited()));
    bytes.map_err(|error| anyhow!("{:?} {error}", display_name(Path::new(url))))
}

/// `path` names a file or a URL.
pub fn read_medium(path: &Path, max_pixels: u64) -> Result<Medium> {
    let name = display_name(path);
    let bytes = match as_url(path) {
        Some(url) => fetch(url)?,
        None => std::fs::read(path).with_context(|| format!("could not read {name:?}"))?,
    };
    Medium::open(bytes, max_pixels).map_err(|error| anyhow!("{name:?} {error}"))
}

pub fn piece_of(medium: Medium) -> Piece {
    let sent_as = match medium {
        Medium::Picture(_) => SentAs::Picture,
        Medium::Document(_) => SentAs::File,
        Medium::Clip(_) => SentAs::Video,
    };
    Piece::medium(sent_as, Source::Opened(medium))
}
