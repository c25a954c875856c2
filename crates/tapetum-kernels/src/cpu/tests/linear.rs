//! Tests linear layers against the reference, and that their bits do not depend on the batch.

use proptest::prelude::*;

use super::subject::{DTYPES, Subject, bits, every_subject, seeded, subjects};
use crate::self_test::kit::{Kit, noise};
use crate::{Activation, Code, DType, Finish, Tensor, reference};

/// Rows, inputs, outputs: every tile height, odd sums, and sizes past each cache block.
const SHAPES: [(usize, usize, usize); 11] = [
    (1, 1, 1),
    (1, 77, 331),
    (2, 130, 97),
    (3, 5, 16),
    (4, 33, 65),
    (5, 64, 31),
    (7, 1, 40),
    (8, 1601, 33),
    (13, 3, 1700),
    (29, 769, 70),
    (211, 19, 129),
];

/// A sum of `terms` products in f32 drifts by about `sqrt(terms)` roundings of a value of size
/// `sqrt(terms)`.
fn tolerance(terms: usize) -> f32 {
    2.0 * f32::EPSILON * (terms + 4) as f32
}

#[test]
fn products_match_the_reference() {
    for subject in every_subject() {
        let backend = &subject.backend;
        let dtype = subject.backend.dtype();
        for shape @ (rows, inputs, outputs) in SHAPES {
            let x = noise(1, rows * inputs, dtype);
            let w = noise(2, outputs * inputs, dtype);
            let bias = noise(3, outputs, DType::F32);
            let residual = noise(4, rows * outputs, DType::F32);
            let whole = Tensor::from_f32(DType::F32, &w, inputs);
            let parts = [
                whole.select_rows(0..outputs / 3),
                whole.select_rows(outputs / 3..outputs),
            ];
            let weights = backend.pack(&[&parts[0], &parts[1]], Some(&bias)).unwrap();
            let sums = reference::linear(&x, &w, Some(&bias), inputs);

            let mut out = subject.output(rows * outputs);
            backend.linear(
                &subject.matrix(&x, inputs),
                &weights,
                Finish::Store,
                &mut out,
            );
            subject.assert_close(&subject.read(&out), &sums, tolerance(inputs), shape);

            let mut out = subject.matrix(&residual, outputs);
            backend.linear(&subject.matrix(&x, inputs), &weights, Finish::Add, &mut out);
            let added: Vec<f32> = sums
                .iter()
                .zip(&residual)
                .map(|(sum, residual)| sum + residual)
                .collect();
            subject.assert_close(&subject.read(&out), &added, tolerance(inputs), shape);
        }
    }
}

#[test]
fn gated_products_match_the_reference() {
    for subject in every_subject() {
        let backend = &subject.backend;
        let dtype = subject.backend.dtype();
        for shape @ (rows, inputs, outputs) in SHAPES {
            let x = noise(1, rows * inputs, dtype);
            let bias = noise(2, 2 * outputs, DType::F32);
            let halves = [3, 4].map(|seed| noise(seed, outputs * inputs, dtype));
            let [gate, up] = [0, 1].map(|half| Tensor::from_f32(dtype, &halves[half], inputs));
            let weights = backend.pack_gated(&gate, &up, Some(&bias)).unwrap();
            let mut out = subject.output(rows * outputs);
            backend.linear(
                &subject.matrix(&x, inputs),
                &weights,
                Finish::Activate(Activation::Silu),
                &mut out,
            );

            let [gate, up] = [0, 1].map(|half| {
                reference::linear(&x, &halves[half], Some(&bias[half * outputs..]), inputs)
            });
            let expected: Vec<f32> = gate
                .iter()
                .zip(up)
                .map(|(&gate, up)| reference::activate(Activation::Silu, gate) * up)
                .collect();
            // Each factor's error is multiplied by the other factor.
            subject.assert_close(
                &subject.read(&out),
                &expected,
                tolerance(inputs) * (inputs as f32).sqrt(),
                shape,
            );
        }
    }
}

