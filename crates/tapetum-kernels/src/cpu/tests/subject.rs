//! The backends that the tests run on, and helpers to compare their results.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use crate::cpu::backend::CpuBackend;
use crate::cpu::pool::Pool;
use crate::cpu::{Cpu, InstructionSet};
use crate::self_test::kit::Kit;
use crate::simd::Portable;
use crate::{Backend, DType};

/// One backend under test.
pub struct Subject {
    pub backend: Arc<dyn Backend>,
    /// Whether the inputs of its products are rounded to bf16.
    pub pairs: bool,
}

pub fn subjects(dtype: DType, threads: usize) -> Vec<Subject> {
    let is_bf16 = dtype == DType::Bf16;
    let mut all = Vec::new();
    for set in InstructionSet::available() {
        all.push(Subject {
            backend: Cpu::new(set, threads).unwrap().backend(dtype),
            pairs: is_bf16 && set == InstructionSet::Avx512Bf16,
        });
    }
    let pool = Arc::new(Pool::new(threads).unwrap());
    let wide = CpuBackend::new(Portable::<16, false>, "16 lanes", dtype, pool.clone());
    all.push(Subject {
        backend: Arc::new(wide),
        pairs: false,
    });
    let in_pairs = CpuBackend::new(Portable::<16, true>, "16 lanes in pairs", dtype, pool);
    all.push(Subject {
        backend: Arc::new(in_pairs),
        pairs: is_bf16,
    });
    all
}

pub const DTYPES: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

pub fn every_subject() -> impl Iterator<Item = Subject> {
    DTYPES.into_iter().flat_map(|dtype| subjects(dtype, 2))
}

pub fn seeded(cases: u32) -> Config {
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
    pub fn assert_close(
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

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
