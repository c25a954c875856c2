//! Counts how the kernels would share the stages of a model's work among many threads.
//!
//! The real kernels cut the work, on a CPU that counts their tasks and runs none. Threads wait for
//! each other after every loop, so a stage takes as long as the sum of its loops' longest threads.

use std::ops::Range;
use std::sync::Arc;

use serde_json::{Value, json};
use tapetum_kernels::cpu::{Cpu, InstructionSet, LoopCount};
use tapetum_kernels::{
    Activation, Backend, Columns, Convolution, DType, DeltaHeads, DeltaRule, Draw, Error, Finish,
    Fused, Heads, KvShape, Matrix, Mixture, MixtureSpace, Norm, NormKind, PAGE_TOKENS, PagedBatch,
    PagedRun, Router, Segment, StateSegment, States, Tensor, Weights,
};

/// The tokens in the cache once a step of the decoder has been run.
const CONTEXT: usize = 4096;

/// The shape of a transformer.
#[derive(Clone, Copy)]
struct Shape {
    layers: usize,
    query_heads: usize,
    key_heads: usize,
    head_size: usize,
    mlp_width: usize,
    is_gated: bool,
}

impl Shape {
    fn heads(self) -> Heads {
        Heads::new(self.query_heads, self.key_heads, self.head_size)
    }

    fn width(self) -> usize {
        self.heads().query_width()
    }
}

// These three are Qwen2-VL-2B's.
const VOCABULARY: usize = 151_936;
const DECODER: Shape = Shape {
    layers: 28,
    query_heads: 12,
    key_heads: 2,
    head_size: 128,
    mlp_width: 8960,
    is_gated: true,
};
const TOWER: Shape = Shape {
    layers: 32,
    query_heads: 16,
    key_heads: 16,
    head_size: 80,
    mlp_width: 5120,
    is_gated: false,
};

/// One parallel loop of an operation, which a stage runs `calls` times.
struct Entry {
    operation: &'static str,
    calls: usize,
    count: LoopCount,
}

/// Counts the operations of one stage, such as a step of decode.
struct Stage {
    cpu: Cpu,
    backend: Arc<dyn Backend>,
    entries: Vec<Entry>,
    /// How often the stage runs each of the operations that are being counted now.
    calls: usize,
}

impl Stage {
    fn new(set: InstructionSet, threads: usize) -> Result<Self, Error> {
        let cpu = Cpu::counting(set, threads)?;
        Ok(Self {
            backend: cpu.automatic_backend(DType::Bf16),
            cpu,
            entries: Vec::new(),
            calls: 1,
        })
    }

    fn count(&mut self, operation: &'static str, call: impl FnOnce(&dyn Backend)) {
        // The loops so far have only packed weights.
        self.cpu.take_counts();
        call(&*self.backend);
        let entry = |count| Entry {
            operation,
            calls: self.calls,
            count,
        };
        self.entries
            .extend(self.cpu.take_counts().into_iter().map(entry));
    }

    fn matrix(&self, rows: usize, width: usize) -> Result<Matrix, Error> {
        let mut matrix = self.backend.matrix(rows * width)?;
        matrix.reshape(rows, width);
        Ok(matrix)
    }

    /// Nothing reads or writes these zeros, so they take no memory.
    fn weights(&self, inputs: usize, outputs: usize, is_gated: bool) -> Result<Weights, Error> {
        let tensor = Tensor::zeros(DType::Bf16, outputs, inputs);
        if is_gated {
            self.backend.pack_gated(&tensor, &tensor, None)
        } else {
            self.backend.pack(&[&tensor], None)
        }
    }

    fn linear(
        &mut self,
        operation: &'static str,
        [rows, inputs, outputs]: [usize; 3],
        is_gated: bool,
    ) -> Result<(), Error> {
        let weights = self.weights(inputs, outputs, is_gated)?;
        let input = self.matrix(rows, inputs)?;
        let mut out = self.matrix(rows, outputs)?;
        let finish = Finish::Activate(Activation::Silu);
        self.count(operation, |backend| {
            backend.linear(&input, &weights, finish, &mut out)
        });
        Ok(())
    }

