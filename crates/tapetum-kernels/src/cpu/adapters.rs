//! The low-rank terms of adapters. One parallel loop reduces every row with its own adapter's `down`.
//! Each block of the layer's own product then adds the products with `up` to its sums.
//!
//! Both matrices lie in *panels*. A panel has one vector's worth of outputs, and is contiguous along
//! the sum, two terms to a step.

use std::ops::Range;

use half::bf16;

use super::memory::{Disjoint, Region, values};
use super::pool::Pool;
use crate::backend::NO_ADAPTER;
use crate::handles::Storage;
use crate::simd::Simd;
use crate::{AdapterRows, DType, Error, LayerTerms, LowRank, Matrix, PackedAdapter, Weights};

/// The rows that go through a panel together.
const TILE_ROWS: usize = 4;
/// The most rows in one task of the reduction.
const TASK_ROWS: usize = 8 * TILE_ROWS;
/// How far ahead of a product its panels are prefetched. They are too short for the CPU to learn
/// their stream in time.
const PREFETCH_BYTES: usize = 2048;

/// Panels of equal length, one after another, among an adapter's words.
#[derive(Clone, Copy, Default)]
struct Panels {
    first_word: usize,
    panel_words: usize,
}

struct PackedTerm {
    /// Its columns among a row's reduced values.
    ranks: Range<usize>,
    /// The vectors of outputs that it reaches into. Each has a panel of `up`.
    vectors: Range<usize>,
    /// In a gated layer, it is 0 for the gates and 1 for what they multiply.
    half: usize,
    up: Panels,
}

#[derive(Default)]
struct PackedLayer {
    /// The terms read one input, so their `down` matrices are stacked.
    down: Panels,
    down_vectors: usize,
    terms: Vec<PackedTerm>,
}

/// What a [`PackedAdapter`] holds on this backend.
struct Packed {
    /// With bf16, a word has a step's two terms. With f32, a step is two vectors.
    is_bf16: bool,
    words: Region,
    /// There is one for each site.
    layers: Vec<PackedLayer>,
}

impl Packed {
    fn panel(&self, panels: Panels, index: usize) -> &[f32] {
        let first = panels.first_word + index * panels.panel_words;
        &self.words.values()[first..][..panels.panel_words]
    }
}

struct Packer {
    lanes: usize,
    is_bf16: bool,
    words: Vec<u32>,
}

impl Packer {
    /// Appends a matrix of `[outputs, terms]`. Zeros fill its last panel and its last step.
    fn push(&mut self, matrix: &[f32], terms: usize) -> Panels {
        let first_word = self.words.len();
        let panels = matrix.chunks(self.lanes * terms);
        let count = panels.len();
        for panel in panels {
            let weight = |lane: usize, term: usize| match panel.get(lane * terms + term) {
                Some(&weight) if term < terms => weight,
                _ => 0.0,
            };
            let rounded = |lane, term| u32::from(bf16::from_f32(weight(lane, term)).to_bits());
            for even in (0..terms).step_by(2) {
                if self.is_bf16 {
                    let pair = |lane| rounded(lane, even) | rounded(lane, even + 1) << 16;
                    self.words.extend((0..self.lanes).map(pair));
                } else {
                    for term in [even, even + 1] {
                        let bits = |lane| weight(lane, term).to_bits();
                        self.words.extend((0..self.lanes).map(bits));
                    }
                }
            }
        }
        Panels {
            first_word,
            panel_words: (self.words.len() - first_word) / count,
        }
    }

    fn push_layer(&mut self, layer: &LayerTerms) -> PackedLayer {
        let Some(first) = layer.terms.first() else {
            return PackedLayer::default();
        };
        let stacked: Vec<f32> = layer
            .terms
            .iter()
            .flat_map(|term| term.down.to_f32())
            .collect();
        let down = self.push(&stacked, first.down.width());

        let mut terms = Vec::new();
        let mut first_rank = 0;
        for term in &layer.terms {
            let (half, first_output) = match layer.gates {
                Some(gates) => (term.first_output / gates, term.first_output % gates),
                None => (0, term.first_output),
            };
            let end = first_output + term.up.rows();
            // A term may start in the middle of a vector, whose earlier lanes then gain zero.
            let mut up = vec![0.0; first_output % self.lanes * term.rank()];
            up.extend(term.up.to_f32());
            terms.push(PackedTerm {
                ranks: first_rank..first_rank + term.rank(),
                vectors: first_output / self.lanes..end.div_ceil(self.lanes),
                half,
                up: self.push(&up, term.rank()),
            });
            first_rank += term.rank();
        }
        PackedLayer {
            down,
            down_vectors: first_rank.div_ceil(self.lanes),
            terms,
        }
    }
}

