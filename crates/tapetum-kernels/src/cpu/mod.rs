//! The CPU backend. Kernels are chosen at run time, so a stock build runs at full speed.

mod attention;
mod backend;
mod format;
mod limits;
mod linear;
mod math;
mod memory;
mod pool;
mod prefetch;
mod product;
mod quantized;
mod rows;
mod simd;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::backend::CpuBackend;
pub(crate) use self::math::softmax_weights;
pub use self::memory::limit_allocator_arenas;
use self::pool::Pool;
use crate::{Backend, DType, Error};

/// Names an [`InstructionSet`] to use in place of the best one.
pub const INSTRUCTION_SET_VARIABLE: &str = "TAPETUM_CPU";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512Bf16,
    Avx512,
    Avx2,
    Portable,
}

/// Evaluates `$body` with the token of an instruction set, or gives `None` if this CPU lacks it.
macro_rules! with_simd {
    ($set:expr, |$simd:pat_param| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 => simd::Avx512::<true>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => simd::Avx512::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => simd::Avx2::detect().map(|$simd| $body),
            InstructionSet::Portable => Some(simd::Portable::<8, false>).map(|$simd| $body),
            #[cfg(not(target_arch = "x86_64"))]
            _ => None,
        }
    };
}

impl InstructionSet {
    /// Those that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        let all = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Portable];
        all.into_iter()
            .filter(|set| with_simd!(set, |_| ()).is_some())
            .collect()
    }

    /// The fastest, unless the variable names another.
    pub fn choose() -> Result<Self, Error> {
        let available = Self::available();
        let Some(wanted) = std::env::var(INSTRUCTION_SET_VARIABLE)
            .ok()
            .filter(|name| !name.is_empty())
        else {
            return Ok(available[0]);
        };
        available
            .iter()
            .copied()
            .find(|set| set.name().eq_ignore_ascii_case(wanted.trim()))
            .ok_or_else(|| {
                let names: Vec<_> = available.iter().map(|set| set.name()).collect();
                Error::Device(format!(
                    "{INSTRUCTION_SET_VARIABLE} is {wanted:?}, but this CPU has: {}",
                    names.join(", ")
                ))
            })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Bf16 => "avx512bf16",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }
}

/// One pool of threads, shared by every model that is loaded on it.
#[derive(Clone)]
pub struct Cpu {
    set: InstructionSet,
    pool: Arc<Pool>,
}

impl Cpu {
    pub fn new(set: InstructionSet, threads: usize) -> Result<Self, Error> {
        if !InstructionSet::available().contains(&set) {
            return Err(Error::Device(format!(
                "this CPU does not have {}",
                set.name()
            )));
        }
        Ok(Self {
            set,
            pool: Arc::new(Pool::new(threads)?),
        })
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// What `--dtype auto` means for weights stored as `stored`.
    pub fn preferred_dtype(&self, stored: DType) -> DType {
        if stored == DType::F16 && self.set != InstructionSet::Avx512Bf16 {
            DType::F16
        } else {
            DType::Bf16
        }
    }

    pub fn backend(&self, dtype: DType) -> Arc<dyn Backend> {
        let (name, pool) = (self.set.name(), Arc::clone(&self.pool));
        with_simd!(
            self.set,
            |simd| Arc::new(CpuBackend::new(simd, name, dtype, pool)) as Arc<dyn Backend>
        )
        .expect("checked in `new`")
    }

    /// Measures the multiply-add rate from registers, on all threads, in GFLOP/s.
    pub fn measure_peak(&self) -> f64 {
        with_simd!(self.set, |simd| limits::peak(simd, &self.pool)).expect("checked in `new`")
    }

    /// Measures the rate of reading main memory, on all threads, in GB/s.
    pub fn measure_bandwidth(&self) -> Result<f64, Error> {
        with_simd!(self.set, |simd| limits::bandwidth(simd, &self.pool)).expect("checked in `new`")
    }
}
