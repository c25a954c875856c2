//! The cards that a model runs on, and the start of a backend on each.

use std::sync::Arc;

use super::backend::CudaBackend;
use super::builder::Scratch;
use super::card::{AMPERE, Card};
use super::compile::Compiler;
use super::executor::Setup;
use super::group::Group;
use super::libraries::{Blas, Driver, Nccl, Nvrtc};
use super::membership::{Failure, Membership};
use super::queue::Queue;
use crate::{Backend, DType, Error};

/// Some cards, with the libraries that they need.
#[derive(Clone)]
pub struct Cuda {
    pub(super) driver: Arc<Driver>,
    pub(super) nvrtc: Arc<Nvrtc>,
    pub(super) blas: Arc<Blas>,
    /// NCCL is loaded only if there are several cards.
    pub(super) nccl: Option<Arc<Nccl>>,
    pub(super) cards: Vec<Card>,
}

impl Cuda {
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    pub fn has_bf16(&self) -> bool {
        self.cards.iter().all(|card| card.capability >= AMPERE)
    }

    /// Starts one backend on each card.
    pub fn backends(&self, dtype: DType) -> Result<Vec<Arc<dyn Backend>>, Error> {
        if dtype == DType::Bf16 && !self.has_bf16() {
            return Err(Error::Device(
                "bfloat16 needs compute capability 8.0; give --dtype float16".to_owned(),
            ));
        }
        let group = match &self.nccl {
            Some(nccl) => Some(Arc::new(Group::new(Arc::clone(nccl), self.cards.len())?)),
            None => None,
        };
        let failure = Failure::default();
        let mut backends: Vec<Arc<dyn Backend>> = Vec::new();
        for (rank, card) in self.cards.iter().enumerate() {
            let membership = Membership {
                failure: failure.clone(),
                group: group.clone().map(|group| (group, rank)),
            };
            backends.push(Arc::new(self.start(card, dtype, membership)?));
        }
        Ok(backends)
    }

    fn start(
        &self,
        card: &Card,
        dtype: DType,
        membership: Membership,
    ) -> Result<CudaBackend, Error> {
        let is_alone = membership.group.is_none();
        let compiler = Compiler::new(Arc::clone(&self.nvrtc), card.capability, dtype);
        let compiler = Arc::new(compiler);
        let queue = Queue::start(Setup {
            driver: Arc::clone(&self.driver),
            blas: Arc::clone(&self.blas),
            compiler: Arc::clone(&compiler),
            device: card.device,
            workspace_bytes: Scratch::blas_bytes(card),
            membership,
        })?;
        CudaBackend::new(queue, compiler, card.clone(), dtype, is_alone)
    }
}
