//! The cards that the driver sees: checks that they can be used, and opens the libraries for them.

use std::ffi::c_int;
use std::sync::Arc;

use super::card::Card;
use super::device::Cuda;
use super::libraries::{Driver, Nvrtc, returned};
use super::locate;
use crate::Error;

const MIN_CAPABILITY: u32 = 75;
/// The advice for a driver that is too old.
pub const NEWER_DRIVER: &str = "install one for CUDA 12 or 13, or give --device cpu";
/// These two are values of `libraryPropertyType`.
const MAJOR_VERSION: c_int = 0;
const MINOR_VERSION: c_int = 1;

/// The driver, and the cards that it sees. There is at least one.
pub struct Cards {
    pub(super) driver: Arc<Driver>,
    /// The driver's version of CUDA, such as 12040 for 12.4.
    pub(super) version: c_int,
    pub all: Vec<Card>,
}

impl Cards {
    /// The newest major version of CUDA that both we and the driver know.
    fn major(&self) -> c_int {
        (self.version / 1000).clamp(12, 13)
    }

    /// Each library's name, and its version or what is wrong with it.
    pub fn libraries(&self) -> [(&'static str, Result<String, Error>); 4] {
        [
            ("driver", Ok(self.driver_version())),
            ("NVRTC", self.nvrtc_version()),
            ("cuBLASLt", self.blas_version()),
            ("NCCL", self.nccl_version()),
        ]
    }

    fn driver_version(&self) -> String {
        format!("CUDA {}.{}", self.version / 1000, self.version % 1000 / 10)
    }

    fn nvrtc_version(&self) -> Result<String, Error> {
        let (major, minor) = self.open_nvrtc(&self.all)?.version()?;
        Ok(format!("{major}.{minor}"))
    }

    fn blas_version(&self) -> Result<String, Error> {
        let blas = locate::open_blas(self.major())?;
        // SAFETY: the call writes one integer.
        let property = |kind| returned(0, |value| unsafe { blas.cublasLtGetProperty(kind, value) });
        let major = property(MAJOR_VERSION)?;
        let minor = property(MINOR_VERSION)?;
        Ok(format!("{major}.{minor}"))
    }

    fn nccl_version(&self) -> Result<String, Error> {
        let nccl = locate::open_nccl(self.major())?;
        // SAFETY: the call writes one integer.
        let version = returned(0, |version| unsafe { nccl.ncclGetVersion(version) })?;
        Ok(format!("{}.{}", version / 10_000, version % 10_000 / 100))
    }

    fn open_nvrtc(&self, cards: &[Card]) -> Result<Nvrtc, Error> {
        let capabilities = cards
            .iter()
            .map(|card| card.capability)
            .filter(|&capability| capability >= MIN_CAPABILITY);
        locate::open_nvrtc(self.major(), &capabilities.collect::<Vec<_>>())
    }

    /// Takes `ranks` cards from number `first` on, or all the rest if `ranks` is not given.
    pub fn open(&self, first: usize, ranks: Option<usize>) -> Result<Cuda, Error> {
        let ranks = ranks.unwrap_or(self.all.len().saturating_sub(first).max(1));
        let refuse = |problem: String| Err(Error::Device(problem));
        let Some(cards) = self.all.get(first..first.saturating_add(ranks)) else {
            return refuse(format!(
                "{ranks} card(s) from cuda:{first} on are asked for, but there are {}",
                self.all.len()
            ));
        };
        if let Some(card) = cards.iter().find(|card| card.capability < MIN_CAPABILITY) {
            return refuse(format!(
                "{card} is too old: compute capability 7.5 is needed; give --device cpu"
            ));
        }
        if self.version < 12_000 {
            return refuse(format!(
                "NVIDIA's driver is for CUDA {}; {NEWER_DRIVER}",
                self.version / 1000
            ));
        }
        Ok(Cuda {
            driver: Arc::clone(&self.driver),
            nvrtc: Arc::new(self.open_nvrtc(cards)?),
            blas: Arc::new(locate::open_blas(self.major())?),
            nccl: if ranks > 1 {
                Some(Arc::new(locate::open_nccl(self.major())?))
            } else {
                None
            },
            cards: cards.to_vec(),
        })
    }
}
