//! Makes a step's draws, with one task for each.

use std::cell::RefCell;

use super::census::VALUE_COST;
use super::memory::values;
use super::pool::Pool;
use crate::sampling::Sampler;
use crate::{Draw, DrawFailure, DrawResult, Matrix};

thread_local! {
    /// Each thread keeps its buffers from one step to the next.
    static SAMPLER: RefCell<Sampler> = RefCell::default();
}

pub fn draw(pool: &Pool, logits: &Matrix, draws: &[Draw]) -> Vec<DrawResult> {
    let width = logits.width();
    let mut results: Vec<_> = draws.iter().map(|_| Err(DrawFailure::NotFinite)).collect();
    let cost = |_| width * VALUE_COST;
    pool.for_each("draws", &mut results, cost, |index, result| {
        let draw = &draws[index];
        let row = &values(logits)[draw.row as usize * width..][..width];
        *result = SAMPLER.with_borrow_mut(|sampler| sampler.draw(row, draw));
    });
    results
}
