//! Clips that are made of pictures. Video files are compared with FFmpeg in `tests/video`.

use tapetum_media::{Clip, ClipMetadata, Picture, Rgb, Size};

fn grey(level: u8, side: usize) -> Picture {
    let pixels = Rgb::new(Size::square(side), vec![level; 3 * side * side]);
    Picture::from_pixels(pixels, Picture::DEFAULT_MAX_PIXELS).unwrap()
}

fn clip(metadata: ClipMetadata) -> Result<Clip, String> {
    let frames = vec![grey(10, 2), grey(20, 2), grey(30, 2)];
    Clip::from_frames(frames, metadata).map_err(|error| error.to_string())
}

#[test]
fn frames_keep_their_times_in_the_video_that_they_came_from() {
    let chosen = clip(ClipMetadata {
        fps: Some(30.0),
        frames_indices: Some(vec![15, 60, 150]),
        total_num_frames: Some(180),
        ..ClipMetadata::default()
    })
    .unwrap();
    assert_eq!([0, 1, 2].map(|i| chosen.time_of(i)), [0.5, 2.0, 5.0]);
    assert_eq!((chosen.duration(), chosen.frame_rate()), (6.0, 0.5));
    assert!(chosen.is_sampled());
    assert_ne!(chosen.hash(), clip(ClipMetadata::default()).unwrap().hash());
}

#[test]
fn frames_may_repeat() {
    let frames = clip(ClipMetadata::default()).unwrap().frames(&[0, 2, 2]);
    let levels: Vec<u8> = frames.map(|frame| frame.unwrap().values()[0]).collect();
    assert_eq!(levels, [10, 30, 30]);
}

#[test]
fn metadata_that_does_not_fit_is_named() {
    for indices in [vec![0, 1], vec![0, 2, 1]] {
        let metadata = ClipMetadata {
            frames_indices: Some(indices),
            ..ClipMetadata::default()
        };
        assert!(clip(metadata).unwrap_err().contains("frames_indices"));
    }
    for fps in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let metadata = ClipMetadata {
            fps: Some(fps),
            ..ClipMetadata::default()
        };
        assert!(clip(metadata).unwrap_err().contains("fps"));
    }
    let unequal = Clip::from_frames(vec![grey(0, 2), grey(0, 3)], ClipMetadata::default());
    assert!(unequal.unwrap_err().to_string().contains("2x2 and of 3x3"));
}
