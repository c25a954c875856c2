//! The [`Backend`] for one card: checks shapes, and hands each operation's commands to the card's
//! queue.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use half::bf16;

use super::attention;
use super::builder::{Builder, Scratch};
use super::card::Card;
use super::compile::Compiler;
use super::memory::{Buffer, MatrixBuffer, values};
use super::program::{Command, Module};
use super::queue::{Download, Queue};
use super::weights::{self, RUN};
use crate::blocks::Blocks;
use crate::handles::Storage;
use crate::{
    Accelerator, Activation, Backend, Capabilities, Columns, DType, Draw, DrawResult, Error,
    Finish, Fused, Heads, KEPT_DRAWS, KvCache, KvShape, Matrix, Memory, Norm, Operations,
    PagedBatch, PatchFormat, PatchSource, Pending, Placement, Position, Precision, Rotary, Segment,
    Tap, Tensor, Weights, ZERO_ROW,
};

/// A larger download goes in parts, which bounds the pinned memory.
const DOWNLOAD_VALUES: usize = 1 << 20;

pub struct CudaBackend {
    queue: Arc<Queue>,
    compiler: Arc<Compiler>,
    card: Card,
    dtype: DType,
    /// Whether no other card shares its model.
    is_alone: bool,
    builder: Mutex<Builder>,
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
            builder,
        })
    }

    fn builder(&self) -> MutexGuard<'_, Builder> {
        self.builder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues the commands that `describe` adds, unless a recording keeps them.
    fn operate<T>(&self, describe: impl FnOnce(&mut Builder) -> T) -> T {
        let mut builder = self.builder();
        let result = describe(&mut builder);
        if !builder.is_recording() {
            let program = builder.finish();
            self.queue
                .send(move |executor| executor.run(&program, false));
        }
        result
    }

    fn reserve(&self, capacity: usize, dtype: DType) -> Result<Matrix, Error> {
        let buffer = Buffer::new(&self.queue, capacity * dtype.bytes())?;
        Ok(Matrix::new(
            capacity,
            Storage::new(MatrixBuffer {
                buffer,
                is_narrow: dtype == DType::Bf16,
            }),
        ))
    }

    /// How many rows can be in one operation, if each has `words` in its lists. Half the room is
    /// left for other lists.
    fn rows_at_once(&self, words: usize) -> usize {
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
        }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        Some(self)
    }

    fn all_reduce(&self, parts: &mut [(&dyn Backend, &mut Matrix)]) {
        for (backend, part) in parts {
            let rank = (*backend as &dyn std::any::Any)
                .downcast_ref::<Self>()
                .expect("all ranks are of one device");
            let count = part.rows() * part.width();
            rank.operate(|builder| {
                builder.push(Command::AllReduce {
                    values: values(part),
                    count,
                })
            });
        }
    }
}

impl Memory for CudaBackend {
    fn matrix(&self, capacity: usize) -> Result<Matrix, Error> {
        self.reserve(capacity, DType::F32)
    }

