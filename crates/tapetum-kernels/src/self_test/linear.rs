//! Products and lookups, with floats and with codes.

use super::{Kit, Outcome, Trial, noise};
use crate::{Activation, Code, DType, Finish, Norm, NormKind, Quantized, Scale, Tensor, reference};

/// Rows, inputs, outputs. The later ones are too large for a small card's scratch buffers, and go
/// in parts.
const SHAPES: [(usize, usize, usize); 10] = [
    (2, 40, 9),
    (19, 24, 17),
    (11, 1096, 16),
    (1, 1, 1),
    (64, 256, 128),
    (1, 77, 1031),
    (7, 130, 33),
    (16, 4100, 5),
    (45, 3001, 50),
    (150, 8, 700),
];

/// A sum of `terms` products in f32 drifts by about `sqrt(terms)` roundings of a value of size
/// `sqrt(terms)`.
fn drift(terms: usize) -> f32 {
    2.0 * f32::EPSILON * (terms + 4) as f32
}

/// Stores, adds and gates the products of `x` with two layers.
fn products(
    trial: &Trial<'_>,
    x: &[f32],
    [gate, up]: [&Tensor; 2],
    tolerance: f32,
    case: impl std::fmt::Debug,
) -> Outcome {
    let backend = trial.backend;
    let inputs = gate.width();
    let outputs = gate.rows();
    let input = trial.matrix(x, inputs);
    let bias = noise(3, 2 * outputs, DType::F32);
    let sums = reference::linear(
        x,
        &[gate.to_f32(), up.to_f32()].concat(),
        Some(&bias),
        inputs,
    );
    let weights = backend
        .pack(&[gate, up], Some(&bias))
        .map_err(|error| error.to_string())?;
    let mut out = trial.output(sums.len());
    backend.linear(&input, &weights, Finish::Store, &mut out);
    // Where the sums are stored in 16 bits, the bias is too, and cuBLASLt may round a sum before it
    // adds the bias. That sum is at most 1 larger than the result, so its error is at most that of
    // two more roundings.
    let tolerance = tolerance + 3.0 * trial.storing();
    trial.compare(&out, &sums, tolerance, &case)?;
    backend.linear(&input, &weights, Finish::Add, &mut out);
    trial.compare(
        &out,
        &sums.iter().map(|sum| 2.0 * sum).collect::<Vec<_>>(),
        2.0 * tolerance,
        ("added", &case),
    )?;

    let weights = backend
        .pack_gated(gate, up, Some(&bias))
        .map_err(|error| error.to_string())?;
    backend.linear(
        &input,
        &weights,
        Finish::Activate(Activation::Silu),
        &mut out,
    );
    let gated = sums.chunks(2 * outputs).flat_map(|row| {
        (0..outputs).map(|at| reference::activate(Activation::Silu, row[at]) * row[outputs + at])
    });
    // Each factor's error is multiplied by the other factor.
    let largest = sums.iter().fold(1.0, |largest, sum| sum.abs().max(largest));
    let gated: Vec<f32> = gated.collect();
    trial.compare(&out, &gated, 2.0 * tolerance * largest, ("gated", &case))?;
    backend.gate(
        &trial.matrix(&sums, 2 * outputs),
        Activation::Silu,
        &mut out,
    );
    trial.compare(
        &out,
        &gated,
        (2e-6 + trial.storing()) * largest,
        ("gated apart", &case),
    )
}

pub fn dense(trial: &Trial<'_>) -> Outcome {
    for &shape @ (rows, inputs, outputs) in trial.cases(3, &SHAPES) {
        let layers = [4, 5]
            .map(|seed| Tensor::from_f32(DType::F32, &trial.noise(seed, outputs * inputs), inputs));
        products(
            trial,
            &trial.noise(1, rows * inputs),
            layers.each_ref(),
            drift(inputs),
            shape,
        )?;
    }
    beyond_float16(trial)?;
    // Here a product's inputs are not exact in any 16-bit type.
    let x = trial.noise(1, 48);
    let identity = (0..256)
        .map(|at| f32::from(at % 17 == 0))
        .collect::<Vec<_>>();
    let weights = trial
        .backend
        .pack(&[&Tensor::from_f32(DType::F32, &identity, 16)], None)
        .map_err(|error| error.to_string())?;
    let norm = Norm {
        kind: NormKind::Rms,
        epsilon: 1e-2,
        scale: trial.matrix(&[1.0; 16], 16),
        shift: None,
    };
    let mut first = trial.output(48);
    let mut second = trial.output(48);
    trial.backend.norm(&trial.matrix(&x, 16), &norm, &mut first);
    trial.backend.linear(
        &first,
        &weights,
        Finish::Activate(Activation::Relu),
        &mut second,
    );
    trial
        .backend
        .linear(&second, &weights, Finish::Store, &mut first);
    let expected = x
        .chunks(16)
        .flat_map(|row| reference::norm(row, NormKind::Rms, 1e-2, &[1.0; 16], None))
        .map(|x| x.max(0.0));
    trial.compare(
        &first,
        &expected.collect::<Vec<_>>(),
        trial.rounding() + 2e-6,
        "after a norm",
    )
}

