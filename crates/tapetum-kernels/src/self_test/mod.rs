//! Runs each operation against the reference, on the very backends that will serve.

mod adapters;
mod attention;
mod draws;
mod experts;
mod inputs;
pub(crate) mod kit;
mod linear;
mod recurrent;
mod rows;
mod sparse;
mod trial;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use self::trial::Depth;
use self::trial::{Outcome, Trial};
use crate::{Backend, DType, Heads};

type Check = fn(&Trial<'_>) -> Outcome;

const CHECKS: [(&str, Check); 24] = [
    ("moving rows", rows::moving),
    ("gating", rows::gating),
    ("residual streams", rows::streams),
    ("pointwise functions", rows::pointwise),
    ("norms", rows::norms),
    ("group norm", rows::group_norm),
    ("rotary embedding", rows::rotation),
    ("rotary angles", inputs::angles),
    ("patches", inputs::patches),
    ("position tables", inputs::blending),
    ("token selection", draws::against_the_host),
    ("linear", linear::dense),
    ("clamped linear", linear::clamped),
    ("activations", linear::activations),
    ("quantized linear", linear::quantized),
    ("adapters", adapters::mixed_rows),
    ("experts", experts::mixture),
    ("embedding lookup", linear::lookup),
    ("attention", attention::segments),
    ("paged attention", attention::paged),
    ("sparse attention", sparse::attention),
    ("convolution", recurrent::convolution),
    ("delta rule", recurrent::delta_rule),
    ("replay", attention::replay),
];

/// Returns each operation's name, and what is wrong with it on any rank. `heads` are those of the
/// model that is to run.
pub fn run(
    ranks: &[Arc<dyn Backend>],
    depth: Depth,
    heads: &[Heads],
) -> Vec<(&'static str, Outcome)> {
    let heads = &attention::cases(depth, heads);
    let head_sizes: Vec<usize> = heads.iter().map(|heads| heads.size).collect();
    for accelerator in ranks.iter().filter_map(|rank| rank.accelerator()) {
        if let Err(error) = accelerator.compile(&head_sizes) {
            return vec![("compiling", Err(error.to_string()))];
        }
    }

    // A round has a trial for each rank. The first round's matrices are f32, and a second round
    // tests any 16-bit activations.
    let round = |is_narrow| -> Vec<Trial<'_>> {
        ranks
            .iter()
            .map(|rank| Trial {
                backend: &**rank,
                depth,
                heads,
                is_narrow,
            })
            .collect()
    };
    let mut rounds = vec![round(false)];
    if ranks[0].activation_dtype() != DType::F32 {
        rounds.push(round(true));
    }

    let mut outcomes = Vec::new();
    for (name, check) in CHECKS {
        let outcome = catch_panic(|| rounds.iter().flatten().try_for_each(check));
        outcomes.push((name, outcome));
    }
    // A rank that has failed would leave the others waiting for its part.
    if ranks.len() > 1 && outcomes.iter().all(|(_, outcome)| outcome.is_ok()) {
        let outcome = catch_panic(|| rounds.iter().try_for_each(|round| rows::all_reduce(round)));
        outcomes.push(("all-reduce", outcome));
    }
    outcomes
}

/// Turns a check's panic into its error.
fn catch_panic(check: impl FnOnce() -> Outcome) -> Outcome {
    match catch_unwind(AssertUnwindSafe(check)) {
        Ok(outcome) => outcome,
        Err(panic) => match panic.downcast::<String>() {
            Ok(message) => Err(*message),
            Err(_) => Err("it panicked".to_owned()),
        },
    }
}
