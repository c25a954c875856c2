//! Reads the media for one message from files, folders, URLs and stdin.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use tapetum_engine::PromptLimits;
use tapetum_media::Medium;

use super::piped;
use crate::cli::files::read_medium;
use crate::cli::folder::files_in;

pub fn read(paths: &[PathBuf], limits: &PromptLimits) -> Result<Vec<Medium>> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(files_in(path)?);
    }
    // A large folder is refused before it is read into memory.
    let most = PromptLimits::default().pictures.max(limits.pictures);
    ensure!(
        files.len() <= most,
        "{} files are more than one message takes; `tapetum batch` asks about each file in a folder",
        files.len()
    );
    let mut media = Vec::new();
    for file in files {
        media.push(if piped::is_stdin(&file) {
            ensure!(
                !std::io::stdin().is_terminal(),
                "nothing is piped in, so stdin has no file; try: cat a.png | tapetum run MODEL -i - QUESTION"
            );
            piped::read_medium(limits.picture_pixels)?
        } else {
            read_medium(&file, limits.picture_pixels)?
        });
    }
    Ok(media)
}
