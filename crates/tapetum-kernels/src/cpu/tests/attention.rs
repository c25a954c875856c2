//! Tests attention against the reference, and that its bits do not depend on the batch.

use std::ops::Range;

use proptest::prelude::*;

use super::subject::{DTYPES, Subject, bits, every_subject, seeded, subjects};
use crate::self_test::kit::{Kit, noise};
use crate::{
    Columns, DType, Fused, Heads, KvShape, PAGE_TOKENS, PagedBatch, PagedRun, Segment, reference,
};

/// Query heads, key heads, head size.
const HEADS: [(usize, usize, usize); 6] = [
    (1, 1, 1),
    (2, 2, 13),
    (9, 3, 64),
    (2, 1, 72),
    (7, 1, 104),
    (1, 1, 256),
];
const TOLERANCE: f32 = 1e-5;
/// Queries and softmax weights are each rounded to bf16's 8 bits.
const PAIRS_TOLERANCE: f32 = 1.0 / 64.0;

/// A sharp softmax, in which the running maximum matters.
fn heads((query, key_value, size): (usize, usize, usize)) -> Heads {
    Heads {
        scale: 6.0 / (size as f32).sqrt(),
        ..Heads::new(query, key_value, size)
    }
}

pub fn expected(
    fused: &[f32],
    heads: Heads,
    visible: impl Fn(usize) -> Option<Range<usize>>,
) -> Vec<f32> {
    let rows = || fused.chunks(heads.fused_width());
    let part = |first: usize| {
        rows()
            .flat_map(|row| &row[first..][..heads.key_width()])
            .copied()
            .collect::<Vec<_>>()
    };
    let keys = part(heads.query_width());
    let values = part(heads.query_width() + heads.key_width());
    let attend = |(index, row): (usize, &[f32])| match visible(index) {
        Some(visible) => {
            reference::attend(&row[..heads.query_width()], &keys, &values, heads, visible)
        }
        None => vec![0.0; heads.query_width()],
    };
    rows().enumerate().flat_map(attend).collect()
}

pub fn attend_segments(
    subject: &Subject,
    fused: &[f32],
    heads: Heads,
    segments: &[Segment],
) -> Vec<f32> {
    let matrix = subject.matrix(fused, heads.fused_width());
    let firsts = [
        0,
        heads.query_width(),
        heads.query_width() + heads.key_width(),
    ];
    let mut out = subject.output(matrix.rows() * heads.query_width());
    subject.backend.attend(
        firsts.map(|first| Columns {
            matrix: &matrix,
            first,
        }),
        heads,
        segments,
        &mut out,
    );
    subject.read(&out)
}

/// Runs sequences side by side, `chunk` tokens of each a step, on scattered pages that first held
/// NaN.
fn attend_paged(
    subject: &Subject,
    sequences: &[&[f32]],
    heads: Heads,
    chunk: usize,
    visible: impl Fn(usize) -> Range<usize>,
) -> Vec<Vec<f32>> {
    const PAGES: u32 = 64;
    let backend = &subject.backend;
    let width = heads.fused_width();
    let shape = KvShape {
        layers: 2,
        heads: heads.key_value,
        head_size: heads.size,
    };
    let mut cache = backend.kv_cache(shape, PAGES as usize).unwrap();
    let mut out = subject.output((sequences.len() * chunk).max(PAGE_TOKENS) * heads.query_width());

    let runs = [PagedRun {
        rows: 0..PAGE_TOKENS,
        start: 0,
        pages: &[0],
    }];
    let mut poison = subject.matrix(&vec![f32::NAN; PAGE_TOKENS * width], width);
    let first_token = vec![0..1; PAGE_TOKENS];
    let batch = PagedBatch::dense(&runs, &first_token);
    backend.attend_paged(
        Fused {
            matrix: &mut poison,
            heads,
            angles: None,
        },
        batch,
        &mut cache,
        1,
        &mut out,
    );
    for page in 1..PAGES {
        backend.copy_page(&mut cache, 0, page);
    }

    let tables: Vec<Vec<u32>> = (0..sequences.len())
        .map(|s| (0..PAGES).rev().skip(s).step_by(3).collect())
        .collect();
    let mut results = vec![Vec::new(); sequences.len()];
    let lengths = sequences.iter().map(|tokens| tokens.len() / width);
    for start in (0..lengths.max().unwrap()).step_by(chunk) {
        let mut fused = Vec::new();
        let mut runs = Vec::new();
        let mut visible_ranges = Vec::new();
        for (tokens, pages) in sequences.iter().zip(&tables) {
            let count = (tokens.len() / width).saturating_sub(start).min(chunk);
            fused.extend(tokens.iter().skip(start * width).take(count * width));
            runs.push(PagedRun {
                rows: visible_ranges.len()..visible_ranges.len() + count,
                start,
                pages,
            });
            visible_ranges.extend((start..start + count).map(&visible));
        }
        let batch = PagedBatch::dense(&runs, &visible_ranges);
        backend.attend_paged(
            Fused {
                matrix: &mut subject.matrix(&fused, width),
                heads,
                angles: None,
            },
            batch,
            &mut cache,
            1,
            &mut out,
        );
        let values = subject.read(&out);
        for (result, run) in results.iter_mut().zip(&runs) {
            result.extend(
                &values[run.rows.start * heads.query_width()..run.rows.end * heads.query_width()],
            );
        }
    }
    results
}