#[test]
fn activations_match_the_reference_over_their_whole_range() {
    use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Sigmoid, Silu};
    let inputs: Vec<f32> = (-3000..=3000)
        .map(|step| step as f32 / 200.0)
        .chain([-1e9, -300.0, 300.0, 1e9])
        .collect();
    for subject in subjects(DType::F32, 1) {
        let identity = subject
            .backend
            .pack(&[&Tensor::from_f32(DType::F32, &[1.0], 1)], None)
            .unwrap();
        for activation in [Gelu, GeluTanh, QuickGelu, Silu, Relu, Sigmoid] {
            let mut out = subject.output(inputs.len());
            subject.backend.linear(
                &subject.matrix(&inputs, 1),
                &identity,
                Finish::Activate(activation),
                &mut out,
            );
            let expected: Vec<f32> = inputs
                .iter()
                .map(|&x| reference::activate(activation, x))
                .collect();
            subject.assert_close(&subject.read(&out), &expected, 5e-7, activation);
        }
    }
}

#[test]
fn lookup_reads_packed_rows_back_exactly() {
    let width = 301;
    let rows = [36, 0, 17, 36, 8];
    for subject in every_subject() {
        // Stored as bf16, which float32 keeps as it is.
        let stored = if subject.backend.dtype() == DType::F16 {
            DType::F16
        } else {
            DType::Bf16
        };
        let table = noise(1, 37 * width, stored);
        let packed = subject
            .backend
            .pack(&[&Tensor::from_f32(stored, &table, width)], None)
            .unwrap();
        let mut out = subject.output(rows.len() * width);
        subject.backend.lookup(&packed, &rows, 3.0, &mut out);
        let expected = rows
            .iter()
            .flat_map(|&row| &table[row as usize * width..][..width])
            .map(|x| x * 3.0);
        assert_eq!(subject.read(&out), expected.collect::<Vec<_>>());
    }
}

#[test]
fn few_rows_have_a_batch_s_bits_over_any_number_of_strips() {
    let rows = 50;
    let inputs = 136;
    let x = noise(1, rows * inputs, DType::F32);
    for (subject, outputs) in subjects(DType::Bf16, 1)
        .iter()
        .flat_map(|s| (1..20).map(move |n| (s, 32 * n - 5)))
    {
        let w = Tensor::from_f32(DType::F32, &noise(2, outputs * inputs, DType::F32), inputs);
        for w in [
            w.quantize(Code::Int4),
            w.quantize(Code::Int8),
            w.quantize(Code::Int8).with_byte_inputs(),
            w,
        ] {
            let weights = subject.backend.pack(&[&w], None).unwrap();
            let run = |rows: usize| {
                let mut out = subject.output(rows * outputs);
                subject.backend.linear(
                    &subject.matrix(&x[..rows * inputs], inputs),
                    &weights,
                    Finish::Store,
                    &mut out,
                );
                bits(&subject.read(&out))
            };
            let batch = run(rows);
            for few in [1, 2] {
                assert!(
                    run(few) == batch[..few * outputs],
                    "{}, {few}x{outputs}",
                    subject.backend.describe()
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_row_has_the_same_bits_in_any_batch_on_any_threads(
        (rows, inputs, outputs) in (1..120_usize, 1..1700_usize, 1..150_usize),
        (chunk, threads, dtype) in (1..15_usize, 2..5_usize, 0..3_usize),
        code in prop::sample::select(&[None, None, Some(Code::Int4), Some(Code::Int8), Some(Code::Fp8)]),
        byte_inputs: bool,
    ) {
        let x = noise(1, rows * inputs, DType::F32);
        let w = noise(2, outputs * inputs, DType::F32);
        let w = Tensor::from_f32(DType::F32, &w, inputs);
        let w = code.map(|code| w.quantize(code)).unwrap_or(w);
        let w = if byte_inputs { w.with_byte_inputs() } else { w };
        for (alone, crowd) in subjects(DTYPES[dtype], 1).iter().zip(subjects(DTYPES[dtype], threads)) {
            let run = |subject: &Subject, chunk: usize| {
                let weights = subject.backend.pack(&[&w], None).unwrap();
                let mut out = subject.output(chunk * outputs);
                let finish = Finish::Activate(Activation::GeluTanh);
                let chunks = x.chunks(chunk * inputs).flat_map(|x| {
                    subject.backend.linear(&subject.matrix(x, inputs), &weights, finish, &mut out);
                    bits(&subject.read(&out))
                });
                chunks.collect::<Vec<_>>()
            };
            prop_assert!(run(alone, chunk) == run(&crowd, rows), "{}", alone.backend.describe());
        }
    }
}
