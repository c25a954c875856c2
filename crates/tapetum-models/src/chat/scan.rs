//! Looks for markers in a text of which more may be coming.

/// Why a text does not begin with what was looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// It ends too soon to tell.
    Unfinished,
    Different,
}

/// Returns what follows `prefix`.
pub fn skip<'a>(text: &'a str, prefix: &str) -> Result<&'a str, Miss> {
    match text.strip_prefix(prefix) {
        Some(rest) => Ok(rest),
        None if prefix.starts_with(text) => Err(Miss::Unfinished),
        None => Err(Miss::Different),
    }
}

/// Returns what follows a format's pieces. White space may come before each.
pub fn skip_pieces<'a>(mut text: &'a str, pieces: &[&str]) -> Result<&'a str, Miss> {
    for piece in pieces.iter().map(|piece| piece.trim()) {
        if !piece.is_empty() {
            text = skip(text.trim_start(), piece)?;
        }
    }
    Ok(text)
}

/// Where `marker` begins in the text, or may yet begin. If nowhere, this is the text's length.
pub fn find_start(text: &str, marker: &str) -> usize {
    text.find(marker).unwrap_or_else(|| {
        let mut lengths = (1..marker.len()).rev();
        let begun = lengths.find(|&length| text.ends_with(&marker[..length]));
        text.len() - begun.unwrap_or(0)
    })
}
