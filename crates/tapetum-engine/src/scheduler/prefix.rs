//! Finds how much of a sequence the prefix cache has, and moves the sequence past that.

use tapetum_kernels::PAGE_TOKENS;

use super::Scheduler;
use super::sequences::{Schedulable, SequenceId};

/// What the prefix cache has of a sequence's next tokens.
#[derive(Default)]
pub struct CacheHit {
    /// The pages that it may skip.
    pub pages: Vec<u32>,
    /// The pages of the sliding window at their end.
    pub sliding_pages: Vec<u32>,
    /// The recurrent state at their end.
    snapshot: Option<u32>,
    /// The number of cached pages after those, which are of no use without a later snapshot.
    pages_without_snapshot: usize,
}

impl Scheduler {
    fn cached_page(&self, sequence: &impl Schedulable, page: usize) -> Option<u32> {
        // The last token is always computed, for its logits.
        let has_last_token = (page + 1) * PAGE_TOKENS >= sequence.length();
        if has_last_token || !sequence.may_use_cache() {
            return None;
        }
        self.pool.find(sequence.page_key(page)?)
    }

    pub(super) fn find_cached(&self, sequence: &impl Schedulable, first_page: usize) -> CacheHit {
        let cached = (first_page..).map_while(|page| self.cached_page(sequence, page));
        let mut hit = CacheHit {
            pages: cached.collect(),
            ..CacheHit::default()
        };
        while !hit.pages.is_empty() {
            let end = first_page + hit.pages.len();
            let window = match &self.sliding {
                Some(sliding) => sliding.find(sequence, end),
                None => Some(Vec::new()),
            };
            let key = sequence.page_key(end - 1);
            let snapshot = self
                .states
                .as_ref()
                .zip(key)
                .and_then(|(states, key)| states.find(key));
            if let Some(sliding_pages) = window
                && (snapshot.is_some() || self.states.is_none())
            {
                hit.sliding_pages = sliding_pages;
                hit.snapshot = snapshot;
                break;
            }
            hit.pages.pop();
            hit.pages_without_snapshot += 1;
        }
        hit
    }

    /// Skips over the sequence's next pages, as far as the prefix cache has them.
    pub(super) fn take_cached_pages(&mut self, id: SequenceId, sequence: &impl Schedulable) {
        let first_page = self.allocations[&id].computed / PAGE_TOKENS;
        let hit = self.find_cached(sequence, first_page);
        let (allocation, pool) = self.allocation_mut(id);
        for (index, &page) in (first_page..).zip(&hit.pages) {
            pool.share(page);
            match allocation.pages.get_mut(index) {
                Some(own) => {
                    pool.release(&[*own]);
                    *own = page;
                }
                None => allocation.pages.push(page),
            }
            let end = (index + 1) * PAGE_TOKENS;
            let seen_before = allocation.computed.max(allocation.preempted_at);
            allocation.cached += end.saturating_sub(seen_before);
            allocation.computed = end;
        }
        if !hit.pages.is_empty()
            && let Some((pages, pool)) = self.sliding_mut(id)
        {
            pool.resume(pages, first_page + hit.pages.len(), &hit.sliding_pages);
        }
        let Some((states, pool)) = self.states_mut(id) else {
            return;
        };
        if let Some(slot) = hit.snapshot {
            pool.resume(states, slot);
        }
        if hit.pages_without_snapshot > 0 {
            let cached_pages = first_page + hit.pages.len() + hit.pages_without_snapshot;
            states.set_branch_point(cached_pages * PAGE_TOKENS);
        }
    }
}
