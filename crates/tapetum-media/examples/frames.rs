//! Writes a video's frames, for comparison with FFmpeg's: `frames FILE [INDEX]...`.
//!
//! The output is a line of JSON about the clip, and then the RGB values of the given frames, or of
//! all.

use std::io::Write;
use std::process::ExitCode;

use tapetum_media::{Clip, Picture};

fn write_frames() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: frames FILE [INDEX]...")?;
    let clip = Clip::open(std::fs::read(path)?, Picture::DEFAULT_MAX_PIXELS)?;
    let indices = arguments.map(|index| index.parse());
    let mut indices: Vec<usize> = indices.collect::<Result<_, _>>()?;
    if indices.is_empty() {
        indices.extend(0..clip.frame_count());
    }

    let times = (0..clip.frame_count()).map(|index| clip.time_of(index));
    let facts = serde_json::json!({
        "width": clip.size().width,
        "height": clip.size().height,
        "frame_rate": clip.frame_rate(),
        "times": times.collect::<Vec<_>>(),
    });
    let mut output = std::io::stdout().lock();
    writeln!(output, "{facts}")?;
    for frame in clip.frames(&indices) {
        output.write_all(frame?.values())?;
    }
    Ok(output.flush()?)
}

fn main() -> ExitCode {
    match write_frames() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
