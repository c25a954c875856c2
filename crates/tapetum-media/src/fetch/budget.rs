//! The bytes that requests hold while they wait: bodies and encoded pictures. All requests share
//! one budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone)]
pub struct Budget {
    whole: usize,
    left: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self {
            whole: bytes,
            left: Arc::new(bytes.into()),
        }
    }

    pub fn claim(&self) -> Claim {
        Claim {
            budget: self.clone(),
            bytes: 0.into(),
        }
    }
}

/// A part of a budget, which goes back when this is dropped.
pub struct Claim {
    budget: Budget,
    bytes: AtomicUsize,
}

impl Claim {
    /// Makes a claim against no budget, for the user's own pictures.
    pub fn unlimited() -> Self {
        Budget::new(usize::MAX).claim()
    }

    /// Takes more bytes, and returns the new total, or `None` if the budget has no such room.
    pub fn grow(&self, bytes: usize) -> Option<usize> {
        self.grow_leaving(bytes, 0)
    }

    /// Like [`Claim::grow`], but only if the budget then still has `spare` bytes for others.
    pub fn grow_leaving(&self, bytes: usize, spare: usize) -> Option<usize> {
        let take = |left: usize| left.checked_sub(bytes).filter(|&left| left >= spare);
        self.budget.left.fetch_update(Relaxed, Relaxed, take).ok()?;
        Some(self.bytes.fetch_add(bytes, Relaxed) + bytes)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// What it could grow to if there were no other claim.
    pub fn whole_budget(&self) -> usize {
        self.budget.whole
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.budget.left.fetch_add(self.bytes(), Relaxed);
    }
}
