//! Checks products and lookups, with floats and with codes.

use super::kit::{Kit, noise};
use super::trial::{Outcome, Trial};
use crate::{
    Activation, Bounds, ClampSpace, ClampedLinear, Code, DType, Finish, Norm, NormKind, Precision,
    Quantized, Scale, Tensor, reference,
};

/// Each case gives the rows, the inputs and the outputs. The later ones are too large for a small
/// card's scratch buffers, and go in parts.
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
pub fn drift(terms: usize) -> f32 {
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
    let both_layers = [gate.to_f32(), up.to_f32()].concat();
    let sums = reference::linear(x, &both_layers, Some(&bias), inputs);
    let weights = trial.pack(&[gate, up], Some(&bias))?;
    let mut out = trial.output(sums.len());
    backend.linear(&input, &weights, Finish::Store, &mut out);
    // Where the sums are stored in 16 bits, the bias is too, and cuBLASLt may round a sum before it
    // adds the bias. That sum is at most 1 larger than the result, so its error is at most that of
    // two more roundings.
    let tolerance = tolerance + 3.0 * trial.storage_error();
    trial.compare(&out, &sums, tolerance, &case)?;
    backend.linear(&input, &weights, Finish::Add, &mut out);
    let doubled: Vec<f32> = sums.iter().map(|sum| 2.0 * sum).collect();
    trial.compare(&out, &doubled, 2.0 * tolerance, ("added", &case))?;

    let weights = backend
        .pack_gated(gate, up, Some(&bias))
        .map_err(|error| error.to_string())?;
    let finish = Finish::Activate(Activation::Silu);
    backend.linear(&input, &weights, finish, &mut out);
    let mut gated = Vec::new();
    for row in sums.chunks(2 * outputs) {
        let (gates, ups) = row.split_at(outputs);
        for (&gate, up) in gates.iter().zip(ups) {
            gated.push(reference::activate(Activation::Silu, gate) * up);
        }
    }
    // Each factor's error is multiplied by the other factor.
    let largest = sums.iter().fold(1.0, |largest, sum| sum.abs().max(largest));

    trial.compare(&out, &gated, 2.0 * tolerance * largest, ("gated", &case))?;
    let halves = trial.matrix(&sums, 2 * outputs);
    backend.gate(&halves, Activation::Silu, &mut out);
    let tolerance = (2e-6 + trial.storage_error()) * largest;
    trial.compare(&out, &gated, tolerance, ("gated apart", &case))
}

pub fn dense(trial: &Trial<'_>) -> Outcome {
    for &shape @ (rows, inputs, outputs) in trial.cases(3, &SHAPES) {
        let layers = [4, 5]
            .map(|seed| Tensor::from_f32(DType::F32, &trial.noise(seed, outputs * inputs), inputs));
        let x = trial.noise(1, rows * inputs);
        let tolerance = drift(inputs) + trial.integer_error(inputs);
        products(trial, &x, layers.each_ref(), tolerance, shape)?;
    }
    beyond_float16(trial)?;
    after_a_norm(trial)
}

/// A norm's outputs give a product inputs that are not exact in any 16-bit type.
fn after_a_norm(trial: &Trial<'_>) -> Outcome {
    let backend = trial.backend;
    let x = trial.noise(1, 48);
    let identity = trial.identity(16)?;
    let norm = Norm {
        kind: NormKind::Rms,
        epsilon: 1e-2,
        scale: trial.matrix(&[1.0; 16], 16),
        shift: None,
    };
    let mut first = trial.output(48);
    let mut second = trial.output(48);
    backend.norm(&trial.matrix(&x, 16), &norm, &mut first);
    let relu = Finish::Activate(Activation::Relu);
    backend.linear(&first, &identity, relu, &mut second);
    backend.linear(&second, &identity, Finish::Store, &mut first);
    let expected: Vec<f32> = x
        .chunks(16)
        .flat_map(|row| reference::norm(row, NormKind::Rms, 1e-2, &[1.0; 16], None))
        .map(|x| x.max(0.0))
        .collect();
    trial.compare(
        &first,
        &expected,
        trial.rounding_error() + 2e-6,
        "after a norm",
    )
}

/// Models that were trained in bf16 have inputs and sums that f16 cannot hold. Every other row here
/// does.
fn beyond_float16(trial: &Trial<'_>) -> Outcome {
    const LARGE: f32 = (1 << 20) as f32;
    let inputs = 24;
    let layer = Tensor::from_f32(DType::F32, &trial.noise(4, 9 * inputs), inputs);
    let weights = trial.pack(&[&layer], None)?;
    for rows in [2, 19] {
        let mut x = trial.noise(1, rows * inputs);
        let expected = reference::linear(&x, &layer.to_f32(), None, inputs);
        for value in x.chunks_mut(inputs).step_by(2).flatten() {
            *value *= LARGE;
        }
        let input = trial.matrix(&x, inputs);
        let mut out = trial.output(expected.len());
        trial
            .backend
            .linear(&input, &weights, Finish::Store, &mut out);
        let mut sums = trial.read(&out);
        for sum in sums.chunks_mut(layer.rows()).step_by(2).flatten() {
            *sum /= LARGE;
        }
        let scaled_back = trial.matrix(&sums, 1);
        trial.compare(
            &scaled_back,
            &expected,
            drift(inputs) + trial.integer_error(inputs),
            ("large inputs", rows),
        )?;
    }
    Ok(())
}

