//! Checks a device's draws against the host's, which the crate's own tests compare with
//! `transformers`.

use super::kit::{Kit, noise};
use super::trial::{Outcome, Trial};
use crate::sampling::Sampler;
use crate::{Accelerator, DType, Draw, DrawResult, Edits, Filters, Tensor};

const SAMPLED: Filters = Filters {
    temperature: 1.0,
    ..Filters::GREEDY
};

/// Makes four rows: distinct logits, logits with many ties, some that are ruled out, and one that
/// is NaN.
fn logits(vocabulary: usize) -> Vec<f32> {
    let distinct: Vec<f32> = noise(1, vocabulary, DType::F32)
        .iter()
        .map(|x| 9.0 * x * x * x)
        .collect();
    let tied = distinct.iter().map(|logit| logit.round()).collect();
    let sparse = (0..).zip(&distinct).map(|(token, &logit)| {
        if token % 3 == 0 {
            f32::NEG_INFINITY
        } else {
            logit
        }
    });
    let mut broken = distinct.clone();
    broken[vocabulary / 2] = f32::NAN;
    [distinct.clone(), tied, sparse.collect(), broken].concat()
}

fn draws(vocabulary: usize, repeats: usize) -> Vec<Draw> {
    let mut random = fastrand::Rng::with_seed(2);
    let tokens = 0..vocabulary as u32;
    let words = vocabulary.div_ceil(32);
    let edits = Edits {
        biases: vec![(1, 7.5), (2, f32::NEG_INFINITY)],
        counts: tokens
            .step_by(vocabulary.div_ceil(300).max(2))
            .map(|token| (token, token % 3))
            .collect(),
        repetition_penalty: 1.3,
        presence_penalty: -0.5,
        frequency_penalty: 0.75,
        allowed: Some((0..words).map(|_| random.u32(..) | 2).collect()),
    };
    let filters = [
        Filters::GREEDY,
        SAMPLED,
        Filters {
            temperature: 1.5,
            top_k: 20,
            top_p: 0.9,
            ..SAMPLED
        },
        Filters {
            temperature: 0.7,
            min_p: 0.05,
            typical_p: 0.8,
            ..SAMPLED
        },
        Filters {
            top_p: 0.6,
            ..SAMPLED
        },
        // Only the token on the boundary is kept.
        Filters {
            temperature: 0.7,
            top_k: 4,
            typical_p: 0.01,
            ..SAMPLED
        },
    ];
    let mut draws = vec![
        Draw::greedy(3),
        Draw {
            edits: Edits {
                allowed: Some(vec![0; words]),
                ..Edits::NONE
            },
            ..Draw::greedy(0)
        },
        Draw {
            given: Some(4),
            top: Some(0),
            ..Draw::greedy(1)
        },
    ];
    for (index, filters) in filters.into_iter().cycle().take(5 * repeats).enumerate() {
        draws.push(Draw {
            edits: if index % 2 == 0 {
                edits.clone()
            } else {
                Edits::NONE
            },
            filters,
            uniform: random.f64(),
            top: [Some(6), Some(1), Some(25), None][index % 4],
            scores_processed: index % 7 % 2 == 0,
            ..Draw::greedy(index as u32 % 3)
        });
    }
    draws
}

fn agree(actual: &DrawResult, expected: &DrawResult) -> bool {
    let (Ok(actual), Ok(expected)) = (actual, expected) else {
        return actual == expected;
    };
    let (Some(score), Some(right)) = (&actual.score, &expected.score) else {
        return actual == expected;
    };
    let is_close = |a: f32, b: f32| (a - b).abs() < 1e-5;
    actual.token == expected.token
        && is_close(score.logprob, right.logprob)
        && score.rank == right.rank
        && score.top.len() == right.top.len()
        && score
            .top
            .iter()
            .zip(&right.top)
            .all(|(a, b)| a.0 == b.0 && is_close(a.1, b.1))
}

pub fn against_the_host(trial: &Trial<'_>) -> Outcome {
    let Some(accelerator) = trial.backend.accelerator() else {
        return Ok(());
    };
    // Logits are always in f32.
    if trial.is_narrow {
        return Ok(());
    }
    for &(vocabulary, repeats) in trial.cases(1, &[(700, 1), (5, 6), (49_281, 6)]) {
        let logits = logits(vocabulary);
        let draws = draws(vocabulary, repeats);
        let matrix = trial.matrix(&logits, vocabulary);
        let results = trial.backend.draw(&matrix, &draws).wait();
        assert_eq!(results.len(), draws.len());
        for (index, (draw, actual)) in draws.iter().zip(&results).enumerate() {
            let row = &logits[draw.row as usize * vocabulary..][..vocabulary];
            let expected = Sampler::default().draw(row, draw);
            if !agree(actual, &expected) {
                return Err(format!(
                    "draw {index} among {vocabulary} tokens is {actual:?} and not {expected:?}"
                ));
            }
        }

        check_kept_tokens(trial, accelerator, vocabulary, &results)?;
    }
    Ok(())
}

/// Checks that the tokens which the latest draws left on the device are those of `results`.
fn check_kept_tokens(
    trial: &Trial<'_>,
    accelerator: &dyn Accelerator,
    vocabulary: usize,
    results: &[DrawResult],
) -> Outcome {
    // Each row of this table holds its own token, in two parts that every type holds exactly.
    let parts = |token: u32| [(token / 256) as f32, (token % 256) as f32];
    let table: Vec<f32> = (0..vocabulary as u32).flat_map(parts).collect();
    let table = trial.pack(&[&Tensor::from_f32(DType::F32, &table, 2)], None)?;
    let indices: Vec<u32> = (0..results.len() as u32).rev().collect();
    let mut out = trial.output(2 * indices.len());
    accelerator.lookup_drawn(&table, &indices, 1.0, &mut out);

    let mut expected = Vec::new();
    for result in results.iter().rev() {
        let token = result.as_ref().map_or(0, |drawn| drawn.token);
        expected.extend(parts(token));
    }
    trial.compare(&out, &expected, 0.0, "the tokens that stay on the device")
}
