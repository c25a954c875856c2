//! One input of a batch: a line of a file, or a file or a page in a folder.

use serde_json::Value;

use super::digest::Digest;
use super::ending::FormatKind;

pub struct Input<Request> {
    pub about: Description,
    /// It holds what is wrong with the line or the file, if nothing can be sent.
    pub request: Result<Request, String>,
}

/// What is known about an input of either kind, and is kept once its request has been sent.
#[derive(Clone)]
pub struct Description {
    pub custom_id: Value,
    /// The model that it names. `None` means the first.
    pub model: Option<String>,
    pub format: FormatKind,
    /// The size of the line or the file, which all of a document's pages share.
    pub bytes: usize,
    /// It becomes the fingerprint's `request`.
    pub request_digest: Option<Digest>,
    /// They become the fingerprint's `pictures`.
    pub pictures: Vec<Option<Digest>>,
    /// What a record with no fingerprint knows this input by. It is `None` for a file that could not be read.
    pub short_digest: Option<Digest>,
    /// Whether it is a file in a folder that could be opened, or a page of one.
    pub is_opened_file: bool,
    /// Whether it is a PDF or a multi-page TIFF in a folder, or a page of one.
    pub is_document: bool,
    /// For the first input of a document, how many more it has.
    pub further_pages: usize,
}
