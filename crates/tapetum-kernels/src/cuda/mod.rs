//! The CUDA backend: cuBLASLt for dense products, our own kernels for the rest, and NCCL between
//! cards.

mod attention;
mod backend;
mod blas;
mod builder;
mod card;
mod compile;
mod draw;
mod executor;
mod group;
mod inputs;
mod launcher;
mod libraries;
mod linear;
mod lists;
mod locate;
mod memory;
mod program;
mod queue;
mod rows;
mod stream;
mod weights;

use std::ffi::c_int;
use std::path::Path;
use std::sync::Arc;

use self::backend::CudaBackend;
use self::builder::Scratch;
use self::card::AMPERE;
pub use self::card::Card;
use self::compile::Compiler;
use self::executor::{Failure, Membership, Setup};
use self::group::Group;
use self::libraries::{Blas, Driver, Nccl, Nvrtc, returned};
use self::locate::Unusable;
use self::program::Module;
use self::queue::Queue;
use crate::{Backend, DType, Error};

/// What `cuInit` says where only a toolkit's stand-in for the driver is found, and where there is
/// no card.
const ERROR_STUB_LIBRARY: c_int = 34;
const ERROR_NO_DEVICE: c_int = 100;
const LEAST_CAPABILITY: u32 = 75;
/// The kernel's driver makes this, and a container has it only if it is given a card.
const DEVICE_FILE: &str = "/dev/nvidiactl";
const NEWER_DRIVER: &str = "install one for CUDA 12 or 13, or give --device cpu";

/// The driver, and the cards that it sees: at least one.
pub struct Cards {
    driver: Arc<Driver>,
    /// 12040 for CUDA 12.4.
    version: c_int,
    pub all: Vec<Card>,
}

pub enum Search {
    Found(Cards),
    /// With the reason.
    Nothing(String),
}

/// An error means that there may be a card, but its driver does not work.
pub fn search() -> Result<Search, Error> {
    let refuse = |problem: String| Err(Error::Device(problem));
    let driver = match locate::open_driver() {
        Ok(driver) => driver,
        Err(Unusable::Absent) => {
            return without_cards("NVIDIA's driver (libcuda.so.1) is not installed");
        }
        Err(Unusable::TooOld(text)) => {
            return refuse(format!(
                "NVIDIA's driver is too old ({text}); {NEWER_DRIVER}"
            ));
        }
        Err(Unusable::Broken(text)) => {
            return refuse(format!(
                "NVIDIA's driver does not load ({text}); --device cpu does without it"
            ));
        }
    };
    // SAFETY: each call writes at most one integer.
    let count = match unsafe { driver.cuInit(0) } {
        Ok(()) => returned(0, |count| unsafe { driver.cuDeviceGetCount(count) })?,
        Err(Error::Cuda {
            status: ERROR_NO_DEVICE,
            ..
        }) => 0,
        Err(Error::Cuda {
            status: ERROR_STUB_LIBRARY,
            ..
        }) => {
            return without_cards(
                "the libcuda.so.1 that the loader finds is a toolkit's stub, not the driver",
            );
        }
        Err(error) => {
            return refuse(format!(
                "NVIDIA's driver does not start ({error}); --device cpu does without it"
            ));
        }
    };
    if count == 0 {
        return without_cards("NVIDIA's driver sees no card");
    }
    let all = (0..count)
        .map(|ordinal| Card::read(&driver, ordinal))
        .collect::<Result<_, Error>>()?;
    let version = returned(0, |version| unsafe { driver.cuDriverGetVersion(version) })?;
    Ok(Search::Found(Cards {
        driver: Arc::new(driver),
        version,
        all,
    }))
}

fn without_cards(reason: &str) -> Result<Search, Error> {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    explain_absence(reason, Path::new(DEVICE_FILE).exists(), visible.as_deref())
}

/// Finding no card is an error on a machine that has one, unless the user has hidden them all.
fn explain_absence(
    reason: &str,
    has_device_file: bool,
    visible_devices: Option<&str>,
) -> Result<Search, Error> {
    let are_hidden = visible_devices.is_some_and(|list| list.is_empty() || list.starts_with('-'));
    if are_hidden || !has_device_file {
        return Ok(Search::Nothing(reason.to_owned()));
    }
    Err(Error::Device(format!(
        "this machine has an NVIDIA device ({DEVICE_FILE}), but {reason}; check the driver, and that LD_LIBRARY_PATH and \
         CUDA_VISIBLE_DEVICES hide nothing, or give --device cpu"
    )))
}

/// The assembler's report on every kernel. It needs NVRTC, but neither a driver nor a card.
pub fn compile_all(capability: u32, dtype: DType) -> Result<String, Error> {
    let compiler = Compiler::new(
        Arc::new(locate::open_nvrtc(13, &[capability])?),
        capability,
        dtype,
    );
    let flash = attention::FLASH_HEADS
        .into_iter()
        .filter_map(|size| attention::flash_module(capability, dtype, size));
    flash
        .chain([Module::General])
        .map(|module| Ok(compiler.compile(module)?.log))
        .collect()
}

