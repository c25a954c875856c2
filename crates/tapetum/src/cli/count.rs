//! `tapetum count`

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use tapetum_engine::{PictureCost, PromptBuilder};
use tracing::level_filters::LevelFilter;

use super::files::{display_name, read_picture};
use super::flags::{FileFlags, PictureFlags};
use super::logging;
use super::streams::Stdout;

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
    let prompts = PromptBuilder::new(
        Arc::clone(&spec),
        spec.decoder().context,
        arguments.picture_flags.limits(),
    );
    let options = arguments.picture_flags.options();
    let mut out = Stdout::open()?;
    let plural =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });

    let (mut total, mut failed) = (0, 0);
    for path in &arguments.pictures {
        match read_picture(path, prompts.limits().picture_pixels) {
            Ok(picture) => {
                let PictureCost {
                    size,
                    tiles,
                    tokens,
                } = prompts.picture_cost(picture.size(), 0, &options)?;
                let name = display_name(path);
                writeln!(
                    out,
                    "{name}: {size}, {}, {}",
                    plural(tiles, "tile"),
                    plural(tokens, "token")
                )?;
                total += tokens;
            }
            Err(error) if arguments.pictures.len() == 1 => return Err(error),
            Err(error) => {
                logging::report_error(&error);
                failed += 1;
            }
        }
    }
    ensure!(
        failed == 0,
        "{failed} of {} pictures could not be read",
        arguments.pictures.len()
    );
    if arguments.pictures.len() > 1 {
        writeln!(
            out,
            "total: {total} tokens, of a context of {}",
            prompts.context()
        )?;
    }
    Ok(())
}
