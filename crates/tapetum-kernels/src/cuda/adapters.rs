//! The low-rank terms of adapters. Two kernels add those of all the rows to a product's sums,
//! whichever adapters the rows have.

use std::sync::Arc;

use super::builder::Builder;
use super::libraries::{Address, NULL};
use super::memory::Buffer;
use super::program::{Argument, Values, words};
use super::queue::Queue;
use crate::handles::Storage;
use crate::{
    AdapterRows, DType, Error, LayerTerms, LowRank, Matrix, PackedAdapter, Tensor, Weights,
};

const THREADS: usize = 128;
/// Each matrix starts at a multiple of this many bytes, so that it can be read in pieces.
const ALIGNMENT: usize = 16;

struct PackedTerm {
    /// These two count bytes from the start of the adapter's buffer.
    down_offset: usize,
    up_offset: usize,
    rank: usize,
    first_output: usize,
    outputs: usize,
}

/// What a [`PackedAdapter`] holds on this backend.
struct Packed {
    buffer: Buffer,
    is_bf16: bool,
    /// The terms of each site.
    layers: Vec<Vec<PackedTerm>>,
}

impl Packed {
    /// This mirrors `Term` in `kernels/adapters.cuh`.
    fn describe(&self, term: &PackedTerm) -> [u64; 4] {
        let values = |offset: usize| Values {
            address: self.buffer.address + offset as u64,
            is_bf16: self.is_bf16,
        };
        [
            values(term.down_offset).word(),
            values(term.up_offset).word(),
            term.rank as u64 | (term.first_output as u64) << 32,
            term.outputs as u64,
        ]
    }
}

pub fn pack(
    queue: &Arc<Queue>,
    dtype: DType,
    layers: &[LayerTerms],
) -> Result<PackedAdapter, Error> {
    let dtype = LowRank::stored_dtype(dtype);
    let mut bytes: Vec<u8> = Vec::new();
    let mut push = |matrix: &Tensor| {
        let offset = bytes.len();
        let mut rounded = Tensor::from_f32(dtype, &matrix.to_f32(), matrix.width());
        bytes.extend_from_slice(rounded.bytes_mut());
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        offset
    };
    let mut packed_layers = Vec::new();
    for layer in layers {
        let pack_term = |term: &LowRank| PackedTerm {
            down_offset: push(&term.down),
            up_offset: push(&term.up.transposed()),
            rank: term.rank(),
            first_output: term.first_output,
            outputs: term.up.rows(),
        };
        packed_layers.push(layer.terms.iter().map(pack_term).collect());
    }
    Ok(PackedAdapter(Storage::new(Packed {
        buffer: Buffer::from_vec(queue, bytes)?,
        is_bf16: dtype == DType::Bf16,
        layers: packed_layers,
    })))
}

/// What the adapters add to one call of a linear layer, as lists on the card.
#[derive(Clone, Copy)]
pub struct Terms {
    /// It has `per_adapter` terms for each adapter.
    table: Address,
    /// Each row's adapter. It is null if all rows have the first.
    choices: Address,
    per_adapter: usize,
    highest_rank: usize,
    most_outputs: usize,
}

impl Terms {
    /// The bytes of scratch memory that a row's products with `down` take.
    pub fn row_bytes(self) -> usize {
        self.per_adapter * self.highest_rank * size_of::<f32>()
    }

    /// The terms of the rows after the first `count`.
    pub fn skip(mut self, count: usize) -> Self {
        if self.choices != NULL {
            self.choices += (count * size_of::<u32>()) as u64;
        }
        self
    }
}

impl Builder {
    /// Returns `None` if no row's adapter changes the layer.
    pub fn list_terms(
        &mut self,
        adapters: &AdapterRows,
        input: &Matrix,
        weights: &Weights,
    ) -> Option<Terms> {
        let site = adapters.site_of(weights, input)?;
        let packed = adapters.adapters.iter();
        let packed: Vec<&Packed> = packed.map(|adapter| adapter.0.get()).collect();
        let all_terms = packed.iter().flat_map(|adapter| &adapter.layers[site]);
        let highest_rank = all_terms.clone().map(|term| term.rank).max()?;
        let most_outputs = all_terms.map(|term| term.outputs).max()?;
        let counts = packed.iter().map(|adapter| adapter.layers[site].len());
        let per_adapter = counts.max()?;

        let mut table = vec![[0; 4]; packed.len() * per_adapter];
        for (adapter, entries) in packed.iter().zip(table.chunks_mut(per_adapter)) {
            for (entry, term) in entries.iter_mut().zip(&adapter.layers[site]) {
                *entry = adapter.describe(term);
            }
        }
        Some(Terms {
            table: self.list(&table),
            choices: match &adapters.choices {
                Some(choices) => self.list(choices),
                None => NULL,
            },
            per_adapter,
            highest_rank,
            most_outputs,
        })
    }

    /// Adds the terms of `rows` rows of `source` to their `sums`, which have a gated layer's two
    /// halves side by side. The layer's own product is done with the slab by now.
    pub fn add_terms(
        &mut self,
        terms: Terms,
        weights: &Weights,
        source: Values,
        rows: usize,
        sums: Values,
    ) {
        let Terms {
            table,
            choices,
            per_adapter,
            highest_rank,
            most_outputs,
        } = terms;
        let reduced = self.scratch.slab.address;
        let inputs = weights.inputs;
        let grid = [rows, highest_rank.div_ceil(THREADS / 32), per_adapter];
        let arguments = words![table, choices, source, inputs, reduced, highest_rank];
        self.launch("reduce_for_adapters", grid, THREADS, arguments);

        let width = weights.cost() / inputs;
        let grid = [rows, most_outputs.div_ceil(8 * THREADS), per_adapter];
        let arguments = words![table, choices, reduced, highest_rank, sums, width];
        self.launch("add_adapters", grid, THREADS, arguments);
    }
}
