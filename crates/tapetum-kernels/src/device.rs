//! Where a model runs: the CPU or NVIDIA cards, as one rank or several.

use std::sync::Arc;

use crate::cpu::{Cpu, Threads};
use crate::cuda::{self, Cuda, Search};
use crate::{Backend, DType, Error};

/// Beside a card, the engine's own work gets at most this many threads. They spin while they wait.
const MAX_THREADS_BESIDE_CARD: usize = 8;

/// The device that the user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    Cpu,
    /// The number is that of the first card to use.
    Cuda(usize),
}

#[derive(Clone)]
pub enum Device {
    /// The ranks take turns on one pool of threads, so several are never faster than one. They
    /// exist to test the sharding.
    Cpu {
        cpu: Cpu,
        ranks: usize,
    },
    Cuda(Cuda),
}

impl Device {
    /// Returns the device, and the reason for choosing it. If `ranks` is not given, a GPU device
    /// takes every card.
    ///
    /// A card that cannot be used is an error, never a reason to take the CPU.
    pub fn open(
        choice: Choice,
        ranks: Option<usize>,
        cpu: impl FnOnce() -> Result<Cpu, Error>,
    ) -> Result<(Self, String), Error> {
        let asked = "it was asked for".to_owned();
        let search = if choice == Choice::Cpu {
            Search::Nothing(asked.clone())
        } else {
            cuda::search()?
        };
        match (search, choice) {
            (Search::Nothing(reason), Choice::Cuda(_)) => Err(Error::Device(format!(
                "--device cuda needs an NVIDIA GPU, but {reason}"
            ))),
            (Search::Nothing(reason), _) => {
                let device = Self::Cpu {
                    cpu: cpu()?,
                    ranks: ranks.unwrap_or(1),
                };
                Ok((device, reason))
            }
            (Search::Found(cards), Choice::Cuda(first)) => {
                Ok((Self::Cuda(cards.open(first, ranks)?), asked))
            }
            (Search::Found(cards), _) => {
                Ok((Self::Cuda(cards.open(0, ranks)?), "there is one".to_owned()))
            }
        }
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Cuda(_))
    }

    /// Threads for the engine's own work on a step's rows. Beside a card they are a new pool.
    pub fn host_threads(&self) -> Result<Threads, Error> {
        match self {
            Self::Cpu { cpu, .. } => Ok(cpu.host_threads()),
            Self::Cuda(_) => {
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                Threads::new((cores / 2).clamp(1, MAX_THREADS_BESIDE_CARD))
            }
        }
    }

    /// The types that the device can compute in.
    pub fn dtypes(&self) -> Vec<DType> {
        match self {
            Self::Cuda(cuda) if !cuda.has_bf16() => vec![DType::F16, DType::F32],
            _ => vec![DType::Bf16, DType::F16, DType::F32],
        }
    }

    /// Makes the backends of `--dtype auto`, for weights that are stored as `stored`.
    pub fn automatic_backends(&self, stored: DType) -> Result<Vec<Arc<dyn Backend>>, Error> {
        match self {
            Self::Cpu { cpu, ranks } => {
                Ok((0..*ranks).map(|_| cpu.automatic_backend(stored)).collect())
            }
            Self::Cuda(cuda) if cuda.has_bf16() && stored != DType::F16 => {
                cuda.backends(DType::Bf16)
            }
            Self::Cuda(cuda) => cuda.backends(DType::F16),
        }
    }

    /// Makes one backend for each rank.
    pub fn backends(&self, dtype: DType) -> Result<Vec<Arc<dyn Backend>>, Error> {
        match self {
            Self::Cpu { cpu, ranks } => Ok((0..*ranks).map(|_| cpu.backend(dtype)).collect()),
            Self::Cuda(cuda) => cuda.backends(dtype),
        }
    }
}
