//! A model of text whose keys and values are a running hash of the tokens. A page that is wrong,
//! stale or overwritten changes every later logit. If it is given slots, it keeps the same hash as
//! a recurrent state too, and if it is given a window, in the pages of a sliding layer. It panics if
//! either is ever another.

use std::sync::{Arc, LazyLock};

use tapetum_kernels::cpu::Threads;
use tapetum_kernels::sampling::{Sampler, top};
use tapetum_kernels::{Draw, DrawResult, PAGE_TOKENS, PagedRun, Pending, StateSegment};
use tapetum_models::{Batch, PoolKind};

use super::Runner;
use crate::pictures::{FeatureHandle, FeatureRequest};
use crate::scheduler::{Budget, PageCopy};

/// Only this many tokens are likely, so answers repeat themselves and speculation has something to
/// find.
const LIKELY_TOKENS: usize = 3;
const FIRST_LIKELY_TOKEN: usize = 100;

pub struct FakeRunner {
    vocabulary: usize,
    cache: Vec<u64>,
    slots: Vec<u64>,
    window: usize,
    sliding_cache: Vec<u64>,
    /// With one, it drafts the token that a greedy draw will give.
    pub has_draft_layer: bool,
    /// The number of batches so far.
    pub steps: usize,
    /// There is one hash for each row of the last batch.
    hashes: Vec<u64>,
    run_ends: Vec<usize>,
    logits: Vec<Vec<f32>>,
    latest_draws: Vec<u32>,
    /// The number of rows in all batches so far.
    pub rows: usize,
    /// How many of those took their tokens from the latest draws.
    pub rows_ahead: usize,
}

fn mix(state: u64, token: u32) -> u64 {
    (state ^ u64::from(token))
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(23)
        | 1
}

fn logits_of(state: u64, vocabulary: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(state);
    let mut logits = vec![-20.0; vocabulary];
    logits[FIRST_LIKELY_TOKEN..][..LIKELY_TOKENS].fill_with(|| random.f32());
    logits[FIRST_LIKELY_TOKEN] += 0.5;
    logits
}

/// What the model gives after these tokens, computed without any cache.
pub fn logits_after(tokens: &[u32], vocabulary: usize) -> Vec<f32> {
    logits_of(tokens.iter().copied().fold(0, mix), vocabulary)
}

/// Where a token of a run is in a cache.
fn place(run: &PagedRun<'_>, index: usize) -> usize {
    run.pages[index / PAGE_TOKENS] as usize * PAGE_TOKENS + index % PAGE_TOKENS
}

impl FakeRunner {
    pub fn new(vocabulary: usize, budget: Budget) -> Self {
        Self {
            vocabulary,
            cache: vec![0; budget.pages * PAGE_TOKENS],
            slots: vec![0; budget.state_slots],
            window: budget.window.map_or(0, |window| window.tokens),
            sliding_cache: vec![0; budget.sliding_pages * PAGE_TOKENS],
            has_draft_layer: false,
            steps: 0,
            hashes: Vec::new(),
            run_ends: Vec::new(),
            logits: Vec::new(),
            latest_draws: Vec::new(),
            rows: 0,
            rows_ahead: 0,
        }
    }

    /// Like attention, it writes all the rows before it reads their windows.
    fn check_windows(&mut self, batch: &Batch<'_>) {
        for run in &batch.sliding_runs {
            for (index, row) in (run.start..).zip(run.rows.clone()) {
                self.sliding_cache[place(run, index)] = self.hashes[row];
            }
        }
        assert_eq!(batch.sliding_runs.len(), batch.runs.len());
        for (run, sliding) in batch.runs.iter().zip(&batch.sliding_runs) {
            let first_seen = (run.start + 1).saturating_sub(self.window);
            let mut hash = 0;
            for index in 0..run.start + run.rows.len() {
                hash = mix(hash, self.cache[place(run, index)] as u32);
                let is_right =
                    index < first_seen || self.sliding_cache[place(sliding, index)] == hash;
                assert!(is_right, "a page of a sliding window is wrong");
            }
        }
    }