impl Cards {
    /// The newest CUDA that both we and the driver know.
    fn major(&self) -> c_int {
        (self.version / 1000).clamp(12, 13)
    }

    /// Each library's name, and its version or what is wrong with it.
    pub fn libraries(&self) -> [(&'static str, Result<String, Error>); 4] {
        // SAFETY: each call writes one integer.
        let blas = locate::open_blas(self.major()).and_then(|blas| {
            let [major, minor] = [0, 1]
                .map(|part| returned(0, |value| unsafe { blas.cublasLtGetProperty(part, value) }));
            Ok(format!("{}.{}", major?, minor?))
        });
        let nccl = locate::open_nccl(self.major())
            .and_then(|nccl| returned(0, |version| unsafe { nccl.ncclGetVersion(version) }));
        let nvrtc = self.open_nvrtc(&self.all).and_then(|nvrtc| nvrtc.version());
        [
            (
                "driver",
                Ok(format!(
                    "CUDA {}.{}",
                    self.version / 1000,
                    self.version % 1000 / 10
                )),
            ),
            (
                "NVRTC",
                nvrtc.map(|(major, minor)| format!("{major}.{minor}")),
            ),
            ("cuBLASLt", blas),
            (
                "NCCL",
                nccl.map(|version| format!("{}.{}", version / 10_000, version % 10_000 / 100)),
            ),
        ]
    }

    fn open_nvrtc(&self, cards: &[Card]) -> Result<Nvrtc, Error> {
        let capabilities = cards
            .iter()
            .map(|card| card.capability)
            .filter(|&capability| capability >= LEAST_CAPABILITY);
        locate::open_nvrtc(self.major(), &capabilities.collect::<Vec<_>>())
    }

    /// Takes `ranks` cards, or all, from number `first` on.
    pub fn open(&self, first: usize, ranks: Option<usize>) -> Result<Cuda, Error> {
        let ranks = ranks.unwrap_or(self.all.len().saturating_sub(first).max(1));
        let refuse = |problem: String| Err(Error::Device(problem));
        let Some(cards) = self.all.get(first..first.saturating_add(ranks)) else {
            return refuse(format!(
                "{ranks} card(s) from cuda:{first} on are asked for, but there are {}",
                self.all.len()
            ));
        };
        if let Some(card) = cards.iter().find(|card| card.capability < LEAST_CAPABILITY) {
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
            nccl: (ranks > 1)
                .then(|| locate::open_nccl(self.major()).map(Arc::new))
                .transpose()?,
            cards: cards.to_vec(),
        })
    }
}

/// The cards that a model runs on.
#[derive(Clone)]
pub struct Cuda {
    driver: Arc<Driver>,
    nvrtc: Arc<Nvrtc>,
    blas: Arc<Blas>,
    /// Only for several cards.
    nccl: Option<Arc<Nccl>>,
    cards: Vec<Card>,
}

impl Cuda {
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    pub fn has_bf16(&self) -> bool {
        self.cards.iter().all(|card| card.capability >= AMPERE)
    }

    /// One for each card.
    pub fn backends(&self, dtype: DType) -> Result<Vec<Arc<dyn Backend>>, Error> {
        if dtype == DType::Bf16 && !self.has_bf16() {
            return Err(Error::Device(
                "bfloat16 needs compute capability 8.0; give --dtype float16".to_owned(),
            ));
        }
        let group = self
            .nccl
            .clone()
            .map(|nccl| Group::new(nccl, self.cards.len()).map(Arc::new))
            .transpose()?;
        let failure = Failure::default();
        let backend = |(rank, card): (usize, &Card)| {
            let compiler = Arc::new(Compiler::new(
                Arc::clone(&self.nvrtc),
                card.capability,
                dtype,
            ));
            let queue = Queue::start(Setup {
                driver: Arc::clone(&self.driver),
                blas: Arc::clone(&self.blas),
                compiler: Arc::clone(&compiler),
                device: card.device,
                workspace_bytes: Scratch::blas_bytes(card),
                membership: Membership {
                    failure: failure.clone(),
                    group: group.clone().map(|group| (group, rank)),
                },
            })?;
            Ok(Arc::new(CudaBackend::new(
                queue,
                compiler,
                card.clone(),
                dtype,
                group.is_none(),
            )?) as Arc<dyn Backend>)
        };
        self.cards.iter().enumerate().map(backend).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_with_a_device_runs_on_the_cpu_only_if_its_cards_are_hidden() {
        let is_refused = |has_device_file, visible| {
            explain_absence("no driver", has_device_file, visible).is_err()
        };
        assert!(is_refused(true, None));
        assert!(is_refused(true, Some("0")));
        assert!(!is_refused(true, Some("")));
        assert!(!is_refused(true, Some("-1")));
        assert!(!is_refused(false, None));
    }
}
