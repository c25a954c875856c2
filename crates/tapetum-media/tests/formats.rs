//! Each file in data/formats beside what Pillow shows for it, as reference/decode.py wrote them.

use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tapetum_media::{Error, Picture, Rgb};

fn samples() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/formats");
    let mut paths: Vec<PathBuf> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.retain(|path| !path.to_string_lossy().ends_with(".shown.png"));
    paths.sort();
    assert!(paths.len() > 50);
    paths
}

fn read(bytes: Vec<u8>) -> Result<Rgb, Error> {
    Picture::new(bytes, 1 << 20)?.decode()
}

/// AVIF's specification leaves the rounding of YUV to RGB open, and Pillow's library does it in low
/// precision. TIFF's leaves that of YCbCr open. Every other file must be exact.
fn allowed_levels(name: &str) -> u8 {
    match name {
        _ if name.starts_with("avif") => 3,
        "tiff_jpeg_ycbcr" => 1,
        _ => 0,
    }
}

#[test]
fn every_format_reads_as_pillow_shows_it() {
    let mut wrong = Vec::new();
    for path in samples() {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let shown = image::open(path.with_extension("shown.png"))
            .unwrap()
            .into_rgb8();
        match read(std::fs::read(&path).unwrap()) {
            Err(error) => wrong.push(format!("{name} {error}")),
            Ok(pixels) if pixels.size().width != shown.width() as usize => {
                wrong.push(format!("{name} is {}", pixels.size()))
            }
            Ok(pixels) => {
                assert_eq!(pixels.values().len(), shown.len());
                let worst = pixels
                    .values()
                    .iter()
                    .zip(shown.iter())
                    .map(|(ours, theirs)| ours.abs_diff(*theirs))
                    .max()
                    .unwrap();
                if worst > allowed_levels(name) {
                    wrong.push(format!("{name} is off by {worst}"));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_file_gives_pixels_of_its_declared_size_or_a_short_error(
        path in prop::sample::select(samples()),
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..5),
    ) {
        let mut bytes = std::fs::read(path).unwrap();
        for (index, byte) in changes {
            *index.get_mut(&mut bytes) = byte;
        }
        match Picture::new(bytes, 1 << 20).and_then(|picture| Ok((picture.size(), picture.decode()?.size()))) {
            Ok((declared, decoded)) => prop_assert_eq!(declared, decoded),
            Err(error) => prop_assert!(error.to_string().len() < 400),
        }
    }
}
