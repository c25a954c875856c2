//! Operations on whole rows: moving, looking up and normalising.

use std::ops::Range;

use super::builder::{Builder, threads_for};
use super::libraries::{Address, NULL};
use super::memory::values;
use super::program::{Values, words};
use super::weights::Packed;
use crate::{Activation, Columns, Matrix, Norm, NormKind, Placement, Pointwise, Tap, Weights};

/// An activation's number in the `Activation` enum of `kernels/common.cuh`.
pub fn activation_number(activation: Option<Activation>) -> usize {
    activation.map_or(0, |activation| activation as usize + 1)
}

fn shift_of(norm: &Norm) -> Values {
    norm.shift.as_ref().map_or(Values::NULL, values)
}

/// The size of a block that has a thread for each piece of eight columns.
pub fn row_threads(width: usize) -> usize {
    threads_for(width.div_ceil(8), 512)
}

impl Builder {
    /// Row `sources[i]` of `input` goes to row `targets[i]` of `out`. A list that is not given
    /// stands for 0, 1, 2 and so on.
    pub fn move_rows(
        &mut self,
        input: &Matrix,
        sources: Option<&[u32]>,
        targets: Option<&[u32]>,
        placement: Placement,
        out: &Matrix,
    ) {
        let rows = sources.or(targets).map_or(input.rows(), <[u32]>::len);
        let sources = sources.map_or(NULL, |sources| self.list(sources));
        let targets = targets.map_or(NULL, |targets| self.list(targets));
        let arguments = words![
            values(input),
            sources,
            targets,
            out.width(),
            placement == Placement::Add,
            values(out)
        ];
        self.launch(
            "move_rows",
            [rows, 1, 1],
            row_threads(out.width()),
            arguments,
        );
    }

    pub fn multiply(&mut self, factors: Columns<'_>, activation: Option<Activation>, out: &Matrix) {
        let arguments = words![
            values(factors.matrix).skip(factors.first),
            factors.matrix.width(),
            activation_number(activation),
            out.width(),
            values(out),
        ];
        let threads = row_threads(out.width());
        self.launch("multiply_rows", [out.rows(), 1, 1], threads, arguments);
    }

    pub fn add_to_streams(&mut self, input: &Matrix, factors: &Matrix, streams: &Matrix) {
        let width = input.width();
        let arguments = words![values(input), values(factors), width, values(streams)];
        let grid = [input.rows(), factors.width(), 1];
        self.launch("add_to_streams", grid, row_threads(width), arguments);
    }

    /// The kernel scales, clamps and caps, and is given values that do nothing for two of those.
    pub fn map(&mut self, function: Pointwise, input: &Matrix, first: usize, out: &Matrix) {
        let mut factor = 1.0_f32;
        let mut bounds = [f32::NEG_INFINITY, f32::INFINITY];
        let mut cap = 0.0_f32;
        match function {
            Pointwise::Scale(given) => factor = given,
            Pointwise::Clamp { min, max } => bounds = [min, max],
            Pointwise::SoftCap(given) => cap = given,
        }
        let [min, max] = bounds;
        let target = values(out).skip(first);
        let width = input.width();
        let arguments = words![
            values(input),
            width,
            factor,
            min,
            max,
            cap,
            target,
            out.width()
        ];
        self.launch(
            "map_rows",
            [input.rows(), 1, 1],
            row_threads(width),
            arguments,
        );
    }

    pub fn blend_rows(&mut self, table: &Matrix, taps: &[Tap], count: usize, out: Values) {
        let arguments = words![values(table), self.list(taps), count, table.width(), out];
        self.launch(
            "blend_rows",
            [taps.len() / count, 1, 1],
            row_threads(table.width()),
            arguments,
        );
    }

    /// `rows` holds tokens or, if `drawn` is not null, indices into the tokens at that address.
    pub fn lookup(
        &mut self,
        table: &Weights,
        rows: &[u32],
        drawn: Address,
        scale: f32,
        out: &Matrix,
    ) {
        let packed: &Packed = table.storage.get();
        let (kernel, mut arguments) = match packed.quantized_arguments() {
            None => ("look_up", words![packed.values.address, packed.terms]),
            Some(mut arguments) => {
                arguments.push(packed.order());
                ("look_up_quantized", arguments)
            }
        };
        let row_list = self.list(rows);
        arguments.extend(words![row_list, drawn, table.inputs, scale, values(out)]);
        let threads = row_threads(table.inputs);
        self.launch(kernel, [rows.len(), 1, 1], threads, arguments);
    }

    /// Normalises each run of `columns` that is as wide as the norm.
    pub fn normalize(&mut self, input: &Matrix, columns: Range<usize>, norm: &Norm, out: &Matrix) {
        let size = norm.scale.width();
        assert!(columns.len().is_multiple_of(size) && columns.end <= input.width());
        let arguments = words![
            values(input).skip(columns.start),
            input.width(),
            size,
            norm.kind == NormKind::Layer,
            norm.epsilon,
            values(&norm.scale),
            shift_of(norm),
            norm.scale.rows(),
            values(out).skip(columns.start),
        ];
        self.launch(
            "normalize",
            [input.rows(), columns.len() / size, 1],
            threads_for(size.div_ceil(8), 1024),
            arguments,
        );
    }

    pub fn normalize_groups(
        &mut self,
        input: &Matrix,
        groups: usize,
        norm: &Norm,
        activation: Option<Activation>,
        out: &Matrix,
    ) {
        let arguments = words![
            values(input),
            input.rows(),
            input.width(),
            input.width() / groups,
            norm.epsilon,
            values(&norm.scale),
            shift_of(norm),
            activation_number(activation),
            values(out),
        ];
        self.launch("normalize_groups", [groups, 1, 1], 512, arguments);
    }
}
