//! Counts how a parallel loop's work would fall on threads that this machine need not have.

use super::shares::Shares;

/// What a pass over one value costs, in multiply-adds. It stands for the loads, the stores and the
/// few steps of a norm, a rotation or a copy.
pub const VALUE_COST: usize = 8;

/// One parallel loop. Work is counted in multiply-adds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoopCount {
    pub name: &'static str,
    pub tasks: usize,
    pub work: usize,
    /// The work of the thread that ends last.
    pub longest: usize,
}

impl LoopCount {
    /// The name of a loop that has not stated its cost.
    pub const UNCOSTED: &str = "uncosted";

    /// Plays the loop through with the pool's own dealing and stealing, on threads of equal speed.
    pub(super) fn new(
        name: &'static str,
        threads: usize,
        tasks: usize,
        cost: &dyn Fn(usize) -> usize,
    ) -> Self {
        let shares = Shares::new(threads);
        shares.deal(tasks);
        let mut work = vec![0; threads];
        let mut running: Vec<_> = (0..threads).filter(|&t| shares.has_own_tasks(t)).collect();
        while let Some(&thread) = running.iter().min_by_key(|&&thread| work[thread]) {
            let own = shares.claim_own(thread);
            match own.or_else(|| shares.steal(thread, tasks)) {
                // An empty task counts too, so that its thread does not run ahead of the others.
                Some(claim) => work[thread] += cost(claim.task).max(1),
                None => running.retain(|&other| other != thread),
            }
        }
        Self {
            name,
            tasks,
            work: work.iter().sum(),
            longest: work.into_iter().max().unwrap_or(0),
        }
    }
}