/// The adapter has a mapping of its own, so its memory is freed with it.
pub fn pack<S: Simd>(dtype: DType, layers: &[LayerTerms]) -> Result<PackedAdapter, Error> {
    let mut packer = Packer {
        lanes: S::LANES,
        is_bf16: LowRank::stored_dtype(dtype) == DType::Bf16,
        words: Vec::new(),
    };
    let layers = layers
        .iter()
        .map(|layer| packer.push_layer(layer))
        .collect();
    let mut words = Region::reserve(size_of_val(&packer.words[..]))?.with_huge_pages();
    words.values_mut()[..packer.words.len()].copy_from_slice(&packer.words);
    Ok(PackedAdapter(Storage::new(Packed {
        is_bf16: packer.is_bf16,
        words,
        layers,
    })))
}

/// Returns these columns of a tile's rows. A short tile repeats its last row.
#[inline(always)]
fn tile_of<'a>(
    matrix: &'a [f32],
    width: usize,
    rows: &[usize],
    columns: Range<usize>,
) -> [&'a [f32]; TILE_ROWS] {
    std::array::from_fn(|place| {
        let row = rows[place.min(rows.len() - 1)];
        &matrix[row * width..][columns.clone()]
    })
}

#[inline(always)]
fn multiply<S: Simd>(
    simd: S,
    is_bf16: bool,
    rows: [&[f32]; TILE_ROWS],
    panel: &[f32],
) -> [S::Vector; TILE_ROWS] {
    if is_bf16 {
        multiply_steps::<S, 1>(simd, rows, panel)
    } else {
        multiply_steps::<S, 2>(simd, rows, panel)
    }
}

/// Returns each row's products with a panel whose steps have `VECTORS` vectors. The even and the odd
/// terms have sums of their own, which makes enough independent chains to fill the pipelines.
#[inline(always)]
fn multiply_steps<S: Simd, const VECTORS: usize>(
    simd: S,
    rows: [&[f32]; TILE_ROWS],
    panel: &[f32],
) -> [S::Vector; TILE_ROWS] {
    let terms = rows[0].len();
    assert!(rows.iter().all(|row| row.len() == terms));
    let (paired, last) = panel.split_at(terms / 2 * VECTORS * S::LANES);
    let mut even = [simd.splat(0.0); TILE_ROWS];
    let mut odd = even;
    for (step, words) in paired.chunks_exact(VECTORS * S::LANES).enumerate() {
        let weights = load_step(simd, words);
        for place in 0..TILE_ROWS {
            // SAFETY: there are `terms / 2` steps, and each row has `terms` values.
            let pair = unsafe { rows[place].get_unchecked(2 * step..2 * step + 2) };
            even[place] = simd.mul_add(simd.splat(pair[0]), weights[0], even[place]);
            odd[place] = simd.mul_add(simd.splat(pair[1]), weights[1], odd[place]);
        }
    }
    if !last.is_empty() {
        let [weights, _] = load_step(simd, last);
        for place in 0..TILE_ROWS {
            even[place] = simd.mul_add(simd.splat(rows[place][terms - 1]), weights, even[place]);
        }
    }
    for place in 0..TILE_ROWS {
        even[place] = simd.add(even[place], odd[place]);
    }
    even
}

/// Returns the weights of a step's two terms.
#[inline(always)]
fn load_step<S: Simd>(simd: S, words: &[f32]) -> [S::Vector; 2] {
    simd.prefetch(words.as_ptr().wrapping_byte_add(PREFETCH_BYTES).cast());
    let first = simd.read(words, 0.0);
    if words.len() == S::LANES {
        simd.split_bf16(first)
    } else {
        [first, simd.read(&words[S::LANES..], 0.0)]
    }
}

/// The rows of a product that have one adapter.
struct Group<'a> {
    adapter: &'a Packed,
    layer: &'a PackedLayer,
    /// They are in rising order.
    rows: Vec<usize>,
}

