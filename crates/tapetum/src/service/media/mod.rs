//! Loads the media of a prompt: all are fetched, and then each is opened.

mod fetching;
mod names;
mod opening;

use tapetum_engine::Part;

use self::opening::Opener;
use super::admission::Admission;
use super::error::Result;
use super::input::Piece;
use super::models::Served;
use super::options::MediaOptions;

/// Blocks until all the media are open. `groups` are a prompt's messages, or its one raw text.
pub fn load(
    admission: &Admission,
    model: &Served,
    mut groups: Vec<Vec<Piece>>,
    options: &MediaOptions,
) -> Result<Vec<Vec<Part>>> {
    let prompts = model.engine.prompts();
    let urls = fetching::urls(&mut groups, prompts, options)?;
    // Opening a document may take seconds, which must not count against the time of another's download.
    admission.block_on(fetching::fetch_all(admission, urls))?;

    let mut opener = Opener::new(prompts, options, &admission.lease.fetched);
    let mut loaded = Vec::new();
    for pieces in groups {
        let mut parts = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => parts.push(Part::Text(text)),
                Piece::Medium(attachment) => {
                    admission.check_caller()?;
                    parts.extend(opener.open(attachment)?);
                }
            }
        }
        loaded.push(parts);
    }
    Ok(loaded)
}