    fn advance_states(&mut self, tokens: &[u32], segments: &[StateSegment]) {
        let mut hashes = Vec::new();
        for (index, segment) in segments.iter().enumerate() {
            // Sequences run side by side, so none may read what a later one writes.
            let is_own = |later: &StateSegment| later.rows.start < self.run_end(segment.rows.start);
            let mut others = segments[index + 1..].iter().filter(|later| !is_own(later));
            assert!(others.all(|other| other.to != segment.to && Some(other.to) != segment.from));

            let mut state = segment.from.map_or(0, |slot| self.slots[slot as usize]);
            for &token in &tokens[segment.rows.clone()] {
                state = mix(state, token);
                hashes.push(state);
            }
            self.slots[segment.to as usize] = state;
        }
        assert_eq!(hashes, self.hashes, "a recurrent state is wrong");
    }

    /// The end of the rows of the sequence that has this row of the last batch.
    fn run_end(&self, row: usize) -> usize {
        let mut ends = self.run_ends.iter().copied();
        ends.find(|&end| end > row).expect("every row is in a run")
    }
}

impl Runner for FakeRunner {
    fn forward(&mut self, batch: Batch<'_>) {
        let mut tokens = batch.tokens.clone();
        self.steps += 1;
        self.rows += tokens.len();
        if batch.follows_draws {
            self.rows_ahead += tokens.len();
            tokens = tokens
                .iter()
                .map(|&draw| self.latest_draws[draw as usize])
                .collect();
        }
        self.hashes.clear();
        self.logits.clear();
        self.run_ends = batch.runs.iter().map(|run| run.rows.end).collect();
        for run in &batch.runs {
            let slot = |index: usize| place(run, index);
            for (index, row) in (run.start..).zip(run.rows.clone()) {
                self.cache[slot(index)] = u64::from(tokens[row]);
                // Like attention, it reads every earlier token from the cache.
                let earlier = (0..=index).map(|index| self.cache[slot(index)] as u32);
                self.hashes.push(earlier.fold(0, mix));
            }
        }
        if self.window > 0 {
            self.check_windows(&batch);
        }
        if !self.slots.is_empty() {
            self.advance_states(&tokens, &batch.states);
        }
    }

    fn max_logit_rows(&self) -> usize {
        7
    }

    fn compute_logits(&mut self, rows: &[u32]) -> Vec<u32> {
        self.logits = rows
            .iter()
            .map(|&row| logits_of(self.hashes[row as usize], self.vocabulary))
            .collect();
        (0..rows.len() as u32).collect()
    }

    fn draw(&mut self, draws: &[Draw]) -> Pending<Vec<DrawResult>> {
        let mut sampler = Sampler::default();
        let results: Vec<_> = draws
            .iter()
            .map(|draw| sampler.draw(&self.logits[draw.row as usize], draw))
            .collect();
        self.latest_draws = results
            .iter()
            .map(|result| result.as_ref().map_or(0, |drawn| drawn.token))
            .collect();
        Pending::ready(results)
    }

    fn threads(&self) -> &Threads {
        static THREADS: LazyLock<Threads> = LazyLock::new(|| Threads::new(3).unwrap());
        &THREADS
    }

    fn read_logits(&mut self, row: u32) -> Vec<f32> {
        self.logits[row as usize].clone()
    }

    fn has_draft_layer(&self) -> bool {
        self.has_draft_layer
    }

    fn draft(&mut self, batch: &Batch<'_>, sources: &[u32]) -> Vec<Option<u32>> {
        let likeliest = |&row: &u32| {
            let row = row as usize;
            let state = mix(self.hashes[sources[row] as usize], batch.tokens[row]);
            Some(top(&logits_of(state, self.vocabulary), 1)[0].0)
        };
        batch.wanted_rows.iter().map(likeliest).collect()
    }

    fn copy_page(&mut self, copy: PageCopy) {
        let cache = match copy.pool {
            PoolKind::Full => &mut self.cache,
            PoolKind::Sliding => &mut self.sliding_cache,
        };
        let first = copy.from as usize * PAGE_TOKENS;
        cache.copy_within(first..first + PAGE_TOKENS, copy.to as usize * PAGE_TOKENS);
    }

    /// Its pictures are never ready.
    fn request_features(&mut self, _: FeatureRequest) -> Arc<FeatureHandle> {
        Arc::default()
    }

    fn encode_pictures(&mut self) -> bool {
        false
    }

    fn end_step(&mut self) {}
}
