//! Pictures that the user names on the command line. They are the user's own, so any file or host will do.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tapetum_media::{FetchPolicy, Fetcher, Picture};

fn as_url(path: &Path) -> Option<&str> {
    path.to_str()
        .filter(|name| ["http://", "https://", "file://", "data:"].iter().any(|scheme| name.starts_with(scheme)))
}

/// For messages: one line, with no picture data, and none of the parts of a URL that hold secrets.
pub fn display_name(path: &Path) -> String {
    let name = match as_url(path).map(|url| url.split(['?', '#']).next().unwrap_or(url).split_once("://")) {
        Some(Some((scheme, rest))) if scheme != "file" => {
            format!("{scheme}://{}", rest.rsplit('@').next().unwrap_or(rest))
        }
        Some(None) => "a data URL".to_owned(),
        _ => path.to_string_lossy().into_owned(),
    };
    name.chars().take(1024).map(|character| if character.is_control() { '\u{fffd}' } else { character }).collect()
}

pub fn read_picture(path: &Path, max_pixels: u64) -> Result<Picture> {
    let name = display_name(path);
    let bytes = if let Some(url) = as_url(path) {
        let policy = FetchPolicy {
            timeout: Duration::from_secs(120),
            max_bytes: 1 << 30,
            hosts: Vec::new(),
            folder: None,
            trusted: true,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(Fetcher::new(policy).read(url, &0.into()))
    } else {
        Ok(std::fs::read(path).with_context(|| format!("could not read {name:?}"))?)
    };
    bytes.and_then(|bytes| Picture::new(bytes, max_pixels)).map_err(|error| anyhow!("{name:?} {error}"))
}