    /// Never f16, which the activations of models that were trained in bf16 overflow.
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
        let count = tensor.rows() * tensor.width().next_multiple_of(RUN);
        match tensor.precision() {
            Precision::Float(_) => count * self.dtype.bytes(),
            Precision::Codes(code, group) => {
                count * code.bits() / 8 + count / group.min(Blocks::MAX_SIZE) * 8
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

    fn kv_page_bytes(&self, shape: KvShape) -> usize {
        shape.layers
            * shape.heads
            * attention::head_page(self.dtype, shape.head_size)
            * self.dtype.bytes()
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
        let bytes = if out.is_narrow {
            floats
                .iter()
                .flat_map(|&value| bf16::from_f32(value).to_ne_bytes())
                .collect()
        } else {
            bytemuck::cast_slice(floats).to_vec()
        };
        self.operate(|builder| builder.upload(out.address, bytes));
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
            let words =
                Download::start(&self.queue, from.address, count * from.dtype().bytes()).wait();
            if from.is_narrow {
                out.extend(
                    bytemuck::cast_slice::<u32, bf16>(&words)[..count]
                        .iter()
                        .map(|value| value.to_f32()),
                );
            } else {
                out.extend(bytemuck::cast_slice::<u32, f32>(&words));
            }
        }
    }

    fn cut_patches(&self, sources: &[PatchSource<'_>], format: &PatchFormat, out: &mut Matrix) {
        out.reshape(
            sources.iter().map(|source| source.patches.len()).sum(),
            format.width(),
        );
        let mut to = values(out);
        for source in sources {
            let bands = self.builder().bands(source, format);
            for band in bands {
                self.operate(|builder| builder.cut_patches(source, format, band, to));
            }
            to = to.skip(source.patches.len() * format.width());
        }
    }

    fn blend_rows(&self, table: &Matrix, taps: &[Tap], count: usize, out: &mut Matrix) {
        assert!(taps.iter().all(|tap| (tap.row as usize) < table.rows()));
        out.reshape(taps.len() / count, table.width());
        let rows = self.rows_at_once(count * size_of::<Tap>() / 4);
        for (part, taps) in taps.chunks(rows * count).enumerate() {
            self.operate(|builder| {
                builder.blend_rows(
                    table,
                    taps,
                    count,
                    values(out).skip(part * rows * out.width()),
                )
            });
        }
    }

    fn lookup(&self, table: &Weights, rows: &[u32], scale: f32, out: &mut Matrix) {
        assert!(!table.gated && rows.iter().all(|&row| (row as usize) < table.outputs));
        out.reshape(rows.len(), table.inputs);
        self.operate(|builder| builder.lookup(table, rows, 0, scale, out));
    }

    fn linear(&self, input: &Matrix, weights: &Weights, finish: Finish, out: &mut Matrix) {
        weights.shape_output(input, finish, out);
        self.operate(|builder| builder.linear(input, weights, finish, out));
    }

    fn gate(&self, input: &Matrix, activation: Activation, out: &mut Matrix) {
        out.reshape(input.rows(), input.width() / 2);
        self.operate(|builder| builder.gate(input, activation, out));
    }

    fn norm(&self, input: &Matrix, norm: &Norm, out: &mut Matrix) {
        assert_eq!(input.width(), norm.scale.width());
        out.reshape(input.rows(), input.width());
        self.operate(|builder| builder.normalize(input, 0..input.width(), norm, out));
    }

    fn norm_heads(&self, matrix: &mut Matrix, columns: Range<usize>, norm: &Norm) {
        self.operate(|builder| builder.normalize(matrix, columns, norm, matrix));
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
        self.operate(|builder| builder.normalize_groups(input, groups, norm, activation, out));
    }

    fn angles(&self, rotary: &Rotary, positions: &[Position], out: &mut Matrix) {
        out.reshape(positions.len(), 2 * rotary.pairs);
        let rows = self.rows_at_once(size_of::<Position>() / 4);
        for (part, positions) in positions.chunks(rows).enumerate() {
            self.operate(|builder| {
                builder.angles(
                    rotary,
                    positions,
                    values(out).skip(part * rows * out.width()),
                )
            });
        }
    }

    fn rotate(&self, matrix: &mut Matrix, heads: usize, angles: &Matrix) {
        self.operate(|builder| builder.rotate(matrix, heads, angles));
    }

    fn attend(
        &self,
        inputs: [Columns<'_>; 3],
        heads: Heads,
        segments: &[Segment],
        out: &mut Matrix,
    ) {
        let widths = [heads.query_width(), heads.key_width(), heads.key_width()];
        assert!(
            inputs
                .iter()
                .zip(widths)
                .all(|(columns, width)| columns.first + width <= columns.matrix.width())
        );
        out.reshape(inputs[0].matrix.rows(), heads.query_width());
        self.operate(|builder| builder.attend(inputs, None, heads, segments, out));
    }

    fn attend_fused(&self, fused: Fused<'_>, segments: &[Segment], out: &mut Matrix) {
        assert_eq!(fused.matrix.width(), fused.heads.fused_width());
        out.reshape(fused.matrix.rows(), fused.heads.query_width());
        self.operate(|builder| {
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
        self.operate(|builder| builder.attend_paged(&fused, batch, cache, layer, out));
    }

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32) {
        assert!((from.max(to) as usize) < cache.pages);
        let bytes = self.kv_page_bytes(cache.shape);
        let [from, to] = [from, to]
            .map(|page| cache.storage.get::<Buffer>().address + u64::from(page) * bytes as u64);
        self.operate(|builder| builder.push(Command::Copy { from, to, bytes }));
    }

    fn gather_rows(&self, input: &Matrix, rows: &[u32], out: &mut Matrix) {
        assert!(
            rows.iter()
                .all(|&row| row == ZERO_ROW || (row as usize) < input.rows())
        );
        out.reshape(rows.len(), input.width());
        self.operate(|builder| builder.move_rows(input, Some(rows), None, Placement::Replace, out));
    }

    fn scatter_rows(&self, input: &Matrix, rows: &[u32], placement: Placement, out: &mut Matrix) {
        assert!(
            input.rows() == rows.len() && input.width() == out.width() && are_rows_of(rows, out)
        );
        self.operate(|builder| builder.move_rows(input, None, Some(rows), placement, out));
    }

    fn add(&self, input: &Matrix, out: &mut Matrix) {
        assert_eq!((input.rows(), input.width()), (out.rows(), out.width()));
        self.operate(|builder| builder.move_rows(input, None, None, Placement::Add, out));
    }

    fn draw(&self, logits: &Matrix, draws: &[Draw]) -> Pending<Vec<DrawResult>> {
        assert!(!self.builder().is_recording());
        let mut parts = Vec::new();
        let mut first = 0;
        while first < draws.len() {
            let results = self.operate(|builder| builder.draw(logits, draws, first));
            first += results.count();
            parts.push((
                Download::start(&self.queue, results.address, results.bytes()),
                results,
            ));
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
        // Where others hold a part of the card, the default share's margin is kept all the same.
        let margin = ((1.0 - share).min(0.08) * self.card.memory as f64) as usize;
        let for_graphs_and_libraries = 32 * Scratch::unit(&self.card);
        Ok(allowed
            .min(free.saturating_sub(margin))
            .saturating_sub(for_graphs_and_libraries))
    }

    fn compile(&self, head_sizes: &[usize]) -> Result<(), Error> {
        let flash = head_sizes
            .iter()
            .filter_map(|&size| attention::flash_module(self.card.capability, self.dtype, size));
        let modules: std::collections::HashSet<Module> = flash.chain([Module::General]).collect();
        std::thread::scope(|scope| {
            let threads: Vec<_> = modules
                .into_iter()
                .map(|module| scope.spawn(move || self.compiler.cubin(module)))
                .collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("compiling does not panic").map(drop))
        })
    }

    fn progress(&self) -> Pending<()> {
        let mark = Download::start(&self.queue, 0, 0);
        Pending::new(move || drop(mark.wait()))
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
        self.operate(|builder| {
            builder.move_rows(input, Some(sources), Some(targets), placement, out)
        });
    }

    fn lookup_drawn(&self, table: &Weights, draws: &[u32], scale: f32, out: &mut Matrix) {
        assert!(!table.gated && draws.iter().all(|&draw| (draw as usize) < KEPT_DRAWS));
        out.reshape(draws.len(), table.inputs);
        self.operate(|builder| {
            builder.lookup(table, draws, builder.scratch.drawn.address, scale, out)
        });
    }

    /// NVIDIA warns that one process's graphs of NCCL calls may deadlock.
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
        self.queue
            .send(move |executor| executor.run(&program, true));
    }
}
