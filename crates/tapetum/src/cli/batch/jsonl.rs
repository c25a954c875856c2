//! Reads and appends the lines of a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

/// Where a text is in a file, in bytes. It includes no line end.
#[derive(Clone, Copy)]
pub struct Span {
    pub offset: u64,
    pub length: usize,
}

impl Span {
    /// Where the next line begins.
    pub fn next_line(self) -> u64 {
        self.offset + self.length as u64 + 1
    }

    /// Leaves out the first `bytes`.
    pub fn skip(self, bytes: usize) -> Self {
        Self {
            offset: self.offset + bytes as u64,
            length: self.length - bytes,
        }
    }

    pub fn read(self, mut file: &File) -> io::Result<Vec<u8>> {
        let mut text = vec![0; self.length];
        file.seek(SeekFrom::Start(self.offset))?;
        file.read_exact(&mut text)?;
        Ok(text)
    }
}

/// Adds a line and its end in one write. What a full disk took of it is removed again, so that the file stays readable.
pub fn append(mut file: &File, mut line: Vec<u8>) -> io::Result<Span> {
    let span = Span {
        offset: file.metadata()?.len(),
        length: line.len(),
    };
    line.push(b'\n');
    if let Err(error) = file.write_all(&line) {
        let _ = file.set_len(span.offset);
        return Err(error);
    }
    Ok(span)
}

/// Leaves out a byte-order mark and the white space around a line.
pub fn trim(line: &[u8]) -> &[u8] {
    let unmarked = line.strip_prefix("\u{feff}".as_bytes());
    unmarked.unwrap_or(line).trim_ascii()
}

/// JSON's strings may hold the control characters from U+007F to U+009F as they are, and some terminals obey those.
pub fn with_escaped_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if ('\u{7f}'..='\u{9f}').contains(&character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}
