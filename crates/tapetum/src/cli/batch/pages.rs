//! Turns a folder's file into inputs: one for each page of a document, and otherwise one for the whole file.

use clap::ValueEnum;
use tapetum_media::{Document, Medium, PdfOptions};

use super::ending::FormatKind;
use super::file_content::FileContent;
use super::input::{Description, Input};

const PAGE_MARK: &str = "#page=";

/// What a record of a PDF or a multi-page TIFF answers.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Per {
    Page,
    Document,
}

pub struct Splitter {
    pub per: Per,
    pub pdf: PdfOptions,
    pub max_pixels: u64,
    pub format: FormatKind,
}

/// The name of the file that the record with this `custom_id` answers, or answers a page of.
pub fn file_name(custom_id: &str) -> &str {
    match custom_id.rsplit_once(PAGE_MARK) {
        Some((file, number)) if number.parse::<usize>().is_ok() => file,
        _ => custom_id,
    }
}

fn describe(error: tapetum_media::Error) -> String {
    format!("the file {error}")
}

impl Splitter {
    /// Blocks while it opens the file. No page is rendered until the engine reaches it.
    pub fn inputs(&self, file: FileContent) -> Box<dyn Iterator<Item = Input<Medium>> + '_> {
        let mut about = Description {
            custom_id: file.name.as_str().into(),
            model: None,
            format: self.format,
            bytes: file.bytes.as_ref().map_or(0, Vec::len),
            request_digest: None,
            pictures: vec![file.digest()],
            short_digest: file.short_digest(),
            is_opened_file: false,
            is_document: false,
            further_pages: 0,
        };
        let open = |bytes| Medium::open(bytes, self.max_pixels).map_err(describe);
        let mut request = file.bytes.and_then(open);
        about.is_opened_file = request.is_ok();
        about.is_document = matches!(request, Ok(Medium::Document(_)));
        if let Ok(Medium::Document(document)) = &request
            && self.per == Per::Page
        {
            match document.page_numbers(&self.pdf) {
                Ok(numbers) => {
                    return Box::new(self.pages(file.name, document.clone(), numbers, about));
                }
                Err(error) => request = Err(describe(error)),
            }
        }
        Box::new(std::iter::once(Input { about, request }))
    }

    fn pages(
        &self,
        name: String,
        document: Document,
        numbers: Vec<usize>,
        whole: Description,
    ) -> impl Iterator<Item = Input<Medium>> {
        let count = numbers.len();
        numbers.into_iter().enumerate().map(move |(index, number)| {
            let about = Description {
                custom_id: format!("{name}{PAGE_MARK}{number}").into(),
                further_pages: if index == 0 { count - 1 } else { 0 },
                ..whole.clone()
            };
            let page = document.page(number, &self.pdf);
            Input {
                about,
                request: page.map(Medium::Picture).map_err(describe),
            }
        })
    }
}