pub fn clamped(trial: &Trial<'_>) -> Outcome {
    const FIRST: usize = 8;
    // Neither range holds zero, which a row's padding must not be taken for.
    let input_bounds = Bounds {
        min: 0.125,
        max: 0.5,
    };
    let output_bounds = Bounds {
        min: -0.75,
        max: -0.0625,
    };
    for &shape @ (rows, inputs, outputs) in trial.cases(1, &[(3, 21, 9), (40, 800, 70)]) {
        let x = trial.noise(1, rows * inputs);
        let stored = trial.noise(2, outputs * inputs);
        let clamp = |bounds: Bounds| move |value: &f32| value.clamp(bounds.min, bounds.max);
        let clamped: Vec<f32> = x.iter().map(clamp(input_bounds)).collect();
        let sums = reference::linear(&clamped, &stored, None, inputs);

        let out_width = FIRST + outputs + 3;
        let mut expected = trial.noise(3, rows * out_width);
        let mut out = trial.matrix(&expected, out_width);
        for (row, sums) in expected.chunks_mut(out_width).zip(sums.chunks(outputs)) {
            for (value, sum) in row[FIRST..].iter_mut().zip(sums) {
                *value = clamp(output_bounds)(sum);
            }
        }
        let layer = ClampedLinear {
            input_bounds,
            weights: trial.pack(&[&Tensor::from_f32(DType::F32, &stored, inputs)], None)?,
            output_bounds,
            first_column: FIRST,
        };
        let mut space = ClampSpace {
            inputs: trial.output(rows * inputs),
            outputs: trial.output(rows * outputs),
        };
        let input = trial.matrix(&x, inputs);
        trial
            .backend
            .clamped_linear(&input, &layer, &mut space, &mut out);
        let tolerance = drift(inputs) + trial.integer_error(inputs);
        trial.compare(&out, &expected, tolerance, shape)?;
    }
    Ok(())
}

pub fn activations(trial: &Trial<'_>) -> Outcome {
    use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Sigmoid, Silu};
    // The values go in as biases, which no type rounds.
    let x: Vec<f32> = (-60..=60)
        .map(|step| step as f32 / 7.0)
        .chain([-1e9, -300.0, 300.0, 1e9])
        .collect();
    let weights = trial.pack(&[&Tensor::zeros(DType::F32, x.len(), 1)], Some(&x))?;
    let input = trial.matrix(&[1.0], 1);
    for activation in [Gelu, GeluTanh, QuickGelu, Silu, Relu, Sigmoid] {
        let finish = Finish::Activate(activation);
        let mut out = trial.output(x.len());
        trial.backend.linear(&input, &weights, finish, &mut out);
        let expected: Vec<f32> = x
            .iter()
            .map(|&x| reference::activate(activation, x))
            .collect();
        trial.compare(&out, &expected, 2e-6, activation)?;
    }
    Ok(())
}

/// Each case gives the code, the size of a group, and whether a group's columns are scattered.
pub const SCHEMES: [(Code, usize, bool); 6] = [
    (Code::Int4, 16, true),
    (Code::Int8, 64, false),
    (Code::Fp8, 5000, false),
    (Code::Int4, 128, false),
    (Code::Int8, 20, true),
    (Code::Fp8, 8, false),
];

/// Makes quantized weights whose values lie within (-1, 1).
pub fn random_codes(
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
    // `top` is the largest code without its sign, and `largest` bounds the values that codes stand
    // for.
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
                trial.rounding_error()
            };
            let tolerance = 2.0 * drift(inputs) + 2.0 * rounding * (inputs as f32).sqrt();
            let x = trial.noise(1, rows * inputs);
            products(trial, &x, layers.each_ref(), tolerance, (shape, case))?;
        }
    }
    Ok(())
}

pub fn lookup(trial: &Trial<'_>) -> Outcome {
    let width = 301;
    let rows = [36, 0, 17, 36, 8];
    let floats = Tensor::from_f32(DType::F32, &trial.noise(1, 37 * width), width);
    let schemes = trial.cases(1, &SCHEMES).iter();
    let quantized = schemes.map(|&scheme| random_codes(1, 37, width, scheme, true));
    for table in quantized.chain([floats]) {
        let packed = trial.pack(&[&table], None)?;
        let mut out = trial.output(5 * width);
        trial.backend.lookup(&packed, &rows, 3.0, &mut out);
        let selected = table.select_rows(rows.map(|row| row as usize)).to_f32();
        let expected: Vec<f32> = selected.iter().map(|x| 3.0 * x).collect();
        let tolerance = match table.precision() {
            Precision::Float(_) => 3.0 * trial.integer_error(1),
            Precision::Codes(..) => 0.0,
        };
        trial.compare(&out, &expected, tolerance, table.precision())?;
    }
    Ok(())
}
