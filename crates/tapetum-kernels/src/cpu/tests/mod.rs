//! Every kernel against the reference, on every instruction set that this CPU has. Two portable types with AVX-512's
//! width run its tile shapes and its bf16 pairs everywhere.

mod attention;
mod linear;

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use super::backend::CpuBackend;
use super::pool::Pool;
use super::simd::Portable;
use super::{Cpu, InstructionSet};
use crate::self_test::kit::{Kit, noise};
use crate::self_test::{self, Depth};
use crate::{Backend, DType};

struct Subject {
    backend: Arc<dyn Backend>,
    /// Whether the inputs of its products are rounded to bf16.
    pairs: bool,
}

fn subjects(dtype: DType, threads: usize) -> Vec<Subject> {
    let native = |set| {
        (
            Cpu::new(set, threads).unwrap().backend(dtype),
            set == InstructionSet::Avx512Bf16,
        )
    };
    let mut all: Vec<_> = InstructionSet::available()
        .into_iter()
        .map(native)
        .collect();
    let pool = Arc::new(Pool::new(threads).unwrap());
    all.push((
        Arc::new(CpuBackend::new(
            Portable::<16, false>,
            "16 lanes",
            dtype,
            pool.clone(),
        )),
        false,
    ));
    all.push((
        Arc::new(CpuBackend::new(
            Portable::<16, true>,
            "16 lanes in pairs",
            dtype,
            pool,
        )),
        true,
    ));
    all.into_iter()
        .map(|(backend, pairs)| Subject {
            backend,
            pairs: pairs && dtype == DType::Bf16,
        })
        .collect()
}

const DTYPES: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

fn every_subject() -> impl Iterator<Item = Subject> {
    DTYPES.into_iter().flat_map(|dtype| subjects(dtype, 2))
}

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

impl Kit for Subject {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }
}

impl Subject {
    #[track_caller]
    fn assert_close(
        &self,
        actual: &[f32],
        expected: &[f32],
        tolerance: f32,
        case: impl std::fmt::Debug,
    ) {
        assert_eq!(actual.len(), expected.len());
        for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            let close = (actual - expected).abs() <= tolerance * expected.abs().max(1.0);
            assert!(
                close,
                "{}, {case:?}: value {index} is {actual}, not {expected}",
                self.backend.describe()
            );
        }
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn every_operation_matches_the_reference() {
    for Subject { backend, .. } in every_subject() {
        for (name, outcome) in self_test::run(&[backend], Depth::Thorough, &[]) {
            assert_eq!(outcome, Ok(()), "{name}");
        }
    }
}

#[test]
fn a_panic_in_a_task_reaches_the_caller_and_the_pool_goes_on() {
    let pool = Pool::new(3).unwrap();
    let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        pool.run(9, |task, _| assert_ne!(task, 4))
    }));
    assert!(failed.is_err());
    let done = std::sync::Mutex::new(Vec::new());
    pool.run(100, |task, _| done.lock().unwrap().push(task));
    let mut done = done.into_inner().unwrap();
    done.sort_unstable();
    assert_eq!(done, (0..100).collect::<Vec<_>>());
}
