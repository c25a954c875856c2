//! Compares the host's draws with the logits processors of `transformers`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::weights::sum;
use super::{Sampler, filters};
use crate::{Draw, Edits, Filters};

struct Case {
    logits: Vec<f32>,
    draw: Draw,
    /// The probabilities that `transformers` gives.
    expected: Vec<f32>,
}

fn cases() -> Vec<Case> {
    let cases: Vec<Value> =
        serde_json::from_str(include_str!("../../tests/data/sampling.json")).unwrap();
    assert!(cases.len() >= 40);
    let read = |case: Value| {
        let number = |key: &str| case[key].as_f64().unwrap() as f32;
        let list = |key: &str| serde_json::from_value::<Vec<f32>>(case[key].clone()).unwrap();
        let filters = Filters {
            temperature: number("temperature"),
            top_k: number("top_k") as usize,
            top_p: number("top_p"),
            min_p: number("min_p"),
            typical_p: number("typical_p"),
        };
        let history: BTreeSet<u32> = list("history")
            .into_iter()
            .map(|token| token as u32)
            .collect();
        let edits = Edits {
            counts: history.into_iter().map(|token| (token, 0)).collect(),
            repetition_penalty: number("repetition_penalty"),
            ..Edits::NONE
        };
        Case {
            logits: list("logits"),
            draw: Draw {
                edits,
                filters,
                ..Draw::greedy(0)
            },
            expected: list("probabilities"),
        }
    };
    cases.into_iter().map(read).collect()
}

#[test]
fn the_distribution_is_that_of_the_logits_processors_of_transformers() {
    let mut sampler = Sampler::default();
    for Case {
        logits,
        draw,
        expected,
    } in cases()
    {
        let draw = Draw {
            top: Some(logits.len()),
            scores_processed: true,
            ..draw
        };
        let kept = sampler.draw(&logits, &draw).unwrap().score.unwrap().top;
        for (token, &expected) in (0..).zip(&expected) {
            let actual = kept
                .iter()
                .find(|(other, _)| *other == token)
                .map_or(0.0, |(_, logprob)| logprob.exp());
            assert!(
                (actual - expected).abs() < 2e-6,
                "token {token} has {actual}, not {expected}, with {draw:?}"
            );
        }
    }
}

/// The expected result comes from sorting, as `TypicalLogitsWarper` does.
#[test]
fn typical_p_keeps_what_sorting_keeps() {
    for (length, typical_p) in [
        (1, 0.5),
        (2, 0.9),
        (1000, 1e-6),
        (1001, 0.2),
        (50_021, 0.9),
        (50_021, 0.999),
    ] {
        // Some weights tie, and some tokens are ruled out.
        let mut random = fastrand::Rng::with_seed(1);
        let mut level = || f32::from(random.u16(..500)) / 25.0;
        let mut weights: Vec<f32> = (0..length)
            .map(|token| {
                if token % 7 == 6 {
                    0.0
                } else {
                    (-level()).exp()
                }
            })
            .collect();
        let total = sum(&weights);
        let chances: Vec<f64> = weights
            .iter()
            .map(|&weight| f64::from(weight) / total)
            .collect();
        let mut sorted: Vec<f64> = chances
            .iter()
            .copied()
            .filter(|&chance| chance > 0.0)
            .collect();
        let entropy: f64 = sorted.iter().map(|chance| -chance * chance.ln()).sum();
        let distance = |chance: f64| (chance.ln() + entropy).abs();
        sorted.sort_by(|a, b| distance(*a).total_cmp(&distance(*b)));
        let mut held = 0.0;
        let last = sorted.into_iter().find(|chance| {
            held += chance;
            held >= f64::from(typical_p)
        });

        filters::apply(
            &[],
            &Filters {
                typical_p,
                ..Filters::GREEDY
            },
            &mut weights,
        );
        let expected = chances
            .iter()
            .map(|&chance| distance(chance) <= distance(last.unwrap()));
        assert!(
            weights.iter().map(|&weight| weight > 0.0).eq(expected),
            "{length} tokens, {typical_p}"
        );
    }
}

#[test]
fn even_draws_give_each_token_its_share() {
    const DRAWS: usize = 2000;
    let mut sampler = Sampler::default();
    for Case {
        logits,
        mut draw,
        expected,
    } in cases()
    {
        let mut counts = vec![0.0; logits.len()];
        for index in 0..DRAWS {
            draw.uniform = (index as f64 + 0.5) / DRAWS as f64;
            counts[sampler.draw(&logits, &draw).unwrap().token as usize] += 1.0;
        }
        for (count, share) in counts.into_iter().zip(expected) {
            assert!(
                (count - share * DRAWS as f32).abs() <= 1.01,
                "{count} draws for a share of {share}"
            );
        }
    }
}
