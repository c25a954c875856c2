//! The [`Backend`] for one vector type: checks shapes, picks the storage format, and calls the
//! kernels.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::adapters::{self, Terms};
use super::attention::paged::Paged;
use super::attention::segments::Segments;
use super::attention::{FloatPages, IntegerPages, PageLayout, indexer};
use super::experts::Experts;
use super::format::{Bfloat16Pairs, Float32, uses_pairs, with_format};
use super::linear::Linear;
use super::memory::{Arena, Buffer, Disjoint, Region, values, values_mut};
use super::pool::Pool;
use super::quantized::Kind;
use super::rows::{self, for_each_piece, for_each_row};
use super::weights::{self, Column, Encoding, Packed};
use super::{convolution, delta_rule, draws, integers, quantized};
use crate::backend::clamp_in_passes;
use crate::blocks::Blocks;
use crate::handles::Storage;
use crate::simd::Simd;
use crate::{
    Activation, AdapterRows, Backend, Capabilities, ClampSpace, ClampedLinear, Columns,
    Convolution, DType, DeltaRule, Draw, DrawResult, Error, Finish, Fused, Heads, Indexer, KvCache,
    KvShape, LayerTerms, Matrix, Memory, Mixture, MixtureSpace, Norm, Operations, PAGE_TOKENS,
    PackedAdapter, PagedBatch, PatchFormat, PatchSource, Pending, Placement, Pointwise, Position,
    Precision, Rotary, Segment, States, Tap, Tensor, Weights, ZERO_ROW,
};

#[derive(Clone)]
pub struct CpuBackend<S> {
    simd: S,
    name: &'static str,
    dtype: DType,
    /// Whether products that would take floats take 16-bit integers.
    uses_integers: bool,
    pool: Arc<Pool>,
    arena: Arc<Arena>,
    /// It holds the packed keys and values of attention without a cache, or the partials of
    /// attention with one.
    attention_buffer: Arc<Mutex<Buffer>>,
    adapters: AdapterRows,
}

impl<S: Simd> CpuBackend<S> {
    pub fn new(simd: S, name: &'static str, dtype: DType, pool: Arc<Pool>) -> Self {
        Self {
            simd,
            name,
            dtype,
            uses_integers: false,
            pool,
            arena: Arc::default(),
            attention_buffer: Arc::default(),
            adapters: AdapterRows::default(),
        }
    }

    pub fn with_integers(self, uses_integers: bool) -> Self {
        Self {
            uses_integers,
            ..self
        }
    }

    fn attention_buffer(&self) -> MutexGuard<'_, Buffer> {
        let buffer = self.attention_buffer.lock();
        buffer.unwrap_or_else(PoisonError::into_inner)
    }

    fn rotate_fused(&self, fused: &mut Fused<'_>) {
        if let Some(angles) = fused.angles {
            let rotated_heads = fused.heads.query + fused.heads.key_value;
            self.rotate(fused.matrix, rotated_heads, angles);
        }
    }

    /// Packs a layer whose output columns come from the rows of `parts`, in the order of `columns`.
    fn pack_columns(
        &self,
        parts: &[&Tensor],
        columns: &[Option<Column<'_>>],
        gated: bool,
    ) -> Result<Weights, Error> {
        let inputs = parts[0].width();
        let stored = parts[0].dtype();
        assert!(parts.iter().all(|part| part.width() == inputs));
        // Widening is exact, so float32 leaves 16-bit weights as they are and reads half the bytes.
        let keeps_stored_type =
            self.dtype == DType::F32 && parts.iter().all(|part| part.dtype() == stored);
        let dtype = if keeps_stored_type {
            stored
        } else {
            self.dtype
        };
        let simd = self.simd;
        let pool = &self.pool;
        let arena = &self.arena;
        let packed = match Blocks::plan(parts) {
            Some(blocks) => {
                let byte_inputs = parts[0]
                    .quantized()
                    .is_some_and(|quantized| quantized.byte_inputs);
                let kind = Kind::choose(simd, blocks.code, self.dtype, byte_inputs);
                quantized::pack::<S>(pool, arena, columns, blocks, kind)
            }
            None if self.uses_integers => {
                integers::pack(simd.without_pairs(), pool, arena, columns, inputs)
            }
            None => {
                with_format!(
                    dtype,
                    uses_pairs::<S>(self.dtype),
                    |F| weights::pack::<S, F>(simd, pool, arena, columns, inputs)
                )
            }
        }?;
        let outputs = if gated {
            parts[0].rows()
        } else {
            columns.len()
        };
        let bytes = packed.values.values::<u8>().len();
        Ok(Weights {
            inputs,
            outputs,
            gated,
            bytes,
            site: None,
            storage: Storage::new(packed),
        })
    }
}

