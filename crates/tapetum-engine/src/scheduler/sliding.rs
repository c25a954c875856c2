//! The pages of layers with a sliding window, which have a pool of their own.
//!
//! A sequence holds only those that its next tokens see, and those that it is about to write. The
//! ones that it leaves behind stay in the prefix cache until their room is needed. A prefix hit
//! needs the window before its end as well as all the other layers' pages.

use std::ops::Range;

use tapetum_kernels::PAGE_TOKENS;

use super::pages::PagePool;
use super::sequences::Schedulable;

/// The sliding window of a model, and the most that a sequence computes in one step, in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub tokens: usize,
    pub longest_chunk: usize,
}

impl Window {
    /// The most pages that one sequence needs at once. Neither end lies on a page's edge.
    pub fn pages_per_sequence(self) -> usize {
        (self.tokens + self.longest_chunk).div_ceil(PAGE_TOKENS) + 2
    }

    /// The first page that a sequence keeps once it has computed this many tokens. A fork may have
    /// to compute its last page again, so that page's first token counts.
    fn first_kept(self, computed: usize) -> usize {
        let page_start = computed - computed % PAGE_TOKENS;
        (page_start + 1).saturating_sub(self.tokens) / PAGE_TOKENS
    }
}

/// A sequence's share of the pool.
#[derive(Default)]
pub struct SlidingPages {
    /// It has an entry for each of the sequence's pages so far. Those before `first` mean nothing.
    pub table: Vec<u32>,
    first: usize,
}

impl SlidingPages {
    fn held(&self) -> &[u32] {
        &self.table[self.first..]
    }
}

pub struct SlidingPool {
    pub window: Window,
    pub pool: PagePool,
}

impl SlidingPool {
    /// The cached pages that a sequence needs to go on after its first `pages` pages, unless one is
    /// missing.
    pub fn find(&self, sequence: &impl Schedulable, pages: usize) -> Option<Vec<u32>> {
        let seen = self.window.first_kept(pages * PAGE_TOKENS)..pages;
        seen.map(|page| self.pool.find(sequence.page_key(page)?))
            .collect()
    }

    /// How many of the available pages a waiting sequence would come to hold, if it went on after
    /// `cached` pages with those that [`SlidingPool::find`] has `found`.
    pub fn needed(&self, length: usize, cached: usize, found: &[u32]) -> usize {
        let first = self.window.first_kept(cached * PAGE_TOKENS);
        let pages = (length.div_ceil(PAGE_TOKENS) - first).min(self.window.pages_per_sequence());
        let shared = found.iter().filter(|&&page| self.pool.is_used(page));
        pages - shared.count()
    }

    /// Makes a table of `pages` entries, whose last ones are shared with others.
    fn share(&mut self, pages: usize, last: &[u32]) -> SlidingPages {
        for &page in last {
            self.pool.share(page);
        }
        let first = pages - last.len();
        let mut table = vec![0; first];
        table.extend(last);
        SlidingPages { table, first }
    }

    /// Moves a sequence past its first `pages` pages, with those that [`SlidingPool::find`] has
    /// `found`.
    pub fn resume(&mut self, own: &mut SlidingPages, pages: usize, found: &[u32]) {
        let earlier = std::mem::replace(own, self.share(pages, found));
        self.pool.release(earlier.held());
    }

    /// Shares what a parent holds of its first `pages` pages.
    pub fn fork(&mut self, parent: &SlidingPages, pages: usize) -> SlidingPages {
        self.share(pages, &parent.table[parent.first..pages])
    }

    pub fn release(&mut self, own: &mut SlidingPages) {
        self.pool.release(std::mem::take(own).held());
    }

    /// Offers the pages that a sequence has just filled to the prefix cache.
    pub fn publish(
        &mut self,
        own: &mut SlidingPages,
        pages: Range<usize>,
        sequence: &impl Schedulable,
    ) {
        self.pool
            .publish_filled(&mut own.table, pages, |page| sequence.page_key(page));
    }

    /// Lets go of the pages that a sequence no longer sees. The earliest are evicted first.
    pub fn slide(&mut self, own: &mut SlidingPages, computed: usize) {
        while own.first < self.window.first_kept(computed) {
            self.pool.release(&[own.table[own.first]]);
            own.first += 1;
        }
    }
}
