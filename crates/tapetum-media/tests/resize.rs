//! Resizing gives the values that Pillow gave to reference/resize.py.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tapetum_media::{Filter, Reframe, Rgb, Size};

/// The generator of reference/resize.py.
fn noise(seed: u32, size: Size) -> Rgb {
    let states = std::iter::successors(Some(seed), |state| {
        Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
    });
    Rgb::new(
        size,
        states
            .skip(1)
            .take(size.pixels() * 3)
            .map(|state| (state >> 24) as u8)
            .collect(),
    )
}

fn fnv(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[test]
fn every_filter_gives_pillows_values() {
    let cases: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("data/resize.json")).unwrap();
    assert!(cases.len() > 100);
    for case in cases {
        let number = |value: &serde_json::Value| value.as_u64().unwrap() as usize;
        let size = |key: &str| Size::new(number(&case[key][0]), number(&case[key][1]));
        let step = Reframe::resize(
            size("to"),
            Filter::from_number(number(&case["filter"])).unwrap(),
        );
        let resized = noise(number(&case["seed"]) as u32, size("from")).reframe(&step);
        assert_eq!(
            format!("{:016x}", fnv(resized.values())),
            case["fnv"],
            "{case}"
        );
    }
}

fn sizes() -> impl Strategy<Value = Size> {
    (1..40_usize, 1..40_usize).prop_map(|(width, height)| Size::new(width, height))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_window_shows_the_whole_resize_and_the_fill(
        (from, scaled, window) in (sizes(), sizes(), sizes()),
        (left, top) in (-20..30_isize, -20..30_isize),
        filter in 0..6_usize,
    ) {
        let picture = noise(7, from);
        let step = Reframe::resize(scaled, Filter::from_number(filter).unwrap());
        let whole = picture.reframe(&step);
        let shown = picture.reframe(&Reframe { left, top, window, fill: [1, 2, 3], ..step });
        for (x, y) in (0..window.height).flat_map(|y| (0..window.width).map(move |x| (x, y))) {
            let expected = match (x.checked_add_signed(left), y.checked_add_signed(top)) {
                (Some(x), Some(y)) if x < scaled.width && y < scaled.height => &whole.row(y)[x * 3..][..3],
                _ => &[1, 2, 3],
            };
            prop_assert_eq!(&shown.row(y)[x * 3..][..3], expected);
        }
    }
}
