//! The file in which records wait until they replace others in the output. Each line is the digest of the `id` of the
//! record to replace, a tab, and the new record.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use super::digest::Digest;
use super::jsonl::{self, Span};
use super::record::{NewRecord, StoredRecord};

pub struct Journal(File);

/// A record in the journal.
#[derive(Clone, Copy)]
pub struct Replacement {
    /// The digest of its own `id`.
    pub id: Digest,
    span: Span,
}

impl Journal {
    pub fn new(file: File) -> Self {
        Self(file)
    }

    /// Returns each whole record under the digest of the `id` that it replaces. If no record in the output has that
    /// `id`, it has been merged already.
    pub fn replacements(&self) -> io::Result<HashMap<Digest, Replacement>> {
        let mut replacements = HashMap::new();
        let mut offset = 0;
        for line in BufReader::new(&self.0).split(b'\n') {
            let line = line?;
            let span = Span {
                offset,
                length: line.len(),
            };
            offset = span.next_line();
            replacements.extend(parse_line(&line, span));
        }
        Ok(replacements)
    }

    pub fn append(&self, replaced: Digest, record: &NewRecord<'_>) -> io::Result<Replacement> {
        let mut line = format!("{}\t", String::from(replaced)).into_bytes();
        let label_bytes = line.len();
        serde_json::to_writer(&mut line, record)?;
        let span = jsonl::append(&self.0, line)?;
        Ok(Replacement {
            id: record.id_digest(),
            span: span.skip(label_bytes),
        })
    }

    pub fn text(&self, replacement: Replacement) -> io::Result<Vec<u8>> {
        replacement.span.read(&self.0)
    }
}

/// Returns `None` for a torn line.
fn parse_line(line: &[u8], span: Span) -> Option<(Digest, Replacement)> {
    let (label, text) = str::from_utf8(line).ok()?.split_once('\t')?;
    let replaced = label.parse().ok()?;
    let replacement = Replacement {
        id: StoredRecord::parse(text.as_bytes())?.id_digest(),
        span: span.skip(label.len() + 1),
    };
    Some((replaced, replacement))
}