#[test]
fn segments_match_the_reference() {
    let segment = |queries, keys| Segment { queries, keys };
    let segments = [
        segment(0..1, 0..1),
        segment(1..60, 1..60),
        segment(62..69, 3..300),
        segment(290..300, 17..50),
    ];
    for subject in every_subject() {
        for case in HEADS {
            let heads = heads(case);
            let tolerance = if subject.pairs {
                PAIRS_TOLERANCE
            } else {
                TOLERANCE
            };
            let fused = noise(1, 300 * heads.fused_width(), subject.backend.dtype());
            let keys_of = |row| {
                segments
                    .iter()
                    .find(|s| s.queries.contains(&row))
                    .map(|s| s.keys.clone())
            };
            let actual = attend_segments(&subject, &fused, heads, &segments);
            subject.assert_close(&actual, &expected(&fused, heads, keys_of), tolerance, case);
        }
    }
}

#[test]
fn a_segment_too_large_to_pack_at_once_matches_the_reference() {
    let heads = heads((3, 3, 128));
    let rows = 6000;
    let segments = [Segment {
        queries: 0..3,
        keys: 0..rows,
    }];
    for subject in subjects(DType::F32, 2) {
        let fused = noise(1, rows * heads.fused_width(), DType::F32);
        let expected = expected(&fused, heads, |row| (row < 3).then_some(0..rows));
        subject.assert_close(
            &attend_segments(&subject, &fused, heads, &segments),
            &expected,
            TOLERANCE,
            rows,
        );
    }
}

#[test]
fn paged_attention_matches_the_reference_under_each_mask() {
    type Mask = fn(usize) -> Range<usize>;
    let masks: [(&str, Mask); 3] = [
        ("causal", |token| 0..token + 1),
        ("sliding", |token| token.saturating_sub(20)..token + 1),
        ("two-way in a picture", |token| {
            0..if (105..190).contains(&token) {
                190
            } else {
                token + 1
            }
        }),
    ];
    for dtype in DTYPES {
        for (case, (name, mask)) in HEADS.into_iter().zip(masks.into_iter().cycle()) {
            let heads = heads(case);
            let fused = noise(1, 301 * heads.fused_width(), dtype);
            let expected = expected(&fused, heads, |token| Some(mask(token)));
            for subject in subjects(dtype, 2) {
                let actual = attend_paged(&subject, &[&fused], heads, 100, mask);
                subject.assert_close(&actual[0], &expected, TOLERANCE, (case, name));
            }
        }
    }
}

#[test]
fn keys_that_many_threads_split_give_the_bits_of_one_pass() {
    type Mask = fn(usize) -> Range<usize>;
    let masks: [Mask; 2] = [
        |token| 0..token + 1,
        |token| token.saturating_sub(300)..token + 1,
    ];
    // One key head for two threads is always split. Chunks of five rows straddle blocks of keys.
    let heads = heads((3, 1, 40));
    let fused = noise(1, 650 * heads.fused_width(), DType::F32);
    for mask in masks {
        let expected = expected(&fused, heads, |token| Some(mask(token)));
        for (threads, chunk) in [(2, 1), (7, 5), (7, 650)] {
            let crowds = subjects(DType::F32, threads);
            for (alone, crowd) in subjects(DType::F32, 1).iter().zip(crowds) {
                let whole = attend_paged(alone, &[&fused], heads, 650, mask);
                let split = attend_paged(&crowd, &[&fused], heads, chunk, mask);
                assert!(bits(&whole[0]) == bits(&split[0]), "{threads}, {chunk}");
                crowd.assert_close(&split[0], &expected, TOLERANCE, (threads, chunk));
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn a_sequence_has_the_same_bits_in_any_batch_chunking_and_thread_count(
        lengths in prop::array::uniform3(1..600_usize),
        chunk in prop_oneof![Just(1_usize), 2..90_usize],
        (case, window, threads, dtype) in (0..4_usize, 1..900_usize, 2..5_usize, 0..3_usize),
    ) {
        let heads = heads(HEADS[case]);
        let mask = |token: usize| (token + 1).saturating_sub(window)..token + 1;
        let fused = lengths.map(|length| noise(length as u64, length * heads.fused_width(), DType::F32));
        for (alone, crowd) in subjects(DTYPES[dtype], 1).iter().zip(subjects(DTYPES[dtype], threads)) {
            let whole = attend_paged(alone, &[&fused[1]], heads, lengths[1], mask);
            let mixed = attend_paged(&crowd, &[&fused[0], &fused[1], &fused[2]], heads, chunk, mask);
            prop_assert!(bits(&whole[0]) == bits(&mixed[1]), "{}", alone.backend.describe());
        }
    }
}
