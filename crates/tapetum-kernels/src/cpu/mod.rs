//! The CPU backend. Kernels are chosen at run time, so a stock build runs at full speed.

mod adapters;
mod attention;
mod backend;
mod census;
mod convolution;
mod delta_rule;
mod draws;
mod experts;
mod format;
mod instruction_set;
mod integers;
mod limits;
mod linear;
mod memory;
mod placement;
mod pool;
mod prefetch;
mod product;
mod quantized;
mod rows;
mod scaled;
mod shares;
#[cfg(test)]
mod tests;
mod threads;
mod topology;
mod weights;

use std::sync::Arc;

use self::backend::CpuBackend;
pub use self::census::LoopCount;
use self::instruction_set::with_simd;
pub use self::instruction_set::{INSTRUCTION_SET_VARIABLE, InstructionSet};
pub use self::memory::bound_allocator_growth;
use self::placement::Placement;
use self::pool::Pool;
pub use self::threads::Threads;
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
            pool: Arc::new(Pool::placed(threads, Placement::choose(threads))?),
        })
    }

    /// Makes a CPU that cuts its work for `threads` threads, but counts it and computes nothing.
    pub fn counting(set: InstructionSet, threads: usize) -> Result<Self, Error> {
        Ok(Self {
            pool: Arc::new(Pool::counting(threads)?),
            ..Self::new(set, 1)?
        })
    }

    /// The parallel loops that a counting CPU has been asked for since the last call.
    pub fn take_counts(&self) -> Vec<LoopCount> {
        self.pool.take_counts()
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// The same threads, for work that is no operation of a backend.
    pub fn host_threads(&self) -> Threads {
        Threads(Arc::clone(&self.pool))
    }

    pub fn backend(&self, dtype: DType) -> Arc<dyn Backend> {
        self.make_backend(dtype, false)
    }

    /// The backend of `--dtype auto`, for weights that are stored as `stored`.
    pub fn automatic_backend(&self, stored: DType) -> Arc<dyn Backend> {
        let dtype = if stored == DType::F16 && !self.set.multiplies_bf16() {
            DType::F16
        } else {
            DType::Bf16
        };
        self.make_backend(dtype, self.set.prefers_integers())
    }

    fn make_backend(&self, dtype: DType, uses_integers: bool) -> Arc<dyn Backend> {
        let name = self.set.name();
        let pool = Arc::clone(&self.pool);
        with_simd!(self.set, |simd| {
            let backend = CpuBackend::new(simd, name, dtype, pool);
            Arc::new(backend.with_integers(uses_integers)) as Arc<dyn Backend>
        })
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