impl<S: Simd> Backend for CpuBackend<S> {
    fn describe(&self) -> String {
        let threads = self.pool.threads();
        let dot = match self.simd.multiplies_bytes() {
            true if cfg!(target_arch = "aarch64") => " with dot products",
            true => " with VNNI",
            false => "",
        };
        let plural = if threads == 1 { "" } else { "s" };
        let products = if self.uses_integers {
            "int16 products, KV cache in "
        } else {
            ""
        };
        format!(
            "CPU ({}{dot}, {threads} thread{plural}), {products}{}",
            self.name, self.dtype
        )
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_asynchronous: false,
            is_batch_invariant: true,
            memory_bound_rows: 6,
            rounds_to_integers: self.uses_integers,
        }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn pack_adapter(&self, layers: &[LayerTerms]) -> Result<PackedAdapter, Error> {
        adapters::pack::<S>(self.dtype, layers)
    }

    fn with_adapters(&self, adapters: AdapterRows) -> Arc<dyn Backend> {
        Arc::new(Self {
            adapters,
            ..self.clone()
        })
    }

    fn all_reduce(&self, parts: &mut [(&dyn Backend, &mut Matrix)]) {
        let ((_, total), others) = parts.split_first_mut().expect("there is a rank");
        for (_, part) in others.iter() {
            self.add(part, total);
        }
        for (_, part) in others {
            values_mut(part).copy_from_slice(values(total));
        }
    }
}

impl<S: Simd> Memory for CpuBackend<S> {
    fn matrix(&self, capacity: usize) -> Result<Matrix, Error> {
        let region = Region::reserve(capacity * size_of::<f32>())?.with_huge_pages();
        Ok(Matrix::new(capacity, Storage::new(region)))
    }

    fn packed_bytes(&self, tensor: &Tensor) -> usize {
        let count = tensor.rows() * tensor.width();
        match tensor.precision() {
            Precision::Float(_) if self.uses_integers => {
                integers::packed_bytes(tensor.rows(), tensor.width())
            }
            Precision::Float(dtype) => count * dtype.bytes().min(self.dtype.bytes()),
            Precision::Codes(code, group) => {
                // A row that is not a whole number of the largest blocks often takes blocks of half
                // that size.
                let num_blocks = count / group.min(Blocks::MAX_SIZE / 2);
                // Each block has a factor in f32 and a zero in bf16.
                count * code.bits() / 8 + num_blocks * 6
            }
        }
    }

    fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights, Error> {
        let mut columns = Vec::new();
        for &tensor in parts {
            for row in 0..tensor.rows() {
                let bias = bias.map_or(0.0, |bias| bias[columns.len()]);
                columns.push(Some(Column { tensor, row, bias }));
            }
        }
        self.pack_columns(parts, &columns, false)
    }

    fn pack_gated(
        &self,
        gate: &Tensor,
        up: &Tensor,
        bias: Option<&[f32]>,
    ) -> Result<Weights, Error> {
        let outputs = gate.rows();
        assert_eq!(outputs, up.rows());
        // Each strip holds one vector of gates, and then the same outputs of the up projection.
        let column = |index: usize| {
            let half = index / S::LANES % 2;
            let row = index / (2 * S::LANES) * S::LANES + index % S::LANES;
            (row < outputs).then(|| Column {
                tensor: [gate, up][half],
                row,
                bias: bias.map_or(0.0, |bias| bias[half * outputs + row]),
            })
        };
        let columns: Vec<_> = (0..2 * outputs.next_multiple_of(S::LANES))
            .map(column)
            .collect();
        self.pack_columns(&[gate, up], &columns, true)
    }

    fn kv_page_bytes(&self, shape: KvShape) -> usize {
        let layout = with_format!(self.dtype, false, |F| PageLayout::new::<S, F>(
            PAGE_TOKENS,
            shape.head_size
        ));
        shape.layers * shape.heads * layout.length * self.dtype.bytes()
    }

    fn kv_cache(&self, shape: KvShape, pages: usize) -> Result<KvCache, Error> {
        let region = Region::reserve(pages * self.kv_page_bytes(shape))?.with_huge_pages();
        Ok(KvCache {
            shape,
            pages,
            storage: Storage::new(region),
        })
    }

    fn upload(&self, values: &[f32], width: usize, out: &mut Matrix) {
        out.reshape(values.len() / width, width);
        values_mut(out).copy_from_slice(values);
    }
}

