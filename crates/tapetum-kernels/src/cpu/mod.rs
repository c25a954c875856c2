//! The CPU backend. Kernels are chosen at run time, so a stock build runs at full speed.

mod adapters;
mod attention;
mod backend;
mod convolution;
mod delta_rule;
mod experts;
mod format;
mod instruction_set;
mod limits;
mod linear;
mod memory;
mod pool;
mod prefetch;
mod product;
mod quantized;
mod rows;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::backend::CpuBackend;
use self::instruction_set::with_simd;
pub use self::instruction_set::{INSTRUCTION_SET_VARIABLE, InstructionSet};
pub use self::memory::bound_allocator_growth;
use self::pool::Pool;
use crate::{Backend, DType, Error};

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
        let name = self.set.name();
        let pool = Arc::clone(&self.pool);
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
