//! Pictures that the user names on the command line. They are the user's own, so any file or host will do.

use std::fs::Metadata;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tapetum_media::{Claim, FetchPolicy, Fetcher, Picture};
use url::{Position, Url};

/// HEIC and JPEG XL are not read, but are pictures all the same, and so get an error that says so.
const PICTURE_EXTENSIONS: [&str; 15] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "bmp", "tif", "tiff",
    "heic", "heif", "jxl",
];

pub fn has_picture_extension(path: &Path) -> bool {
    path.extension().is_some_and(|kind| {
        PICTURE_EXTENSIONS
            .iter()
            .any(|known| kind.eq_ignore_ascii_case(known))
    })
}

/// `None` on a system that does not tell.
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
    path.to_str().filter(|name| {
        ["http://", "https://", "file://", "data:"]
            .iter()
            .any(|scheme| name.starts_with(scheme))
    })
}

/// For messages: one line, with no picture data, and none of the parts of a URL that hold secrets.
pub fn display_name(path: &Path) -> String {
    let name = match as_url(path)
        .filter(|url| !url.starts_with("file://"))
        .map(Url::parse)
    {
        None => path.to_string_lossy().into_owned(),
        Some(Ok(url)) if url.scheme() == "data" => "a data URL".to_owned(),
        Some(Ok(url)) => format!(
            "{}://{}",
            url.scheme(),
            &url[Position::BeforeHost..Position::AfterPath]
        ),
        Some(Err(_)) => "a URL".to_owned(),
    };
    name.chars()
        .take(1024)
        .map(|character| {
            if character.is_control() {
                '\u{fffd}'
            } else {
                character
            }
        })
        .collect()
}

/// Reads an http, data or file URL.
pub fn fetch(url: &str) -> Result<Vec<u8>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let bytes = runtime.block_on(Fetcher::new(own_pictures()).read(url, &Claim::unlimited()));
    bytes.map_err(|error| anyhow!("{:?} {error}", display_name(Path::new(url))))
}

pub fn own_pictures() -> FetchPolicy {
    FetchPolicy {
        timeout: Duration::from_secs(120),
        max_bytes: 1 << 30,
        hosts: Vec::new(),
        follows_redirects: true,
        folder: None,
        trusted: true,
    }
}

pub fn read_picture(path: &Path, max_pixels: u64) -> Result<Picture> {
    let name = display_name(path);
    let bytes = as_url(path).map_or_else(
        || std::fs::read(path).with_context(|| format!("could not read {name:?}")),
        fetch,
    )?;
    Picture::new(bytes, max_pixels).map_err(|error| anyhow!("{name:?} {error}"))
}