impl<S: Simd> Operations for CpuBackend<S> {
    fn download(&self, matrix: &Matrix, out: &mut Vec<f32>) {
        values(matrix).clone_into(out);
    }

    fn cut_patches(&self, sources: &[PatchSource<'_>], format: &PatchFormat, out: &mut Matrix) {
        let patches: Vec<_> = sources
            .iter()
            .flat_map(|source| source.patches.iter().map(move |&patch| (source, patch)))
            .collect();
        out.reshape(patches.len(), format.width());
        for_each_row(&self.pool, values_mut(out), format.width(), |index, row| {
            let (source, patch) = patches[index];
            format.cut(source, patch, row);
        });
    }

    fn blend_rows(&self, table: &Matrix, taps: &[Tap], count: usize, out: &mut Matrix) {
        let width = table.width();
        out.reshape(taps.len() / count, width);
        for_each_row(&self.pool, values_mut(out), width, |index, row| {
            row.fill(0.0);
            for tap in &taps[index * count..][..count] {
                let entry = &values(table)[tap.row as usize * width..][..width];
                for (sum, value) in row.iter_mut().zip(entry) {
                    *sum += value * tap.weight;
                }
            }
        });
    }

    fn lookup(&self, table: &Weights, rows: &[u32], scale: f32, out: &mut Matrix) {
        assert!(!table.gated && rows.iter().all(|&row| (row as usize) < table.outputs));
        let packed: &Packed = table.storage.get();
        out.reshape(rows.len(), table.inputs);
        for_each_row(&self.pool, values_mut(out), table.inputs, |index, out| {
            let row = rows[index] as usize;
            match &packed.encoding {
                Encoding::Floats(dtype) => {
                    with_format!(dtype, uses_pairs::<S>(self.dtype), |F| weights::read_row::<
                        S,
                        F,
                    >(
                        packed, row, scale, out
                    ));
                }
                Encoding::Integers { factors } => {
                    integers::read_row::<S>(packed, factors, row, scale, out);
                }
                Encoding::Codes(blocks, kind) => {
                    quantized::read_row::<S>(packed, blocks, *kind, row, scale, out);
                }
            }
        });
    }

    fn linear(&self, input: &Matrix, weights: &Weights, finish: Finish, out: &mut Matrix) {
        weights.shape_output(input, finish, out);
        let terms = Terms::reduce(self.simd, &self.pool, &self.adapters, input, weights);
        let linear = Linear {
            simd: self.simd,
            dtype: self.dtype,
            input: values(input),
            weights,
            finish,
            bounds: None,
            terms: terms.as_ref(),
            out: Disjoint::new(values_mut(out)),
            out_stride: weights.outputs,
        };
        linear.run(&self.pool);
    }

    fn clamped_linear(
        &self,
        input: &Matrix,
        layer: &ClampedLinear,
        space: &mut ClampSpace,
        out: &mut Matrix,
    ) {
        let weights = &layer.weights;
        let is_quantized = matches!(
            weights.storage.get::<Packed>().encoding,
            Encoding::Codes(..)
        );
        if is_quantized || adapters::changes(&self.adapters, input, weights) {
            return clamp_in_passes(self, input, layer, space, out);
        }
        assert!(input.width() == weights.inputs && input.rows() == out.rows() && !weights.gated);
        assert!(layer.first_column + weights.outputs <= out.width());
        let linear = Linear {
            simd: self.simd,
            dtype: self.dtype,
            input: values(input),
            weights,
            finish: Finish::Store,
            bounds: Some([layer.input_bounds, layer.output_bounds]),
            terms: None,
            out_stride: out.width(),
            out: Disjoint::new(&mut values_mut(out)[layer.first_column..]),
        };
        linear.run(&self.pool);
    }

    fn mix_experts(
        &self,
        input: &Matrix,
        logits: &Matrix,
        mixture: &Mixture,
        mut space: MixtureSpace<'_>,
        out: &mut Matrix,
    ) {
        mixture.shape_output(input, logits, &mut space, out);
        let experts = Experts {
            simd: self.simd,
            dtype: self.dtype,
            pool: &self.pool,
            mixture,
        };
        let taps = experts.run(input, logits, &mut space);
        self.blend_rows(space.outputs, &taps, mixture.router.routes_per_row(), out);
    }

    fn gate(&self, input: &Matrix, activation: Activation, out: &mut Matrix) {
        let width = input.width();
        out.reshape(input.rows(), width / 2);
        for_each_row(&self.pool, values_mut(out), width / 2, |index, row| {
            let input = &values(input)[index * width..][..width];
            rows::gate(self.simd, input, activation, row);
        });
    }

    fn multiply(&self, factors: Columns<'_>, activation: Option<Activation>, out: &mut Matrix) {
        factors.check_covers(out);
        let width = out.width();
        for_each_row(&self.pool, values_mut(out), width, |index, row| {
            let first = index * factors.matrix.width() + factors.first;
            rows::multiply(
                self.simd,
                &values(factors.matrix)[first..][..width],
                activation,
                row,
            );
        });
    }

    fn map(&self, function: Pointwise, matrix: &mut Matrix) {
        for_each_piece(&self.pool, values_mut(matrix), |piece| {
            rows::map(self.simd, function, piece);
        });
    }

    fn map_to_columns(&self, function: Pointwise, input: &Matrix, first: usize, out: &mut Matrix) {
        Columns { matrix: out, first }.check_covers(input);
        let width = input.width();
        let out_width = out.width();
        for_each_row(&self.pool, values_mut(out), out_width, |index, row| {
            let columns = &mut row[first..][..width];
            columns.copy_from_slice(&values(input)[index * width..][..width]);
            rows::map(self.simd, function, columns);
        });
    }

    fn norm(&self, input: &Matrix, norm: &Norm, out: &mut Matrix) {
        let width = input.width();
        assert_eq!(width, norm.scale.width());
        out.reshape(input.rows(), width);
        for_each_row(&self.pool, values_mut(out), width, |index, row| {
            row.copy_from_slice(&values(input)[index * width..][..width]);
            rows::normalize(self.simd, row, norm, 0);
        });
    }

    fn norm_heads(&self, matrix: &mut Matrix, columns: Range<usize>, norm: &Norm) {
        let width = matrix.width();
        let size = norm.scale.width();
        assert!(columns.len().is_multiple_of(size));
        for_each_row(&self.pool, values_mut(matrix), width, |_, row| {
            for (index, head) in row[columns.clone()].chunks_mut(size).enumerate() {
                rows::normalize(self.simd, head, norm, index);
            }
        });
    }

    fn norm_groups(
        &self,
        input: &Matrix,
        groups: usize,
        norm: &Norm,
        activation: Option<Activation>,
        out: &mut Matrix,
    ) {
        let width = input.width();
        assert!(width == norm.scale.width() && width.is_multiple_of(groups));
        let (factors, offsets) = rows::group_transform(&self.pool, values(input), groups, norm);
        out.reshape(input.rows(), width);
        for_each_row(&self.pool, values_mut(out), width, |index, row| {
            let input = &values(input)[index * width..];
            rows::transform(self.simd, input, &factors, &offsets, activation, row);
        });
    }

    fn angles(&self, rotary: &Rotary, positions: &[Position], out: &mut Matrix) {
        let width = 2 * rotary.pairs;
        out.reshape(positions.len(), width);
        for_each_row(&self.pool, values_mut(out), width, |index, row| {
            rotary.angles(positions[index], row);
        });
    }

    fn rotate(&self, matrix: &mut Matrix, heads: usize, angles: &Matrix) {
        let width = matrix.width();
        let size = angles.width();
        assert_eq!(matrix.rows(), angles.rows());
        for_each_row(&self.pool, values_mut(matrix), width, |index, row| {
            let angles = &values(angles)[index * size..][..size];
            rows::rotate(self.simd, &mut row[..heads * size], angles);
        });
    }

    fn attend(
        &self,
        inputs: [Columns<'_>; 3],
        heads: Heads,
        segments: &[Segment],
        out: &mut Matrix,
    ) {
        let attention = Segments {
            simd: self.simd,
            inputs,
            heads,
            segments,
        };
        let buffer = &mut self.attention_buffer();
        if self.uses_integers {
            attention.run::<IntegerPages<S>>(&self.pool, buffer, out);
        } else if uses_pairs::<S>(self.dtype) {
            attention.run::<FloatPages<S, Bfloat16Pairs>>(&self.pool, buffer, out);
        } else {
            attention.run::<FloatPages<S, Float32>>(&self.pool, buffer, out);
        }
    }

    fn attend_fused(&self, mut fused: Fused<'_>, segments: &[Segment], out: &mut Matrix) {
        self.rotate_fused(&mut fused);
        self.attend(fused.columns(), fused.heads, segments, out);
    }

    fn attend_paged(
        &self,
        mut fused: Fused<'_>,
        batch: PagedBatch<'_>,
        cache: &mut KvCache,
        layer: usize,
        out: &mut Matrix,
    ) {
        self.rotate_fused(&mut fused);
        // The cache never holds bf16 pairs. A pair of tokens would tie a row's bits to whether its
        // neighbour is written yet.
        let attention = Paged {
            simd: self.simd,
            fused: fused.matrix,
            heads: fused.heads,
            batch,
            layer,
        };
        with_format!(self.dtype, false, |F| attention
            .store::<F>(&self.pool, cache));
        self.attend_cached(fused.matrix, fused.heads, batch, cache, layer, out);
    }

    fn attend_cached(
        &self,
        queries: &Matrix,
        heads: Heads,
        batch: PagedBatch<'_>,
        cache: &KvCache,
        layer: usize,
        out: &mut Matrix,
    ) {
        let attention = Paged {
            simd: self.simd,
            fused: queries,
            heads,
            batch,
            layer,
        };
        let buffer = &mut self.attention_buffer();
        with_format!(self.dtype, false, |F| attention
            .run::<F>(&self.pool, cache, buffer, out));
    }

    fn choose_groups(
        &self,
        inputs: [&Matrix; 2],
        indexer: &Indexer,
        batch: PagedBatch<'_>,
        cache: &mut Matrix,
        out: &mut Matrix,
    ) {
        indexer.shape_output(inputs, batch, cache, out);
        let [queries, keys] = inputs;
        indexer::store_keys(indexer, keys, batch, cache);
        indexer::choose(self.simd, &self.pool, indexer, [queries, cache], batch, out);
    }

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32) {
        let from = from as usize;
        let to = to as usize;
        let bytes = self.kv_page_bytes(cache.shape);
        assert!(from < cache.pages && to < cache.pages);
        let stored = cache.storage.get_mut::<Region>().values_mut::<u8>();
        stored.copy_within(from * bytes..(from + 1) * bytes, to * bytes);
    }

    fn convolve(
        &self,
        input: Columns<'_>,
        convolution: &Convolution,
        states: States<'_>,
        out: &mut Matrix,
    ) {
        convolution.shape_output(input, &states, out);
        convolution::convolve(self.simd, &self.pool, input, convolution, states, out);
    }

    fn delta_rule(
        &self,
        fused: &Matrix,
        gates: Columns<'_>,
        rule: &DeltaRule,
        states: States<'_>,
        out: &mut Matrix,
    ) {
        rule.shape_output(fused, gates, &states, out);
        delta_rule::run(self.simd, &self.pool, fused, gates, rule, states, out);
    }

    fn gather_rows(&self, input: &Matrix, rows: &[u32], out: &mut Matrix) {
        let width = input.width();
        out.reshape(rows.len(), width);
        for_each_row(
            &self.pool,
            values_mut(out),
            width,
            |index, row| match rows[index] {
                ZERO_ROW => row.fill(0.0),
                source => row.copy_from_slice(&values(input)[source as usize * width..][..width]),
            },
        );
    }

    fn scatter_rows(&self, input: &Matrix, rows: &[u32], placement: Placement, out: &mut Matrix) {
        let width = out.width();
        assert_eq!((input.rows(), input.width()), (rows.len(), width));
        let Some((&first, &last)) = rows.iter().min().zip(rows.iter().max()) else {
            return;
        };
        // The output may be a whole cache, so only the rows from the first to the last are visited.
        let visited = &mut values_mut(out)[first as usize * width..(last as usize + 1) * width];
        let mut sources = vec![None; visited.len() / width];
        for (source, &row) in values(input).chunks(width).zip(rows) {
            sources[(row - first) as usize] = Some(source);
        }
        for_each_row(&self.pool, visited, width, |index, target| {
            match (sources[index], placement) {
                (Some(source), Placement::Replace) => target.copy_from_slice(source),
                (Some(source), Placement::Add) => rows::add(source, target),
                (None, _) => {}
            }
        });
    }

    fn add(&self, input: &Matrix, out: &mut Matrix) {
        let width = out.width();
        assert_eq!((input.rows(), input.width()), (out.rows(), width));
        for_each_row(&self.pool, values_mut(out), width, |index, row| {
            rows::add(&values(input)[index * width..], row)
        });
    }

    fn add_to_streams(&self, input: &Matrix, factors: &Matrix, streams: &mut Matrix) {
        streams.check_streams(input, factors);
        let width = streams.width();
        for_each_row(&self.pool, values_mut(streams), width, |index, row| {
            let [input, factors] = [input, factors]
                .map(|matrix| &values(matrix)[index * matrix.width()..][..matrix.width()]);
            rows::add_to_streams(self.simd, input, factors, row);
        });
    }

    fn draw(&self, logits: &Matrix, draws: &[Draw]) -> Pending<Vec<DrawResult>> {
        Pending::ready(draws::draw(&self.pool, logits, draws))
    }
}
