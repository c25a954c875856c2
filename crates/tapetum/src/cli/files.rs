//! Pictures that the user names on the command line. They are the user's own, so any file or host will do.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tapetum_media::{FetchPolicy, Fetcher, Picture};

pub fn read_picture(path: &Path, max_pixels: u64) -> Result<Picture> {
    let name = path.to_string_lossy();
    let bytes = if ["http://", "https://", "file://"].iter().any(|scheme| name.starts_with(scheme)) {
        let policy = FetchPolicy {
            timeout: Duration::from_secs(120),
            max_bytes: 1 << 30,
            hosts: Vec::new(),
            folder: None,
            trusted: true,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(Fetcher::new(policy).read(&name, &0.into()))
    } else {
        Ok(std::fs::read(path).with_context(|| format!("could not read {path:?}"))?)
    };
    bytes.and_then(|bytes| Picture::new(bytes, max_pixels)).map_err(|error| anyhow!("{path:?} {error}"))
}
