//! `tapetum count` prints what each picture, page or clip costs a model, without loading its weights.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use tapetum_engine::{PictureCost, PromptBuilder};
use tapetum_media::{Medium, Picture};
use tracing::level_filters::LevelFilter;

use super::files::{display_name, read_medium};
use super::folder::files_in;
use super::logging;
use super::streams::Stdout;
use crate::config::{FileFlags, PictureFlags};
use crate::service::MediaOptions;

#[derive(Args)]
pub struct CountArgs {
    /// A hub name or a folder
    model: String,
    /// Pictures, PDFs or clips, as files, folders or URLs
    #[arg(required = true, value_name = "FILES")]
    media: Vec<PathBuf>,
    #[command(flatten)]
    picture_flags: PictureFlags,
    #[command(flatten)]
    files: FileFlags,
}

pub fn count(arguments: &CountArgs) -> Result<()> {
    logging::start(LevelFilter::WARN, false, &[]);
    let spec = Arc::new(arguments.files.read_spec(&arguments.model)?);
    let context = spec.decoder().context;
    let prompts = PromptBuilder::new(spec, context, arguments.picture_flags.limits());
    let options = arguments.picture_flags.options();
    let mut out = Stdout::open()?;

    let mut files = Vec::new();
    for path in &arguments.media {
        match files_in(path) {
            Ok(found) => files.extend(found.into_iter().map(Ok)),
            Err(error) => files.push(Err(error)),
        }
    }
    let file_count = files.len();
    let mut costs = Vec::new();
    let mut failures = 0;
    for file in files {
        match file.and_then(|path| measure(&path, &prompts, &options)) {
            Ok(items) => {
                for (name, cost) in items {
                    writeln!(out, "{name}: {}", describe(cost))?;
                    costs.push(cost.tokens);
                }
            }
            Err(error) if file_count == 1 => return Err(error),
            Err(error) => {
                logging::report_error(&error);
                failures += 1;
            }
        }
    }
    ensure!(
        failures == 0,
        "{failures} of {file_count} files could not be read"
    );
    if costs.len() > 1 {
        let tokens: usize = costs.iter().sum();
        let context = prompts.context();
        writeln!(out, "total: {tokens} tokens, of a context of {context}")?;
    }
    Ok(())
}

/// Gives the name and the cost of the file's medium, or of each page that is chosen.
fn measure(
    path: &Path,
    prompts: &PromptBuilder,
    options: &MediaOptions,
) -> Result<Vec<(String, PictureCost)>> {
    let name = display_name(path);
    let refusal = || format!("{name:?} cannot be counted");
    let cost_of = |picture: &Picture| {
        let cost = prompts.picture_cost(picture.size(), 0, &options.pictures);
        cost.with_context(refusal)
    };
    match read_medium(path, prompts.limits().picture_pixels)? {
        Medium::Picture(picture) => Ok(vec![(name.clone(), cost_of(&picture)?)]),
        Medium::Document(document) => {
            let pages = document.pages(&options.pdf);
            let mut items = Vec::new();
            for page in pages.map_err(|error| anyhow!("{name:?} {error}"))? {
                let number = page.page_number().unwrap_or(1);
                items.push((format!("{name}#page={number}"), cost_of(&page)?));
            }
            Ok(items)
        }
        Medium::Clip(clip) => {
            let cost = prompts.clip_cost(&clip, &options.pictures);
            Ok(vec![(name.clone(), cost.with_context(refusal)?)])
        }
    }
}

fn describe(cost: PictureCost) -> String {
    let parts = match cost.frames {
        0 => counted(cost.tiles, "tile"),
        frames => counted(frames, "frame"),
    };
    let tokens = counted(cost.tokens, "token");
    format!("{}, {parts}, {tokens}", cost.size)
}

/// Gives "1 tile" or "2 tiles".
fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{ending}")
}