    fn norm(&mut self, operation: &'static str, rows: usize, width: usize) -> Result<(), Error> {
        let norm = Norm {
            kind: NormKind::Rms,
            scale: self.matrix(1, width)?,
            shift: None,
            epsilon: 1e-6,
        };
        let input = self.matrix(rows, width)?;
        let mut out = self.matrix(rows, width)?;
        self.count(operation, |backend| backend.norm(&input, &norm, &mut out));
        Ok(())
    }

    /// Counts a transformer's layers. `attend` is their kind of attention.
    fn layers(
        &mut self,
        shape: Shape,
        rows: usize,
        attend: impl FnOnce(&dyn Backend, Fused<'_>, &mut Matrix),
    ) -> Result<(), Error> {
        let heads = shape.heads();
        let width = shape.width();
        let fused = Fused {
            matrix: &mut self.matrix(rows, heads.fused_width())?,
            heads,
            angles: Some(&self.matrix(rows, heads.size)?),
        };
        let mut out = self.matrix(rows, width)?;
        self.calls = shape.layers;
        self.norm("attention norm", rows, width)?;
        self.linear(
            "queries, keys and values",
            [rows, width, heads.fused_width()],
            false,
        )?;
        self.count("attention", |backend| attend(backend, fused, &mut out));
        self.linear("attention output", [rows, width, width], false)?;
        self.norm("MLP norm", rows, width)?;
        self.linear("MLP up", [rows, width, shape.mlp_width], shape.is_gated)?;
        self.linear("MLP down", [rows, shape.mlp_width, width], false)?;
        self.calls = 1;
        Ok(())
    }

    /// Counts a step that takes each of `streams` sequences through the last `tokens` of its context.
    fn decoder(mut self, streams: usize, tokens: usize) -> Result<Self, Error> {
        let pages: Vec<u32> = (0..(streams * CONTEXT / PAGE_TOKENS) as u32).collect();
        let shape = KvShape {
            layers: 1,
            heads: DECODER.key_heads,
            head_size: DECODER.head_size,
        };
        let mut cache = self.backend.kv_cache(shape, pages.len())?;
        let start = CONTEXT - tokens;
        let mut runs = Vec::new();
        let mut visible: Vec<Range<usize>> = Vec::new();
        for pages in pages.chunks(CONTEXT / PAGE_TOKENS) {
            let rows = visible.len()..visible.len() + tokens;
            runs.push(PagedRun { rows, start, pages });
            visible.extend((start..CONTEXT).map(|token| 0..token + 1));
        }
        let batch = PagedBatch::dense(&runs, &visible);
        self.layers(DECODER, visible.len(), |backend, fused, out| {
            backend.attend_paged(fused, batch, &mut cache, 0, out);
        })?;

        self.norm("last norm", streams, DECODER.width())?;
        self.linear("LM head", [streams, DECODER.width(), VOCABULARY], false)?;
        let logits = self.matrix(streams, VOCABULARY)?;
        let draws: Vec<_> = (0..streams as u32).map(Draw::greedy).collect();
        self.count("sampling", |backend| drop(backend.draw(&logits, &draws)));
        Ok(self)
    }

    fn tower(mut self, patches: usize) -> Result<Self, Error> {
        const PATCH_VALUES: usize = 3 * 2 * 14 * 14;
        let width = TOWER.width();
        self.linear("patch embedding", [patches, PATCH_VALUES, width], false)?;
        let picture = [Segment {
            queries: 0..patches,
            keys: 0..patches,
        }];
        self.layers(TOWER, patches, |backend, fused, out| {
            backend.attend_fused(fused, &picture, out);
        })?;

        // Four patches make one token.
        self.norm("merger norm", patches, width)?;
        self.linear("merger up", [patches / 4, 4 * width, 4 * width], false)?;
        self.linear(
            "merger down",
            [patches / 4, 4 * width, DECODER.width()],
            false,
        )?;
        Ok(self)
    }

    /// Counts the recurrence of one layer of Gated DeltaNet, with 16 heads of 128.
    fn recurrence(mut self, rows: usize) -> Result<Self, Error> {
        let heads = DeltaHeads {
            key: 16,
            value: 16,
            key_size: 128,
            value_size: 128,
        };
        let convolution = Convolution {
            weights: self.matrix(4, heads.fused_width())?,
            activation: Some(Activation::Silu),
        };
        let rule = DeltaRule {
            heads,
            decay: self.matrix(2, heads.value)?,
        };
        let segments = [StateSegment {
            rows: 0..rows,
            from: Some(0),
            to: 0,
        }];
        let mut slots = self.matrix(1, heads.state_values())?;
        let fused = self.matrix(rows, heads.fused_width())?;
        let mut out = self.matrix(rows, heads.fused_width())?;
        let columns = Columns {
            matrix: &fused,
            first: 0,
        };
        fn states<'a>(slots: &'a mut Matrix, segments: &'a [StateSegment]) -> States<'a> {
            States {
                slots,
                first: 0,
                segments,
            }
        }
        self.count("convolution", |backend| {
            backend.convolve(
                columns,
                &convolution,
                states(&mut slots, &segments),
                &mut out,
            );
        });
        self.count("delta rule", |backend| {
            backend.delta_rule(
                &fused,
                columns,
                &rule,
                states(&mut slots, &segments),
                &mut out,
            );
        });
        Ok(self)
    }

    /// Counts one token's way through 8 of a layer's 128 experts.
    fn experts(mut self) -> Result<Self, Error> {
        const WIDTH: usize = 2048;
        const EXPERT_WIDTH: usize = 768;
        let router = Router {
            count: 128,
            chosen: 8,
            normalizes_chosen: true,
            has_shared: false,
        };
        let stack = |inputs, outputs, is_gated| {
            let layers = (0..router.count).map(|_| self.weights(inputs, outputs, is_gated));
            self.backend.stack(layers.collect::<Result<_, _>>()?)
        };
        let mixture = Mixture {
            router,
            scales: self.matrix(1, router.count)?,
            up: stack(WIDTH, EXPERT_WIDTH, true)?,
            down: stack(EXPERT_WIDTH, WIDTH, false)?,
            activation: Activation::Silu,
        };
        let space = MixtureSpace {
            hidden: &mut self.matrix(router.chosen, EXPERT_WIDTH)?,
            outputs: &mut self.matrix(router.chosen, WIDTH)?,
        };
        let input = self.matrix(1, WIDTH)?;
        let logits = self.matrix(1, router.count)?;
        let mut out = self.matrix(1, WIDTH)?;
        self.count("experts", |backend| {
            backend.mix_experts(&input, &logits, &mixture, space, &mut out);
        });
        Ok(self)
    }

    fn total(&self, of: fn(&LoopCount) -> usize) -> usize {
        self.entries
            .iter()
            .map(|entry| entry.calls * of(&entry.count))
            .sum()
    }

    fn report(&self) -> Value {
        let describe = |entry: &Entry| {
            json!({
                "operation": entry.operation,
                "loop": entry.count.name,
                "calls": entry.calls,
                "tasks": entry.count.tasks,
                "work": entry.count.work,
                "longest_share": entry.count.longest as f64 / entry.count.work as f64,
            })
        };
        let loops: Vec<_> = self.entries.iter().map(describe).collect();
        let work = self.total(|count| count.work);
        let longest_share = self.total(|count| count.longest) as f64 / work as f64;
        json!({"work": work, "longest_share": longest_share, "loops": loops})
    }
}

fn stages(set: InstructionSet, threads: usize) -> Result<Vec<(&'static str, Stage)>, Error> {
    let stage = || Stage::new(set, threads);
    Ok(vec![
        ("decode", stage()?.decoder(1, 1)?),
        ("decode_16_streams", stage()?.decoder(16, 1)?),
        ("verify_5_tokens", stage()?.decoder(1, 5)?),
        ("prefill_96_tokens", stage()?.decoder(1, 96)?),
        ("prefill_512_tokens", stage()?.decoder(1, 512)?),
        ("tower", stage()?.tower(4096)?),
        ("tower_1024_patches", stage()?.tower(1024)?),
        ("recurrence_decode", stage()?.recurrence(1)?),
        ("recurrence_prefill", stage()?.recurrence(512)?),
        ("experts_decode", stage()?.experts()?),
    ])
}

/// For each stage, the longest thread's share of its work, and the same for each of its loops.
pub fn report(set: InstructionSet, threads: usize) -> Result<Value, Error> {
    let mut report = json!({"instruction_set": set.name(), "threads": threads, "stages": {}});
    for (name, stage) in stages(set, threads)? {
        report["stages"][name] = stage.report();
    }
    Ok(report)
}
