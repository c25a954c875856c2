//! The hash by which records know requests, pictures and files.

use std::fs::File;
use std::num::ParseIntError;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The length of a digest's text.
const HEX_DIGITS: usize = 32;

/// The first 128 bits of a BLAKE3 hash. It is stored as hexadecimal text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(u128);

impl Digest {
    pub fn of(content: &[u8]) -> Self {
        blake3::hash(content).into()
    }

    /// The order of keys counts, since a schema's decides the order of an answer's.
    pub fn of_json(value: &Value) -> Self {
        Self::of(value.to_string().as_bytes())
    }

    pub fn of_file(path: &Path) -> std::io::Result<Self> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(File::open(path)?)?;
        Ok(hasher.finalize().into())
    }

    /// Its first 64 bits. A record with no fingerprint knows its input only by these, which begin its `id`.
    pub fn shortened(self) -> Self {
        Self(self.0 >> 64)
    }

    pub fn is_digest(text: &str) -> bool {
        text.len() == HEX_DIGITS && text.parse::<Self>().is_ok()
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        let first_half = std::array::from_fn(|index| hash.as_bytes()[index]);
        Self(u128::from_be_bytes(first_half))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        format!("{:0HEX_DIGITS$x}", digest.0)
    }
}

impl FromStr for Digest {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u128::from_str_radix(text, 16).map(Self)
    }
}

impl TryFrom<String> for Digest {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        text.parse()
    }
}
