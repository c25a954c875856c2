//! Hyper-connections, through which Qwen4's branches read and write several residual streams. They are not split among
//! ranks.

use anyhow::Result;
use tapetum_kernels::{
    Activation, Backend, Columns, Finish, Matrix, Norm, Pointwise, Tap, Weights,
};

use super::config::{BlockConfig, StreamsConfig};
use super::workspace::StreamSpace;
use crate::checkpoint::{Loader, Origin};

/// Mixes the streams into one input. A low-rank layer gives a gate for each of their values.
pub struct StreamReader {
    count: usize,
    norm: Norm,
    down: Weights,
    up: Weights,
}

/// The reference divides these layers' outputs by the number of streams.
fn load_averaging(
    scope: &Loader<'_>,
    name: &str,
    outputs: usize,
    width: usize,
    count: usize,
) -> Result<Weights> {
    let stored = scope.at(name).tensor("weight", &[outputs, count * width])?;
    let factors = vec![(count as f32).recip(); outputs];
    let weights = scope.pack(&stored.scale_rows(&factors), None)?;
    let origin = Origin {
        scales: Some(factors),
        ..scope.origin(name, outputs, count * width)
    };
    Ok(scope.adaptable(weights, vec![origin]))
}

impl StreamReader {
    pub fn load(scope: &Loader<'_>, block: &BlockConfig, config: StreamsConfig) -> Result<Self> {
        let StreamsConfig { count, rank } = config;
        let width = block.width;
        let all: Vec<usize> = (0..count * width).collect();
        // They are small, and all that a layer reads passes through them.
        let scope = &scope.quantizing(None);
        Ok(Self {
            count,
            norm: block
                .norm
                .load_values(scope, "hc_norm", &[all.len()], &all, width)?,
            down: load_averaging(scope, "input_mix_weight_down", rank, width, count)?,
            up: scope.linear("input_mix_weight_up", all.len(), rank, false)?,
        })
    }

    pub fn cost(&self) -> usize {
        self.down.cost() + self.up.cost()
    }

    /// Writes the mean of the gated streams to `out`, and leaves the streams in `space.normed`, each normalised.
    pub fn read(&self, backend: &dyn Backend, space: &mut StreamSpace, out: &mut Matrix) {
        let StreamSpace {
            values,
            normed,
            reduced,
            gated,
            ..
        } = space;
        let rows = values.rows();
        let all_columns = values.width();
        normed.reshape(rows, all_columns);
        backend.map_to_columns(Pointwise::Scale(1.0), values, 0, normed);
        backend.norm_heads(normed, 0..all_columns, &self.norm);
        backend.linear(
            normed,
            &self.down,
            Finish::Activate(Activation::Silu),
            reduced,
        );
        backend.linear(
            reduced,
            &self.up,
            Finish::Activate(Activation::Sigmoid),
            gated,
        );
        let factors = Columns {
            matrix: normed,
            first: 0,
        };
        backend.multiply(factors, None, gated);

        gated.reshape(rows * self.count, all_columns / self.count);
        let weight = (self.count as f32).recip();
        let taps: Vec<Tap> = (0..gated.rows() as u32)
            .map(|row| Tap { row, weight })
            .collect();
        backend.blend_rows(gated, &taps, self.count, out);
    }
}

/// Gives one branch its input, and decides how much of its output each stream gains.
pub struct HyperConnection {
    reader: StreamReader,
    injection: Weights,
}

impl HyperConnection {
    pub fn load(scope: &Loader<'_>, block: &BlockConfig, config: StreamsConfig) -> Result<Self> {
        let count = config.count;
        let unquantized = scope.quantizing(None);
        Ok(Self {
            reader: StreamReader::load(scope, block, config)?,
            injection: load_averaging(
                &unquantized,
                "block_inject_weight",
                count,
                block.width,
                count,
            )?,
        })
    }

    pub fn cost(&self) -> usize {
        self.reader.cost() + self.injection.cost()
    }

    /// Also leaves the streams' shares of the branch's output in `space.shares`. Each is from 0 to 2.
    pub fn read(&self, backend: &dyn Backend, space: &mut StreamSpace, out: &mut Matrix) {
        self.reader.read(backend, space, out);
        let sigmoid = Finish::Activate(Activation::Sigmoid);
        backend.linear(&space.normed, &self.injection, sigmoid, &mut space.shares);
        backend.map(Pointwise::Scale(2.0), &mut space.shares);
    }
}
