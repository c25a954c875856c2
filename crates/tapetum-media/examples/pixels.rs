//! Writes a picture's pixels as a PPM file, for comparison with Pillow's: `pixels FILE`.

use std::io::Write;

use tapetum_media::Picture;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("usage: pixels FILE")?;
    let picture = Picture::new(std::fs::read(path)?, Picture::DEFAULT_MAX_PIXELS)?;
    let pixels = picture.decode()?;
    let mut output = std::io::stdout().lock();
    let size = pixels.size();
    writeln!(output, "P6 {} {} 255", size.width, size.height)?;
    output.write_all(pixels.values())?;
    Ok(output.flush()?)
}
