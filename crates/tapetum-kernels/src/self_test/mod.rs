//! Runs each operation against the reference, on the very backends that will serve.

mod attention;
mod draws;
mod inputs;
pub(crate) mod kit;
mod linear;
mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use self::kit::{Kit, noise};
use crate::{Backend, DType, Error, Heads, Matrix, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Each kernel once, on a small input, and attention with the model's own heads.
    Quick,
    /// At awkward sizes too.
    Thorough,
}

type Outcome = Result<(), String>;
type Check = fn(&Trial<'_>) -> Outcome;

const CHECKS: [(&str, Check); 15] = [
    ("moving rows", rows::moving),
    ("norms", rows::norms),
    ("group norm", rows::group_norm),
    ("rotary embedding", rows::rotation),
    ("rotary angles", inputs::angles),
    ("patches", inputs::patches),
    ("position tables", inputs::blending),
    ("token selection", draws::against_the_host),
    ("linear", linear::dense),
    ("activations", linear::activations),
    ("quantized linear", linear::quantized),
    ("embedding lookup", linear::lookup),
    ("attention", attention::segments),
    ("paged attention", attention::paged),
    ("replay", attention::replay),
];

/// Each operation's name, and what is wrong with it on any rank. `heads` are those of the model
/// that is to run.
pub fn run(
    ranks: &[Arc<dyn Backend>],
    depth: Depth,
    heads: &[Heads],
) -> Vec<(&'static str, Outcome)> {
    let heads = &attention::cases(depth, heads);
    let head_sizes: Vec<usize> = heads.iter().map(|heads| heads.size).collect();
    let mut accelerators = ranks.iter().filter_map(|rank| rank.accelerator());
    if let Err(error) = accelerators.try_for_each(|accelerator| accelerator.compile(&head_sizes)) {
        return vec![("compiling", Err(error.to_string()))];
    }
    let on_all_ranks = |is_narrow| {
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
    let mut rounds: Vec<Vec<Trial<'_>>> = vec![on_all_ranks(false)];
    if ranks[0].activation_dtype() != DType::F32 {
        rounds.push(on_all_ranks(true));
    }
    let guarded = |check: &dyn Fn() -> Outcome| {
        let text = |panic: Box<dyn std::any::Any + Send>| {
            panic
                .downcast::<String>()
                .map_or("it panicked".to_owned(), |text| *text)
        };
        catch_unwind(AssertUnwindSafe(check)).unwrap_or_else(|panic| Err(text(panic)))
    };
    let on_each = CHECKS.iter().map(|(name, check)| {
        (
            *name,
            guarded(&|| rounds.iter().flatten().try_for_each(check)),
        )
    });
    let mut outcomes: Vec<_> = on_each.collect();
    // A rank that has failed would leave the others waiting for its part.
    if ranks.len() > 1 && outcomes.iter().all(|(_, outcome)| outcome.is_ok()) {
        outcomes.push((
            "all-reduce",
            guarded(&|| {
                rounds
                    .iter()
                    .try_for_each(|trials| rows::all_reduce(trials))
            }),
        ));
    }
    outcomes
}

struct Trial<'a> {
    backend: &'a dyn Backend,
    depth: Depth,
    heads: &'a [Heads],
    /// Whether its matrices are the backend's 16-bit activations.
    is_narrow: bool,
}

impl Kit for Trial<'_> {
    fn backend(&self) -> &dyn Backend {
        self.backend
    }

    fn reserve(&self, capacity: usize) -> Result<Matrix, Error> {
        if self.is_narrow {
            self.backend.activations(capacity)
        } else {
            self.backend.matrix(capacity)
        }
    }
}

impl Trial<'_> {
    /// The first `quick` of `all`, or all of them.
    fn cases<'c, T>(&self, quick: usize, all: &'c [T]) -> &'c [T] {
        if self.depth == Depth::Quick {
            &all[..quick]
        } else {
            all
        }
    }

    fn noise(&self, seed: u64, count: usize) -> Vec<f32> {
        noise(seed, count, self.backend.dtype())
    }

    /// The relative error of rounding once to the backend's type.
    fn rounding(&self) -> f32 {
        match self.backend.dtype() {
            DType::F32 => f32::EPSILON / 2.0,
            DType::Bf16 => 1.0 / 256.0,
            DType::F16 => 1.0 / 2048.0,
        }
    }

    /// The relative error of writing a value to one of the trial's matrices.
    fn storing(&self) -> f32 {
        if self.is_narrow { self.rounding() } else { 0.0 }
    }

    /// The values as one of the trial's matrices holds them.
    fn stored(&self, values: Vec<f32>) -> Vec<f32> {
        if self.is_narrow {
            Tensor::from_f32(self.backend.activation_dtype(), &values, 1).to_f32()
        } else {
            values
        }
    }

    /// The tolerance is absolute up to 1, and relative above. The result's own rounding is allowed
    /// besides.
    fn compare(
        &self,
        matrix: &Matrix,
        expected: &[f32],
        tolerance: f32,
        case: impl std::fmt::Debug,
    ) -> Outcome {
        let actual = self.read(matrix);
        let tolerance = tolerance + self.storing();
        assert_eq!(actual.len(), expected.len());
        let is_close = |at: &usize| {
            (actual[*at] - expected[*at]).abs() <= tolerance * expected[*at].abs().max(1.0)
        };
        match (0..actual.len()).find(|at| !is_close(at)) {
            None => Ok(()),
            Some(at) => Err(format!(
                "on {}, for {case:?}, value {at} is {} and not {}",
                self.backend.describe(),
                actual[at],
                expected[at]
            )),
        }
    }
}
