//! Checks mixtures of experts.

use super::kit::Kit;
use super::linear::{SCHEMES, random_codes};
use super::trial::{Outcome, Trial};
use crate::{Activation, DType, Error, Mixture, MixtureSpace, Router, Tensor, reference};

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    width: usize,
    /// The width of an expert's hidden layer. The shared expert's is wider.
    inner: usize,
    router: Router,
    /// Whether the experts take turns among floats and every kind of code.
    is_quantized: bool,
}

const SHARED_EXTRA_WIDTH: usize = 11;

fn cases() -> [Case; 5] {
    let router = Router {
        count: 5,
        chosen: 2,
        normalizes_chosen: true,
        has_shared: true,
    };
    let without_shared = Router {
        count: 40,
        chosen: 3,
        normalizes_chosen: false,
        has_shared: false,
    };
    let small = Case {
        rows: 2,
        width: 24,
        inner: 16,
        router,
        is_quantized: false,
    };
    [
        small,
        Case {
            rows: 11,
            width: 21,
            inner: 10,
            is_quantized: true,
            ..small
        },
        Case {
            rows: 1,
            width: 300,
            router: without_shared,
            ..small
        },
        Case {
            rows: 70,
            router: without_shared,
            is_quantized: true,
            ..small
        },
        Case {
            rows: 45,
            inner: 136,
            ..small
        },
    ]
}

/// The gate, the up projection and the down projection of one expert.
fn expert_layers(trial: &Trial<'_>, case: Case, expert: usize) -> [Tensor; 3] {
    let inner = case.inner + SHARED_EXTRA_WIDTH * usize::from(expert == case.router.count);
    let scheme = SCHEMES.get(expert % (SCHEMES.len() + 1));
    let layer = |number: usize, rows: usize, width: usize| {
        let seed = (3 * expert + number) as u64;
        let layer = match scheme {
            Some(&scheme) if case.is_quantized => random_codes(seed, rows, width, scheme, false),
            _ => Tensor::from_f32(DType::F32, &trial.noise(seed, rows * width), width),
        };
        // A power of two keeps the sums near 1, and rounds no weight.
        let factor = (width.isqrt().next_power_of_two() as f32).recip();
        layer.scale_rows(&vec![factor; rows])
    };
    [
        layer(0, inner, case.width),
        layer(1, inner, case.width),
        layer(2, case.width, inner),
    ]
}

fn pack(
    trial: &Trial<'_>,
    router: Router,
    experts: &[[Tensor; 3]],
    scales: &[f32],
) -> Result<Mixture, Error> {
    let backend = trial.backend;
    let mut ups = Vec::new();
    let mut downs = Vec::new();
    for [gate, up, down] in experts {
        ups.push(backend.pack_gated(gate, up, None)?);
        downs.push(backend.pack(&[down], None)?);
    }
    Ok(Mixture {
        router,
        scales: trial.exact(scales, scales.len()),
        up: backend.stack(ups)?,
        down: backend.stack(downs)?,
        activation: Activation::Silu,
    })
}

pub fn mixture(trial: &Trial<'_>) -> Outcome {
    for &case in trial.cases(2, &cases()) {
        let Case {
            rows,
            width,
            router,
            ..
        } = case;
        let layers = |expert| expert_layers(trial, case, expert);
        let experts: Vec<_> = (0..router.experts()).map(layers).collect();
        let scales = trial.noise(1, router.count);
        let scales: Vec<f32> = scales.iter().map(|noise| 2.0 + noise).collect();
        let mixture = pack(trial, router, &experts, &scales).map_err(|error| error.to_string())?;

        let input = trial.noise(2, rows * width);
        let mut logits = trial.noise(3, rows * router.experts());
        // More experts tie for the first row than it may choose.
        logits[1..=router.chosen + 1].fill(4.0);
        let weights: Vec<_> = experts
            .iter()
            .map(|layers| layers.each_ref().map(Tensor::to_f32))
            .collect();
        let mut expected = Vec::new();
        for (row, logits) in input.chunks(width).zip(logits.chunks(router.experts())) {
            let routes = reference::route(logits, router, &scales);
            expected.extend(reference::mix(row, &routes, &weights, mixture.activation));
        }

        let routes = rows * router.routes_per_row();
        let hidden_stride = Mixture::hidden_stride(case.inner + SHARED_EXTRA_WIDTH);
        let space = MixtureSpace {
            hidden: &mut trial.output(routes * hidden_stride),
            outputs: &mut trial.output(routes * width),
        };
        let input = trial.matrix(&input, width);
        let logits = trial.matrix(&logits, router.experts());
        let mut out = trial.output(rows * width);
        let backend = trial.backend;
        backend.mix_experts(&input, &logits, &mixture, space, &mut out);
        // The results are below 1. Weights, the hidden layer and the outputs may each be rounded.
        trial.compare(&out, &expected, trial.rounding_error() + 2e-6, case)?;
    }
    Ok(())
}
