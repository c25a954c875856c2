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

/// AVX2 with plain words on a CPU that crosses them, and with crossed words on any other.
fn other_words(dtype: DType, uses_integers: bool, threads: usize) -> Option<Subject> {
    #[cfg(target_arch = "x86_64")]
    let simd = crate::simd::Avx2::detect().map(crate::simd::Avx2::with_other_words);
    #[cfg(not(target_arch = "x86_64"))]
    let simd = None::<Portable<8, false>>;
    let pool = Arc::new(Pool::new(threads).unwrap());
    let backend = CpuBackend::new(simd?, "other words", dtype, pool);
    Some(Subject {
        backend: Arc::new(backend.with_integers(uses_integers)),
        pairs: false,
    })
}

pub fn subjects(dtype: DType, threads: usize) -> Vec<Subject> {
    let is_bf16 = dtype == DType::Bf16;
    let mut all = Vec::new();
    // Arm's tests run under an emulator, which is slow. The portable kernels are left to x86's.
    let is_arm = cfg!(target_arch = "aarch64");
    let mut sets = InstructionSet::available();
    sets.retain(|&set| !is_arm || set != InstructionSet::Portable);
    for set in sets {
        all.push(Subject {
            backend: Cpu::new(set, threads).unwrap().backend(dtype),
            pairs: is_bf16 && set.multiplies_bf16(),
        });
    }
    if is_arm {
        return all;
    }
    if is_bf16 {
        all.extend(other_words(dtype, false, threads));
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

/// The backends whose products take 16-bit integers. A portable one is among them on every CPU.
pub fn integer_subjects(threads: usize) -> Vec<Subject> {
    let pool = Arc::new(Pool::new(threads).unwrap());
    let portable = CpuBackend::new(Portable::<8, false>, "portable", DType::F16, pool);
    let mut backends: Vec<Arc<dyn Backend>> = vec![Arc::new(portable.with_integers(true))];
    for set in InstructionSet::available() {
        if set.prefers_integers() {
            let cpu = Cpu::new(set, threads).unwrap();
            backends.push(cpu.automatic_backend(DType::Bf16));
        }
    }
    let subject = |backend| Subject {
        backend,
        pairs: false,
    };
    let subjects = backends.into_iter().map(subject);
    subjects
        .chain(other_words(DType::Bf16, true, threads))
        .collect()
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
