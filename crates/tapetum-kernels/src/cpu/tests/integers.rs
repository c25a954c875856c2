//! Tests products in 16-bit integers: their error, that no sum overflows, and that their bits do not
//! depend on the batch.

use proptest::prelude::*;

use super::attention::{attend_segments, expected};
use super::subject::{Subject, bits, integer_subjects, seeded};
use crate::self_test::kit::{Kit, noise};
use crate::{DType, Finish, Heads, Segment, Tensor, reference};

const OUTLIER: f32 = 1000.0;

/// Multiplies `chunk` rows of `x` at a time.
fn multiply(subject: &Subject, x: &[f32], w: &[f32], inputs: usize, chunk: usize) -> Vec<f32> {
    let tensor = Tensor::from_f32(DType::F32, w, inputs);
    let weights = subject.backend.pack(&[&tensor], None).unwrap();
    let mut out = subject.output(chunk * tensor.rows());
    let products = x.chunks(chunk * inputs).flat_map(|rows| {
        let input = subject.matrix(rows, inputs);
        subject
            .backend
            .linear(&input, &weights, Finish::Store, &mut out);
        subject.read(&out)
    });
    products.collect()
}

fn to_bf16(values: &[f32]) -> Vec<f32> {
    Tensor::from_f32(DType::Bf16, values, 1).to_f32()
}

fn mean_error(actual: &[f32], expected: &[f32]) -> f32 {
    let errors = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    errors.sum::<f32>() / expected.len() as f32
}

/// Multiplies some columns of each row by `factor`.
fn scale_columns(rows: &mut [f32], width: usize, columns: &[usize], factor: f32) {
    for row in rows.chunks_mut(width) {
        for &column in columns {
            row[column] *= factor;
        }
    }
}

#[test]
fn with_outliers_on_either_side_a_product_has_under_half_the_error_of_bf16() {
    let inputs = 700;
    let channels = [3, 200, 201, 699];
    let cases = [
        (1.0, 1.0),
        (OUTLIER, 1.0),
        (1.0, OUTLIER),
        (OUTLIER, OUTLIER.recip()),
        (OUTLIER.recip(), OUTLIER),
    ];
    for case @ (input_factor, weight_factor) in cases {
        let mut x = noise(1, 20 * inputs, DType::F32);
        let mut w = noise(2, 90 * inputs, DType::F32);
        scale_columns(&mut x, inputs, &channels, input_factor);
        scale_columns(&mut w, inputs, &channels, weight_factor);
        // A checkpoint's weights are exact in bf16, which then rounds only the inputs.
        let w = to_bf16(&w);
        let exact = reference::linear(&x, &w, None, inputs);
        let bf16_error = mean_error(&reference::linear(&to_bf16(&x), &w, None, inputs), &exact);
        for subject in integer_subjects(2) {
            let error = mean_error(&multiply(&subject, &x, &w, inputs, 20), &exact);
            assert!(error < bf16_error / 2.0, "{case:?}: {error}, {bf16_error}");
        }
    }
}

#[test]
fn with_outlier_channels_attention_has_under_half_the_error_of_bf16() {
    let rows = 300;
    let heads = Heads::new(1, 1, 72);
    let width = heads.fused_width();
    let segments = [Segment {
        queries: 0..rows,
        keys: 0..rows,
    }];
    let mut fused = noise(1, rows * width, DType::F32);
    // Channel 5 is large in the keys and channel 9 in the queries. The last value is large too.
    scale_columns(&mut fused, width, &[72 + 5, 9, width - 1], OUTLIER);
    scale_columns(&mut fused, width, &[5, 72 + 9], OUTLIER.recip());
    let attend_exactly = |fused: &[f32]| expected(fused, heads, |_| Some(0..rows));
    let without_outlier = |mut out: Vec<f32>| {
        scale_columns(&mut out, heads.size, &[heads.size - 1], OUTLIER.recip());
        out
    };
    let exact = without_outlier(attend_exactly(&fused));
    let bf16_error = mean_error(&without_outlier(attend_exactly(&to_bf16(&fused))), &exact);
    for subject in integer_subjects(2) {
        let actual = without_outlier(attend_segments(&subject, &fused, heads, &segments));
        let error = mean_error(&actual, &exact);
        assert!(error < bf16_error / 2.0, "{error}, {bf16_error}");
    }
}

#[test]
fn blocks_that_are_as_large_as_can_be_do_not_overflow() {
    let inputs = 384;
    // With 16 equal terms in a block, both limits of the left side are reached at once.
    for terms in [1, 16, 17, 128] {
        let is_set = |index: usize| index % 128 < terms;
        let x: Vec<f32> = (0..7 * inputs).map(|i| f32::from(is_set(i))).collect();
        let w = [vec![1.0; inputs], vec![-1.0; inputs]].concat();
        let sum = 3.0 * terms as f32;
        for subject in integer_subjects(1) {
            let actual = multiply(&subject, &x, &w, inputs, 7);
            subject.assert_close(&actual, &[sum, -sum].repeat(7), 1.0 / 4095.0, terms);
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_own_row_and_no_other() {
    let inputs = 200;
    let w = noise(2, 40 * inputs, DType::F32);
    for value in [f32::NAN, f32::INFINITY] {
        let mut x = noise(1, 3 * inputs, DType::F32);
        x[inputs + 150] = value;
        x[2 * inputs..].fill(0.0);
        for subject in integer_subjects(1) {
            let out = multiply(&subject, &x, &w, inputs, 3);
            assert!(out[..40].iter().all(|sum| sum.is_finite()));
            assert!(out[40..80].iter().all(|sum| !sum.is_finite()));
            assert_eq!(out[80..], [0.0; 40]);
        }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_row_has_the_same_bits_in_any_batch_on_any_threads(
        (rows, inputs, outputs) in (1..120_usize, 1..3400_usize, 1..200_usize),
        (chunk, threads) in (1..15_usize, 2..5_usize),
    ) {
        let x = noise(1, rows * inputs, DType::F32);
        let w = noise(2, outputs * inputs, DType::F32);
        for (alone, crowd) in integer_subjects(1).iter().zip(integer_subjects(threads)) {
            let in_chunks = multiply(alone, &x, &w, inputs, chunk);
            let at_once = multiply(&crowd, &x, &w, inputs, rows);
            prop_assert!(bits(&in_chunks) == bits(&at_once), "{}", alone.backend.describe());
        }
    }

    #[test]
    fn a_segment_has_the_same_bits_beside_any_other_on_any_threads(
        (rows, other_rows, size) in (1..300_usize, 1..300_usize, 1..140_usize),
        threads in 2..5_usize,
    ) {
        let heads = Heads::new(2, 1, size);
        let fused = noise(1, (rows + other_rows) * heads.fused_width(), DType::F32);
        let own = &fused[..rows * heads.fused_width()];
        let segments = [0..rows, rows..rows + other_rows].map(|rows| Segment {
            queries: rows.clone(),
            keys: rows,
        });
        for (alone, crowd) in integer_subjects(1).iter().zip(integer_subjects(threads)) {
            let by_itself = attend_segments(alone, own, heads, &segments[..1]);
            let together = attend_segments(&crowd, &fused, heads, &segments);
            let is_same = bits(&by_itself) == bits(&together[..by_itself.len()]);
            prop_assert!(is_same, "{}", alone.backend.describe());
        }
    }
}
