//! `tapetum count` prints what each picture costs a model, without loading its weights.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use tapetum_engine::PromptBuilder;
use tracing::level_filters::LevelFilter;

use super::files::{display_name, read_picture};
use super::logging;
use super::streams::Stdout;
use crate::config::{FileFlags, PictureFlags};

#[derive(Args)]
pub struct CountArgs {
    /// A hub name or a folder
    model: String,
    /// Files or URLs
    #[arg(required = true)]
    pictures: Vec<PathBuf>,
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

    let picture_count = arguments.pictures.len();
    let mut total_tokens = 0;
    let mut failures = 0;
    for path in &arguments.pictures {
        let picture = match read_picture(path, prompts.limits().picture_pixels) {
            Ok(picture) => picture,
            Err(error) if picture_count == 1 => return Err(error),
            Err(error) => {
                logging::report_error(&error);
                failures += 1;
                continue;
            }
        };
        let cost = prompts.picture_cost(picture.size(), 0, &options)?;
        let name = display_name(path);
        let tiles = counted(cost.tiles, "tile");
        let tokens = counted(cost.tokens, "token");
        writeln!(out, "{name}: {}, {tiles}, {tokens}", cost.size)?;
        total_tokens += cost.tokens;
    }
    ensure!(
        failures == 0,
        "{failures} of {picture_count} pictures could not be read"
    );
    if picture_count > 1 {
        writeln!(
            out,
            "total: {total_tokens} tokens, of a context of {}",
            prompts.context()
        )?;
    }
    Ok(())
}

/// Gives "1 tile" or "2 tiles".
fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{ending}")
}
