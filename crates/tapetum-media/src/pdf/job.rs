//! The child that holds one PDF open, and answers requests about it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{open, render, text};
use crate::child::{Job, Parent};
use crate::error::Error;
use crate::size::Size;

/// A page's text takes about a millisecond.
const TEXT_SECONDS: u64 = 1;
/// The parser keeps the contents of each page that it has read, so it is made anew after this many
/// bytes of them. Making it takes time for every page, so a longer file is allowed more.
const LEAST_KEPT_BYTES: usize = 128 << 10;
const KEPT_BYTES_A_PAGE: usize = 256;

pub static JOB: Job = Job { name: "pdf", run };

/// Pages are numbered from 1.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Extents,
    Pixels { number: usize, size: Size },
    Text { number: usize },
}

fn run(parent: &mut Parent) -> Result<(), Error> {
    let ((), bytes) = parent.receive()?;
    let bytes = Arc::new(bytes);
    let mut pdf = open::parse(&bytes)?;
    parent.send(&(), &[])?;
    let mut kept_bytes = 0;
    loop {
        let number = match parent.receive()?.0 {
            Request::Extents => {
                let extents: Vec<_> = pdf.pages().iter().map(open::extent).collect();
                parent.send(&extents, &[])?;
                continue;
            }
            Request::Pixels { number, size } => {
                match render::render(&pdf.pages()[number - 1], size) {
                    Ok(values) => parent.send(&Ok::<(), Error>(()), &values)?,
                    Err(error) => parent.send(&Err::<(), Error>(error), &[])?,
                }
                number
            }
            Request::Text { number } => {
                parent.allow_seconds(TEXT_SECONDS);
                parent.send(&text::read(&pdf.pages()[number - 1]), &[])?;
                number
            }
        };
        kept_bytes += pdf.pages()[number - 1].page_stream().map_or(0, <[u8]>::len);
        if kept_bytes > LEAST_KEPT_BYTES.max(KEPT_BYTES_A_PAGE * pdf.pages().len()) {
            drop(pdf);
            pdf = open::parse(&bytes)?;
            kept_bytes = 0;
        }
    }
}
