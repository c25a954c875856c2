//! The [`Backend`] for one card: checks shapes, and hands each operation's commands to the card's
//! queue.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use half::bf16;

use super::builder::{Builder, Scratch};
use super::card::Card;
use super::compile::Compiler;
use super::libraries::NULL;
use super::memory::{Buffer, MatrixBuffer, values};
use super::program::{Command, Module};
use super::queue::{Download, Queue};
use super::stack;
use super::weights::{self, PIECE_TERMS};
use super::{adapters, attention};
use crate::blocks::Blocks;
use crate::handles::Storage;
use crate::{
    Accelerator, Activation, AdapterRows, Backend, Capabilities, Columns, Convolution, DType,
    DeltaRule, Draw, DrawResult, Error, Finish, Fused, Heads, Indexer, KEPT_DRAWS, KvCache,
    KvShape, LayerTerms, Matrix, Memory, Mixture, MixtureSpace, Norm, Operations, PackedAdapter,
    PagedBatch, PatchFormat, PatchSource, Pending, Placement, Pointwise, Position, Precision,
    Rotary, Segment, Stack, States, Tap, Tensor, Weights, ZERO_ROW,
};

/// A larger download goes in parts, which bounds the pinned memory.
const DOWNLOAD_VALUES: usize = 1 << 20;
/// The share of a card's memory that the default `--gpu-memory-utilization` leaves free.
const DEFAULT_MARGIN: f64 = 0.08;

#[derive(Clone)]
pub struct CudaBackend {
    queue: Arc<Queue>,
    compiler: Arc<Compiler>,
    card: Card,
    dtype: DType,
    /// Whether this card is the model's only rank.
    is_alone: bool,
    builder: Arc<Mutex<Builder>>,
    adapters: AdapterRows,
}

fn are_rows_of(rows: &[u32], matrix: &Matrix) -> bool {
    rows.iter().all(|&row| (row as usize) < matrix.rows())
}

impl CudaBackend {
    pub fn new(
        queue: Arc<Queue>,
        compiler: Arc<Compiler>,
        card: Card,
        dtype: DType,
        is_alone: bool,
    ) -> Result<Self, Error> {
        let builder = Mutex::new(Builder::new(&queue, card.clone(), dtype)?);
        Ok(Self {
            queue,
            compiler,
            card,
            dtype,
            is_alone,
            builder: Arc::new(builder),
            adapters: AdapterRows::default(),
        })
    }

    fn builder(&self) -> MutexGuard<'_, Builder> {
        self.builder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues the commands that `describe` adds. During a recording they stay in the builder
    /// instead.
    fn submit<T>(&self, describe: impl FnOnce(&mut Builder) -> T) -> T {
        let mut builder = self.builder();
        let result = describe(&mut builder);
        if !builder.is_recording() {
            let program = builder.finish();
            self.queue.send(move |executor| executor.run(&program));
        }
        result
    }

    fn reserve(&self, capacity: usize, dtype: DType) -> Result<Matrix, Error> {
        let buffer = Buffer::new(&self.queue, capacity * dtype.bytes())?;
        let storage = MatrixBuffer {
            buffer,
            is_bf16: dtype == DType::Bf16,
        };
        Ok(Matrix::new(capacity, Storage::new(storage)))
    }

    /// The most rows that one operation can take, if each row needs `words` words of lists. Half
    /// the room is left for other lists.
    fn max_rows(&self, words: usize) -> usize {
        self.builder().list_room() / 2 / words
    }
}

impl Backend for CudaBackend {
    fn describe(&self) -> String {
        format!("{}, {}", self.card, self.dtype)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_asynchronous: true,
            is_batch_invariant: false,
            memory_bound_rows: 64,
            rounds_to_integers: false,
        }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        Some(self)
    }

    fn pack_adapter(&self, layers: &[LayerTerms]) -> Result<PackedAdapter, Error> {
        adapters::pack(&self.queue, self.dtype, layers)
    }

    fn with_adapters(&self, adapters: AdapterRows) -> Arc<dyn Backend> {
        Arc::new(Self {
            adapters,
            ..self.clone()
        })
    }

    fn all_reduce(&self, parts: &mut [(&dyn Backend, &mut Matrix)]) {
        for (backend, part) in parts {
            let rank = (*backend as &dyn std::any::Any)
                .downcast_ref::<Self>()
                .expect("all ranks are of one device");
            let count = part.rows() * part.width();
            let command = Command::AllReduce {
                values: values(part),
                count,
            };
            rank.submit(|builder| builder.push(command));
        }
    }
}

impl Memory for CudaBackend {
    fn matrix(&self, capacity: usize) -> Result<Matrix, Error> {
        self.reserve(capacity, DType::F32)
    }

