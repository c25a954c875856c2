//! Prints this CPU's limits, and the rate of the kernels at the shapes of SmolVLM-256M, as one JSON
//! object.

use std::time::Instant;

use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_kernels::{
    Activation, Backend, Columns, DType, Error, Finish, Heads, Matrix, Segment, Tensor, Weights,
};

const PATCHES: usize = 1024;
const TOWER_WIDTH: usize = 768;

fn noise(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..count).map(|_| random.f32() - 0.5).collect()
}

/// The best of several tries, as for the limits themselves.
fn shortest_seconds(mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..16).map(time).fold(f64::MAX, f64::min)
}

struct Linear {
    inputs: usize,
    outputs: usize,
    finish: Finish,
}

/// One [`Linear`] with its buffers, and a copy of its weights for each layer.
struct Operation {
    input: Matrix,
    copies: Vec<Weights>,
    finish: Finish,
    out: Matrix,
}

struct Rates {
    gflops: f64,
    weight_gb_per_s: f64,
}

/// Multiplies `rows` rows through `layers` copies of `shapes`, so that weights come from memory as
/// they do in a model.
fn products(
    backend: &dyn Backend,
    rows: usize,
    layers: usize,
    shapes: &[Linear],
) -> Result<Rates, Error> {
    let mut operations = Vec::new();
    for &Linear {
        inputs,
        outputs,
        finish,
    } in shapes
    {
        let mut input = backend.matrix(rows * inputs)?;
        let mut out = backend.matrix(rows * outputs)?;
        backend.upload(&noise(rows * inputs), inputs, &mut input);
        out.reshape(rows, outputs);
        let scaled: Vec<f32> = noise(inputs * outputs)
            .iter()
            .map(|weight| weight / 8.0)
            .collect();
        let tensor = Tensor::from_f32(DType::Bf16, &scaled, inputs);
        let copies: Vec<Weights> = (0..layers)
            .map(|_| backend.pack(&[&tensor], None))
            .collect::<Result<_, _>>()?;
        operations.push(Operation {
            input,
            copies,
            finish,
            out,
        });
    }
    let seconds = shortest_seconds(|| {
        for layer in 0..layers {
            for Operation {
                input,
                copies,
                finish,
                out,
            } in &mut operations
            {
                backend.linear(input, &copies[layer], *finish, out);
            }
        }
    });
    let weights: usize = shapes
        .iter()
        .map(|shape| layers * shape.inputs * shape.outputs)
        .sum();
    Ok(Rates {
        gflops: (2 * rows * weights) as f64 / seconds / 1e9,
        weight_gb_per_s: (2 * weights) as f64 / seconds / 1e9,
    })
}

fn tower_attention(backend: &dyn Backend) -> Result<f64, Error> {
    let mut fused = backend.matrix(3 * PATCHES * TOWER_WIDTH)?;
    let mut out = backend.matrix(PATCHES * TOWER_WIDTH)?;
    backend.upload(
        &noise(3 * PATCHES * TOWER_WIDTH),
        3 * TOWER_WIDTH,
        &mut fused,
    );
    let inputs = [0, 1, 2].map(|part| Columns {
        matrix: &fused,
        first: part * TOWER_WIDTH,
    });
    let tile = [Segment {
        queries: 0..PATCHES,
        keys: 0..PATCHES,
    }];
    let seconds =
        shortest_seconds(|| backend.attend(inputs, Heads::new(12, 12, 64), &tile, &mut out));
    Ok((4 * PATCHES * PATCHES * TOWER_WIDTH) as f64 / seconds / 1e9)
}

fn main() -> Result<(), Error> {
    let set = InstructionSet::choose()?;
    let cpu = Cpu::new(
        set,
        std::thread::available_parallelism().map_or(1, usize::from),
    )?;
    let backend = &*cpu.automatic_backend(DType::Bf16);
    let gelu = Finish::Activate(Activation::GeluTanh);
    let silu = Finish::Activate(Activation::Silu);
    let linear = |inputs, outputs, finish| Linear {
        inputs,
        outputs,
        finish,
    };
    let tower = [
        linear(768, 2304, Finish::Store),
        linear(768, 768, Finish::Add),
        linear(768, 3072, gelu),
        linear(3072, 768, Finish::Add),
    ];
    let decoder = [
        linear(576, 960, Finish::Store),
        linear(576, 576, Finish::Add),
        linear(576, 3072, silu),
        linear(1536, 576, Finish::Add),
    ];
    let figures = [
        ("peak_gflops", cpu.measure_peak()),
        ("bandwidth_gb_per_s", cpu.measure_bandwidth()?),
        (
            "tower_products_gflops",
            products(backend, PATCHES, 4, &tower)?.gflops,
        ),
        ("tower_attention_gflops", tower_attention(backend)?),
        (
            "decode_products_gb_per_s",
            products(backend, 1, 40, &decoder)?.weight_gb_per_s,
        ),
        (
            "decode_16_products_gflops",
            products(backend, 16, 40, &decoder)?.gflops,
        ),
    ];
    let fields = figures
        .map(|(name, figure)| format!("\"{name}\": {figure:.1}"))
        .join(", ");
    println!(
        "{{\"instruction_set\": \"{}\", \"has_vnni\": {}, \"threads\": {}, {fields}}}",
        set.name(),
        backend.describe().contains("with VNNI"),
        cpu.threads()
    );
    Ok(())
}