/// Returns a group for each adapter that changes the layer.
fn groups<'a>(adapters: &'a AdapterRows, input: &Matrix, weights: &Weights) -> Vec<Group<'a>> {
    let Some(site) = adapters.site_of(weights, input) else {
        return Vec::new();
    };
    let mut groups = Vec::new();
    for adapter in &adapters.adapters {
        let adapter: &Packed = adapter.0.get();
        groups.push(Group {
            adapter,
            layer: &adapter.layers[site],
            rows: Vec::new(),
        });
    }
    for row in 0..input.rows() {
        let choice = adapters.choices.as_ref().map_or(0, |choices| choices[row]);
        if choice != NO_ADAPTER {
            groups[choice as usize].rows.push(row);
        }
    }
    groups.retain(|group| !group.layer.terms.is_empty());
    groups
}

/// Whether the adapter of any row changes the layer.
pub fn changes(adapters: &AdapterRows, input: &Matrix, weights: &Weights) -> bool {
    !groups(adapters, input, weights).is_empty()
}

/// What the adapters add to one call of a linear layer.
pub struct Terms<'a> {
    groups: Vec<Group<'a>>,
    is_gated: bool,
    /// `[rows, width]`: each row's products with its adapter's `down`.
    reduced: Vec<f32>,
    width: usize,
}

impl<'a> Terms<'a> {
    /// Returns `None` if no row's adapter changes the layer.
    pub fn reduce<S: Simd>(
        simd: S,
        pool: &Pool,
        adapters: &'a AdapterRows,
        input: &Matrix,
        weights: &Weights,
    ) -> Option<Self> {
        let groups = groups(adapters, input, weights);
        let width = groups.iter().map(|group| group.layer.down_vectors).max()? * S::LANES;
        let mut tasks = Vec::new();
        for group in &groups {
            for rows in group.rows.chunks(TASK_ROWS) {
                tasks.extend((0..group.layer.down_vectors).map(|vector| (group, rows, vector)));
            }
        }

        let inputs = input.width();
        let input_values = values(input);
        let mut reduced = vec![0.0; input.rows() * width];
        let out = Disjoint::new(&mut reduced);
        let cost = |task: usize| tasks[task].1.len() * inputs * S::LANES;
        pool.run_costed("adapters", tasks.len(), cost, |task, _| {
            let (Group { adapter, layer, .. }, rows, vector) = tasks[task];
            let panel = adapter.panel(layer.down, vector);
            simd.enter(
                #[inline(always)]
                || {
                    for rows in rows.chunks(TILE_ROWS) {
                        let tile = tile_of(input_values, inputs, rows, 0..inputs);
                        let products = multiply(simd, adapter.is_bf16, tile, panel);
                        for (row, product) in rows.iter().zip(products) {
                            // SAFETY: each vector of each row belongs to one task.
                            let out =
                                unsafe { out.part(row * width + vector * S::LANES, S::LANES) };
                            simd.write(out, product);
                        }
                    }
                },
            );
        });
        Some(Self {
            groups,
            is_gated: weights.gated,
            reduced,
            width,
        })
    }

    /// Adds the terms to the sums of a block. Each of its `rows` has two vectors for each of its
    /// `strips`, which in a gated layer are some gates and then what they multiply.
    #[inline(never)]
    pub fn add<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        strips: Range<usize>,
        sums: &mut [f32],
    ) {
        let row_stride = 2 * strips.len() * S::LANES;
        let (block_vectors, vector_stride) = if self.is_gated {
            (strips, 2 * S::LANES)
        } else {
            (2 * strips.start..2 * strips.end, S::LANES)
        };
        for group in &self.groups {
            let rows_before = |end: usize| group.rows.partition_point(|&row| row < end);
            let own_rows = &group.rows[rows_before(rows.start)..rows_before(rows.end)];
            for term in &group.layer.terms {
                let first = term.vectors.start.max(block_vectors.start);
                let end = term.vectors.end.min(block_vectors.end);
                let adapter = group.adapter;
                simd.enter(
                    #[inline(always)]
                    || {
                        for tile_rows in own_rows.chunks(TILE_ROWS) {
                            let ranks = term.ranks.clone();
                            let tile = tile_of(&self.reduced, self.width, tile_rows, ranks);
                            for vector in first..end {
                                let panel = adapter.panel(term.up, vector - term.vectors.start);
                                let products = multiply(simd, adapter.is_bf16, tile, panel);
                                let column = (vector - block_vectors.start) * vector_stride
                                    + term.half * S::LANES;
                                for (row, product) in tile_rows.iter().zip(products) {
                                    let first_sum = (row - rows.start) * row_stride + column;
                                    let sums = &mut sums[first_sum..][..S::LANES];
                                    simd.write(sums, simd.add(simd.read(sums, 0.0), product));
                                }
                            }
                        }
                    },
                );
            }
        }
    }
}
