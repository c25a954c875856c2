//! Reads the text files of a checkpoint or of a user.

use std::path::Path;

use anyhow::{Context, Result};

/// Reads UTF-8, without the byte-order mark that Windows editors add.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("could not read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
