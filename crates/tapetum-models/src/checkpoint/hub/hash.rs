//! Checks a file against its ETag, which on the hub is a hash of its content.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use ring::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

const BUFFER_BYTES: usize = 1 << 20;

/// Whether the file has the content that `etag` stands for. An ETag that is no known hash rules nothing out.
pub fn matches(path: &Path, etag: &str) -> Result<bool> {
    let has_digest = |algorithm, prefix: &str| {
        let digest = hex_digest(algorithm, prefix, path)
            .with_context(|| format!("could not read {}", path.display()))?;
        anyhow::Ok(digest.eq_ignore_ascii_case(etag))
    };
    if !etag.chars().all(|c| c.is_ascii_hexdigit()) {
        return Ok(true);
    }
    match etag.len() {
        // A file in Git LFS has its SHA-256.
        64 => has_digest(&SHA256, ""),
        // A small file has its id as a git blob. A mirror may give the plain SHA-1 instead.
        40 => {
            let git_header = format!("blob {}\0", path.metadata()?.len());
            Ok(has_digest(&SHA1, &git_header)? || has_digest(&SHA1, "")?)
        }
        _ => Ok(true),
    }
}

fn hex_digest(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> std::io::Result<String> {
    let mut hasher = digest::Context::new(algorithm);
    hasher.update(prefix.as_bytes());
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    let digest = hasher.finish();
    let hex_bytes = digest.as_ref().iter().map(|byte| format!("{byte:02x}"));
    Ok(hex_bytes.collect())
}