    /// This is never f16, because the activations of models that were trained in bf16 overflow it.
    fn activation_dtype(&self) -> DType {
        if self.dtype == DType::Bf16 {
            DType::Bf16
        } else {
            DType::F32
        }
    }

    fn activations(&self, capacity: usize) -> Result<Matrix, Error> {
        self.reserve(capacity, self.activation_dtype())
    }

    fn packed_bytes(&self, tensor: &Tensor) -> usize {
        let count = tensor.rows() * tensor.width().next_multiple_of(PIECE_TERMS);
        match tensor.precision() {
            Precision::Float(_) => count * self.dtype.bytes(),
            Precision::Codes(code, group) => {
                let num_blocks = count / group.min(Blocks::MAX_SIZE);
                // Each block has a factor and a zero, both in f32.
                count * code.bits() / 8 + num_blocks * 8
            }
        }
    }

    fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights, Error> {
        weights::pack(&self.queue, self.dtype, parts, bias, false)
    }

    fn pack_gated(
        &self,
        gate: &Tensor,
        up: &Tensor,
        bias: Option<&[f32]>,
    ) -> Result<Weights, Error> {
        assert_eq!(gate.rows(), up.rows());
        weights::pack(&self.queue, self.dtype, &[gate, up], bias, true)
    }

    fn stack(&self, layers: Vec<Weights>) -> Result<Stack, Error> {
        stack::stack(&self.queue, layers)
    }

    fn kv_page_bytes(&self, shape: KvShape) -> usize {
        let head_values = attention::head_page(self.dtype, shape.head_size);
        shape.layers * shape.heads * head_values * self.dtype.bytes()
    }

    fn kv_cache(&self, shape: KvShape, pages: usize) -> Result<KvCache, Error> {
        let buffer = Buffer::new(&self.queue, pages * self.kv_page_bytes(shape))?;
        Ok(KvCache {
            shape,
            pages,
            storage: Storage::new(buffer),
        })
    }

    fn upload(&self, floats: &[f32], width: usize, out: &mut Matrix) {
        out.reshape(floats.len() / width, width);
        let out = values(out);
        let bytes = if out.is_bf16 {
            floats
                .iter()
                .flat_map(|&value| bf16::from_f32(value).to_ne_bytes())
                .collect()
        } else {
            bytemuck::cast_slice(floats).to_vec()
        };
        self.submit(|builder| builder.upload(out.address, bytes));
    }
}

impl Operations for CudaBackend {
    fn download(&self, matrix: &Matrix, out: &mut Vec<f32>) {
        assert!(!self.builder().is_recording());
        let total = matrix.rows() * matrix.width();
        out.clear();
        for first in (0..total).step_by(DOWNLOAD_VALUES) {
            let count = DOWNLOAD_VALUES.min(total - first);
            let from = values(matrix).skip(first);
            let bytes = count * from.dtype().bytes();
            let words = Download::start(&self.queue, from.address, bytes).wait();
            if from.is_bf16 {
                let stored = &bytemuck::cast_slice::<u32, bf16>(&words)[..count];
                out.extend(stored.iter().map(|value| value.to_f32()));
            } else {
                out.extend(bytemuck::cast_slice::<u32, f32>(&words));
            }
        }
    }

