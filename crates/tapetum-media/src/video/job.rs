//! The child process's side of decoding a video. It gets only the samples that are needed, one at a
//! time, and so never holds the file.

use std::collections::HashMap;

use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};
use serde::{Deserialize, Serialize};

use super::codec::Codec;
use super::decoders;
use super::yuv::Yuv;
use crate::bitstream::colour::ColourDescription;
use crate::child::{Job, Parent};
use crate::error::Error;
use crate::reframe::Reframe;
use crate::resize::Filter;
use crate::rgb::Rgb;
use crate::size::Size;

pub static JOB: Job = Job { name: "video", run };

/// What the parent asks for. Only `Show` has a reply, whose bytes are RGB.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Starts a new decoder. The bytes are the codec's configuration record.
    Start {
        codec: Codec,
        /// What the container says, which counts where the bitstream says nothing.
        colours: ColourDescription,
    },
    /// The bytes are a parameter set from a sample that was skipped.
    Configure,
    /// The bytes are a sample. A wanted one's frame is held until it is shown.
    Decode { sample: u32, is_wanted: bool },
    Show {
        sample: u32,
        /// The size that the frame must have before it is turned.
        size: Size,
        /// This is EXIF's number for it.
        orientation: u8,
    },
}

fn run(parent: &mut Parent) -> Result<(), Error> {
    let mut held: HashMap<u32, Yuv> = HashMap::new();
    let mut start = parent.receive()?;
    while let (Command::Start { codec, colours }, record) = start {
        let mut decoder = decoders::start(codec, &record)?;
        start = loop {
            let (command, bytes) = parent.receive()?;
            match command {
                Command::Start { .. } => break (command, bytes),
                Command::Configure => decoder.configure(&bytes)?,
                Command::Decode { sample, is_wanted } => {
                    if let Some(mut frame) = decoder.decode(&bytes, is_wanted)? {
                        frame.colours = frame.colours.or(colours);
                        held.insert(sample, frame);
                    }
                }
                Command::Show {
                    sample,
                    size,
                    orientation,
                } => {
                    let missing = || Error::Damaged(format!("frame {} has no picture", sample + 1));
                    let frame = held.remove(&sample).ok_or_else(missing)?;
                    parent.send(&(), &upright(frame, size, orientation)?)?;
                }
            }
        };
    }
    Ok(())
}

fn upright(frame: Yuv, size: Size, orientation: u8) -> Result<Vec<u8>, Error> {
    let mut values = frame.to_rgb()?;
    // A recording changes its size with the window that it shows. FFmpeg keeps the first one too.
    if frame.size != size {
        let resize = Reframe::resize(size, Filter::Bicubic);
        let resized = Rgb::new(frame.size, values).reframe(&resize);
        values = resized.values().to_vec();
    }
    let image = RgbImage::from_raw(size.width as u32, size.height as u32, values);
    let mut image = DynamicImage::from(image.expect("it has that size"));
    image.apply_orientation(Orientation::from_exif(orientation).expect("the parent made it"));
    Ok(image.into_bytes())
}