/// Models that were trained in bf16 have inputs and sums that f16 cannot hold. Every other row here
/// does.
fn beyond_float16(trial: &Trial<'_>) -> Outcome {
    const LARGE: f32 = (1 << 20) as f32;
    let inputs = 24;
    let layer = Tensor::from_f32(DType::F32, &trial.noise(4, 9 * inputs), inputs);
    let weights = trial
        .backend
        .pack(&[&layer], None)
        .map_err(|error| error.to_string())?;
    for rows in [2, 19] {
        let mut x = trial.noise(1, rows * inputs);
        let expected = reference::linear(&x, &layer.to_f32(), None, inputs);
        x.chunks_mut(inputs)
            .step_by(2)
            .flatten()
            .for_each(|value| *value *= LARGE);
        let mut out = trial.output(expected.len());
        trial
            .backend
            .linear(&trial.matrix(&x, inputs), &weights, Finish::Store, &mut out);
        let mut sums = trial.read(&out);
        sums.chunks_mut(layer.rows())
            .step_by(2)
            .flatten()
            .for_each(|sum| *sum /= LARGE);
        trial.compare(
            &trial.matrix(&sums, 1),
            &expected,
            drift(inputs),
            ("large inputs", rows),
        )?;
    }
    Ok(())
}

pub fn activations(trial: &Trial<'_>) -> Outcome {
    use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Silu};
    // As biases, which no type rounds.
    let x: Vec<f32> = (-60..=60)
        .map(|step| step as f32 / 7.0)
        .chain([-1e9, -300.0, 300.0, 1e9])
        .collect();
    let weights = trial
        .backend
        .pack(&[&Tensor::zeros(DType::F32, x.len(), 1)], Some(&x))
        .map_err(|error| error.to_string())?;
    [Gelu, GeluTanh, QuickGelu, Silu, Relu]
        .into_iter()
        .try_for_each(|activation| {
            let mut out = trial.output(x.len());
            trial.backend.linear(
                &trial.matrix(&[1.0], 1),
                &weights,
                Finish::Activate(activation),
                &mut out,
            );
            trial.compare(
                &out,
                &x.iter()
                    .map(|&x| reference::activate(activation, x))
                    .collect::<Vec<_>>(),
                2e-6,
                activation,
            )
        })
}

/// The code, the size of a group, and whether a group's columns are scattered.
const SCHEMES: [(Code, usize, bool); 6] = [
    (Code::Int4, 16, true),
    (Code::Int8, 64, false),
    (Code::Fp8, 5000, false),
    (Code::Int4, 128, false),
    (Code::Int8, 20, true),
    (Code::Fp8, 8, false),
];

/// Weights within (-1, 1).
fn random_codes(
    seed: u64,
    rows: usize,
    width: usize,
    (code, group, scattered): (Code, usize, bool),
    byte_inputs: bool,
) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let group_count = width.div_ceil(group);
    let mut groups: Vec<u32> = (0..width).map(|column| (column / group) as u32).collect();
    if scattered {
        fastrand::Rng::with_seed(0).shuffle(&mut groups);
    }
    let (top, largest) = if code == Code::Fp8 {
        (0x7e, 448.0)
    } else {
        (255 >> (8 - code.bits()), (1 << code.bits()) as f32)
    };
    let sign = if code == Code::Fp8 { 0x80 } else { 0 };
    let codes = (0..rows * width)
        .map(|_| random.u8(..=top) | random.u8(..) & sign)
        .collect();
    let scale = |_| Scale {
        factor: random.f32() / largest,
        zero: if code == Code::Fp8 {
            0.0
        } else {
            f32::from(random.u8(..=top)) + 1.0
        },
    };
    Quantized {
        code,
        codes,
        groups,
        scales: (0..rows * group_count).map(scale).collect(),
        group_count,
        byte_inputs,
    }
    .into()
}

pub fn quantized(trial: &Trial<'_>) -> Outcome {
    let schemes = trial
        .cases(3, &SCHEMES)
        .iter()
        .map(|&scheme| (scheme, false));
    for case @ (scheme, byte_inputs) in schemes.chain([(SCHEMES[1], true)]) {
        for &shape @ (rows, inputs, outputs) in trial.cases(2, &SHAPES) {
            let layers =
                [4, 5].map(|seed| random_codes(seed, outputs, inputs, scheme, byte_inputs));
            // A weight may be rounded to the backend's type, or an input to 8 bits. These errors
            // add up at random.
            let rounding = if byte_inputs && trial.backend.dtype() != DType::F32 {
                1.0 / 254.0
            } else {
                trial.rounding()
            };
            let tolerance = 2.0 * drift(inputs) + 2.0 * rounding * (inputs as f32).sqrt();
            products(
                trial,
                &trial.noise(1, rows * inputs),
                layers.each_ref(),
                tolerance,
                (shape, case),
            )?;
        }
    }
    Ok(())
}

pub fn lookup(trial: &Trial<'_>) -> Outcome {
    let width = 301;
    let rows = [36, 0, 17, 36, 8];
    let floats = Tensor::from_f32(DType::F32, &trial.noise(1, 37 * width), width);
    for table in trial
        .cases(1, &SCHEMES)
        .iter()
        .map(|&scheme| random_codes(1, 37, width, scheme, true))
        .chain([floats])
    {
        let packed = trial
            .backend
            .pack(&[&table], None)
            .map_err(|error| error.to_string())?;
        let mut out = trial.output(5 * width);
        trial.backend.lookup(&packed, &rows, 3.0, &mut out);
        let expected = table.select_rows(rows.map(|row| row as usize)).to_f32();
        trial.compare(
            &out,
            &expected.iter().map(|x| 3.0 * x).collect::<Vec<_>>(),
            0.0,
            table.precision(),
        )?;
    }
    Ok(())
}