    fn cut_patches(&self, sources: &[PatchSource<'_>], format: &PatchFormat, out: &mut Matrix) {
        let num_patches = sources.iter().map(|source| source.patches.len()).sum();
        out.reshape(num_patches, format.width());
        let mut to = values(out);
        for source in sources {
            let bands = self.builder().bands(source, format);
            for band in bands {
                self.submit(|builder| builder.cut_patches(source, format, band, to));
            }
            to = to.skip(source.patches.len() * format.width());
        }
    }

    fn blend_rows(&self, table: &Matrix, taps: &[Tap], count: usize, out: &mut Matrix) {
        assert!(taps.iter().all(|tap| (tap.row as usize) < table.rows()));
        out.reshape(taps.len() / count, table.width());
        let rows = self.max_rows(count * size_of::<Tap>() / 4);
        for (part, taps) in taps.chunks(rows * count).enumerate() {
            let to = values(out).skip(part * rows * out.width());
            self.submit(|builder| builder.blend_rows(table, taps, count, to));
        }
    }

    fn lookup(&self, table: &Weights, rows: &[u32], scale: f32, out: &mut Matrix) {
        assert!(!table.gated && rows.iter().all(|&row| (row as usize) < table.outputs));
        out.reshape(rows.len(), table.inputs);
        self.submit(|builder| builder.lookup(table, rows, NULL, scale, out));
    }

    fn linear(&self, input: &Matrix, weights: &Weights, finish: Finish, out: &mut Matrix) {
        weights.shape_output(input, finish, out);
        self.submit(|builder| {
            let terms = builder.list_terms(&self.adapters, input, weights);
            builder.linear(input, weights, terms, finish, out);
        });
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
        self.submit(|builder| builder.mix_experts([input, logits], mixture, &space, out));
    }

    fn gate(&self, input: &Matrix, activation: Activation, out: &mut Matrix) {
        out.reshape(input.rows(), input.width() / 2);
        self.submit(|builder| builder.gate(input, activation, out));
    }

    fn multiply(&self, factors: Columns<'_>, activation: Option<Activation>, out: &mut Matrix) {
        factors.check_covers(out);
        self.submit(|builder| builder.multiply(factors, activation, out));
    }

    fn map(&self, function: Pointwise, matrix: &mut Matrix) {
        self.submit(|builder| builder.map(function, matrix, 0, matrix));
    }

    fn map_to_columns(&self, function: Pointwise, input: &Matrix, first: usize, out: &mut Matrix) {
        Columns { matrix: out, first }.check_covers(input);
        self.submit(|builder| builder.map(function, input, first, out));
    }

    fn norm(&self, input: &Matrix, norm: &Norm, out: &mut Matrix) {
        assert_eq!(input.width(), norm.scale.width());
        out.reshape(input.rows(), input.width());
        self.submit(|builder| builder.normalize(input, 0..input.width(), norm, out));
    }

    fn norm_heads(&self, matrix: &mut Matrix, columns: Range<usize>, norm: &Norm) {
        self.submit(|builder| builder.normalize(matrix, columns, norm, matrix));
    }

    fn norm_groups(
        &self,
        input: &Matrix,
        groups: usize,
        norm: &Norm,
        activation: Option<Activation>,
        out: &mut Matrix,
    ) {
        assert!(input.width() == norm.scale.width() && input.width().is_multiple_of(groups));
        out.reshape(input.rows(), input.width());
        self.submit(|builder| builder.normalize_groups(input, groups, norm, activation, out));
    }

    fn angles(&self, rotary: &Rotary, positions: &[Position], out: &mut Matrix) {
        out.reshape(positions.len(), 2 * rotary.pairs);
        let rows = self.max_rows(size_of::<Position>() / 4);
        for (part, positions) in positions.chunks(rows).enumerate() {
            let to = values(out).skip(part * rows * out.width());
            self.submit(|builder| builder.angles(rotary, positions, to));
        }
    }

    fn rotate(&self, matrix: &mut Matrix, heads: usize, angles: &Matrix) {
        self.submit(|builder| builder.rotate(matrix, heads, angles));
    }

    fn attend(
        &self,
        inputs: [Columns<'_>; 3],
        heads: Heads,
        segments: &[Segment],
        out: &mut Matrix,
    ) {
        let widths = [heads.query_width(), heads.key_width(), heads.key_width()];
        for (columns, width) in inputs.iter().zip(widths) {
            assert!(columns.first + width <= columns.matrix.width());
        }
        out.reshape(inputs[0].matrix.rows(), heads.query_width());
        self.submit(|builder| builder.attend(inputs, None, heads, segments, out));
    }

    fn attend_fused(&self, fused: Fused<'_>, segments: &[Segment], out: &mut Matrix) {
        assert_eq!(fused.matrix.width(), fused.heads.fused_width());
        out.reshape(fused.matrix.rows(), fused.heads.query_width());
        self.submit(|builder| {
            builder.attend(fused.columns(), Some(&fused), fused.heads, segments, out)
        });
    }

    fn attend_paged(
        &self,
        fused: Fused<'_>,
        batch: PagedBatch<'_>,
        cache: &mut KvCache,
        layer: usize,
        out: &mut Matrix,
    ) {
        batch.check(fused.matrix, fused.heads, cache, layer);
        out.reshape(fused.matrix.rows(), fused.heads.query_width());
        self.submit(|builder| builder.attend_paged(&fused, batch, cache, layer, out));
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
        batch.check(queries, heads, cache, layer);
        out.reshape(queries.rows(), heads.query_width());
        self.submit(|builder| builder.attend_cached(queries, heads, batch, cache, layer, out));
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
        self.submit(|builder| builder.choose_groups(inputs, indexer, batch, cache, out));
    }

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32) {
        assert!((from.max(to) as usize) < cache.pages);
        let bytes = self.kv_page_bytes(cache.shape);
        let first_page = cache.storage.get::<Buffer>().address;
        let [from, to] = [from, to].map(|page| first_page + u64::from(page) * bytes as u64);
        self.submit(|builder| builder.push(Command::Copy { from, to, bytes }));
    }

    fn convolve(
        &self,
        input: Columns<'_>,
        convolution: &Convolution,
        states: States<'_>,
        out: &mut Matrix,
    ) {
        convolution.shape_output(input, &states, out);
        self.submit(|builder| builder.convolve(input, convolution, &states, out));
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
        self.submit(|builder| builder.delta_rule(fused, gates, rule, &states, out));
    }

    fn gather_rows(&self, input: &Matrix, rows: &[u32], out: &mut Matrix) {
        assert!(
            rows.iter()
                .all(|&row| row == ZERO_ROW || (row as usize) < input.rows())
        );
        out.reshape(rows.len(), input.width());
        self.submit(|builder| builder.move_rows(input, Some(rows), None, Placement::Replace, out));
    }

    fn scatter_rows(&self, input: &Matrix, rows: &[u32], placement: Placement, out: &mut Matrix) {
        assert!(input.rows() == rows.len() && input.width() == out.width());
        assert!(are_rows_of(rows, out));
        self.submit(|builder| builder.move_rows(input, None, Some(rows), placement, out));
    }

    fn add(&self, input: &Matrix, out: &mut Matrix) {
        assert_eq!((input.rows(), input.width()), (out.rows(), out.width()));
        self.submit(|builder| builder.move_rows(input, None, None, Placement::Add, out));
    }

    fn add_to_streams(&self, input: &Matrix, factors: &Matrix, streams: &mut Matrix) {
        streams.check_streams(input, factors);
        self.submit(|builder| builder.add_to_streams(input, factors, streams));
    }

    fn draw(&self, logits: &Matrix, draws: &[Draw]) -> Pending<Vec<DrawResult>> {
        assert!(!self.builder().is_recording());
        let mut parts = Vec::new();
        let mut first = 0;
        while first < draws.len() {
            let results = self.submit(|builder| builder.draw(logits, draws, first));
            first += results.count();
            let download = Download::start(&self.queue, results.address, results.bytes());
            parts.push((download, results));
        }
        Pending::new(move || {
            let mut all = Vec::new();
            for (download, results) in parts {
                all.extend(results.read(bytemuck::cast_slice(&download.wait())));
            }
            all
        })
    }
}

impl Accelerator for CudaBackend {
    fn free_memory(&self, share: f64) -> Result<usize, Error> {
        let (free, held) = self
            .queue
            .call(|executor| Ok((executor.free_bytes()?, executor.held_bytes)))?;
        let allowed = ((share * self.card.memory as f64) as usize).saturating_sub(held);
        // If other processes hold a part of the card, a margin of what they leave still stays free.
        let margin = ((1.0 - share).min(DEFAULT_MARGIN) * self.card.memory as f64) as usize;
        let available = allowed.min(free.saturating_sub(margin));
        let for_graphs_and_libraries = 32 * Scratch::unit(&self.card);
        Ok(available.saturating_sub(for_graphs_and_libraries))
    }

