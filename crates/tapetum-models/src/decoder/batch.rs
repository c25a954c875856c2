//! The rows of one step.

use std::ops::Range;
use std::sync::Arc;

use tapetum_kernels::{Backend, Matrix, PagedRun, StateSegment, Weights};

use crate::{Adapter, Features};

/// The pages of the KV cache come from two pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// A sequence keeps these for all its tokens.
    Full,
    /// Layers with a sliding window have these, and a sequence keeps only those that they still see.
    Sliding,
}

/// Where the rows that pad a step keep what they compute. No sequence has these pages or this slot.
#[derive(Clone, Copy, Default)]
pub(super) struct Spares {
    pub page: [u32; 1],
    /// It is `None` without a pool for sliding windows.
    pub sliding_page: Option<[u32; 1]>,
    pub slot: u32,
}

/// Rows of a batch that take a tile's features, from its row `first` on. With cross-attention they attend to them
/// instead.
pub struct FeatureRows<'a> {
    pub rows: Range<usize>,
    pub features: &'a Features,
    pub first: usize,
}

/// `tokens`, `positions`, `frequency_sets` and `visible` have one entry a row.
#[derive(Default)]
pub struct Batch<'a> {
    pub tokens: Vec<u32>,
    /// Whether `tokens` holds indices into the latest draws, whose tokens are still on the accelerator.
    pub follows_draws: bool,
    /// A position is a time, a height and a width. Text has the same value on all three.
    pub positions: Vec<[u32; 3]>,
    /// See [`DecoderConfig::frequency_set`](super::DecoderConfig::frequency_set).
    pub frequency_sets: Vec<usize>,
    /// Each range starts at the row's own index in its sequence. It ends at the next index or, with two-way attention,
    /// at the end of the row's picture.
    pub visible: Vec<Range<usize>>,
    pub runs: Vec<PagedRun<'a>>,
    /// The same runs with their pages of [`PoolKind::Sliding`], if the model has that pool. An entry of a page that no
    /// row sees may name any page.
    pub sliding_runs: Vec<PagedRun<'a>>,
    /// The rows' way through the recurrent states. It is empty for a model that has none.
    pub states: Vec<StateSegment>,
    pub features: Vec<FeatureRows<'a>>,
    /// The adapter of each row. It may be empty if no row has one.
    pub adapters: Vec<Option<&'a Arc<Adapter>>>,
    /// The only rows whose logits may be asked for, in order. A decode step has those of all its rows anyway.
    pub wanted_rows: Vec<u32>,
}

impl<'a> Batch<'a> {
    pub(super) fn rows(&self) -> usize {
        self.positions.len()
    }

    pub(super) fn runs_in(&self, pool: PoolKind) -> &[PagedRun<'a>] {
        match pool {
            PoolKind::Full => &self.runs,
            PoolKind::Sliding => &self.sliding_runs,
        }
    }

    /// Whether each sequence has one row, and none reads features.
    pub(super) fn is_decode(&self) -> bool {
        self.features.is_empty() && self.runs.len() == self.rows()
    }

    pub(super) fn wants_feature_rows(&self) -> bool {
        let is_wanted = |row: usize| self.wanted_rows.binary_search(&(row as u32)).is_ok();
        self.features
            .iter()
            .flat_map(|tile| tile.rows.clone())
            .any(is_wanted)
    }

    pub(super) fn has_adapters(&self) -> bool {
        self.adapters.iter().any(Option::is_some)
    }

    /// Writes each token's row of an embedding table, times `scale`.
    pub(super) fn look_up(
        &self,
        backend: &dyn Backend,
        table: &Weights,
        scale: f32,
        out: &mut Matrix,
    ) {
        match backend.accelerator() {
            Some(accelerator) if self.follows_draws => {
                accelerator.lookup_drawn(table, &self.tokens, scale, out);
            }
            _ => backend.lookup(table, &self.tokens, scale, out),
        }
    }

    /// Returns a batch of the wanted rows alone, for layers that neither embed tokens nor keep any state.
    pub(super) fn of_wanted_rows(&self) -> Self {
        let mut wanted = Self::default();
        let mut rows = self.wanted_rows.iter().map(|&row| row as usize).peekable();
        for (index, run) in self.runs.iter().enumerate() {
            let first = wanted.rows();
            while let Some(row) = rows.next_if(|row| run.rows.contains(row)) {
                wanted.positions.push(self.positions[row]);
                wanted.frequency_sets.push(self.frequency_sets[row]);
                wanted.visible.push(self.visible[row].clone());
                wanted.adapters.extend(self.adapters.get(row));
            }
            if wanted.rows() == first {
                continue;
            }
            let rows = first..wanted.rows();
            let start = wanted.visible[first].start;
            let narrowed = |run: &PagedRun<'a>| PagedRun {
                rows: rows.clone(),
                start,
                pages: run.pages,
            };
            wanted.runs.push(narrowed(run));
            wanted
                .sliding_runs
                .extend(self.sliding_runs.get(index).map(narrowed));
        }
        wanted
    }

    /// Adds rows up to `rows`. Each is the first token of a sequence of its own.
    pub(super) fn pad(&mut self, rows: usize, spares: &'a Spares) {
        for row in self.rows()..rows {
            self.states.push(StateSegment {
                rows: row..row + 1,
                from: None,
                to: spares.slot,
            });
            let run = |pages: &'a [u32; 1]| PagedRun {
                rows: row..row + 1,
                start: 0,
                pages,
            };
            self.runs.push(run(&spares.page));
            self.sliding_runs
                .extend(spares.sliding_page.as_ref().map(run));
        }
        self.tokens.resize(rows, 0);
        self.positions.resize(rows, [0; 3]);
        self.frequency_sets.resize(rows, 0);
        self.visible.resize(rows, 0..1);
    }
}