    fn compile(&self, head_sizes: &[usize]) -> Result<(), Error> {
        let mut modules = HashSet::from([Module::General]);
        for &size in head_sizes {
            modules.extend(attention::flash_module(
                self.card.capability,
                self.dtype,
                size,
            ));
        }
        std::thread::scope(|scope| {
            let threads: Vec<_> = modules
                .into_iter()
                .map(|module| scope.spawn(move || self.compiler.cubin(module)))
                .collect();
            for thread in threads {
                thread.join().expect("compiling does not panic")?;
            }
            Ok(())
        })
    }

    fn progress(&self) -> Pending<()> {
        // An empty download only records an event.
        let marker = Download::start(&self.queue, NULL, 0);
        Pending::new(move || drop(marker.wait()))
    }

    fn copy_rows(
        &self,
        input: &Matrix,
        sources: &[u32],
        targets: &[u32],
        placement: Placement,
        out: &mut Matrix,
    ) {
        assert!(input.width() == out.width() && sources.len() == targets.len());
        assert!(are_rows_of(sources, input) && are_rows_of(targets, out));
        self.submit(|builder| {
            builder.move_rows(input, Some(sources), Some(targets), placement, out)
        });
    }

    fn lookup_drawn(&self, table: &Weights, draws: &[u32], scale: f32, out: &mut Matrix) {
        assert!(!table.gated && draws.iter().all(|&draw| (draw as usize) < KEPT_DRAWS));
        out.reshape(draws.len(), table.inputs);
        self.submit(|builder| {
            builder.lookup(table, draws, builder.scratch.drawn.address, scale, out)
        });
    }

    /// Several ranks have no graphs, since NVIDIA warns that one process's graphs of NCCL calls may
    /// deadlock.
    fn has_graphs(&self) -> bool {
        self.is_alone
    }

    fn begin_recording(&self) {
        self.builder().begin_recording();
    }

    fn capture(&self) {
        let program = self.builder().finish();
        self.queue
            .send(move |executor| executor.capture(program.commands));
    }

    fn replay(&self) {
        let program = self.builder().finish();
        self.queue.send(move |executor| executor.replay(&program));
    }
}
