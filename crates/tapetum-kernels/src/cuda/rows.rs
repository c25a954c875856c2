//! Operations on whole rows: moving, looking up and normalising.

use std::ops::Range;

use super::builder::{Builder, threads_for};
use super::libraries::Address;
use super::memory::values;
use super::program::{Values, words};
use super::weights::Packed;
use crate::{Activation, Matrix, Norm, NormKind, Placement, Tap, Weights};

/// As `kernels/common.cuh` numbers them.
pub fn activation_number(activation: Option<Activation>) -> usize {
    activation.map_or(0, |activation| activation as usize + 1)
}

fn shift_of(norm: &Norm) -> Values {
    norm.shift.as_ref().map_or(Values::NULL, values)
}

/// A thread for each piece of eight columns.
pub fn row_threads(width: usize) -> usize {
    threads_for(width.div_ceil(8), 512)
}

impl Builder {
    /// A list that is not given stands for 0, 1, 2 and so on.
    pub fn move_rows(
        &mut self,
        input: &Matrix,
        sources: Option<&[u32]>,
        targets: Option<&[u32]>,
        placement: Placement,
        out: &Matrix,
    ) {
        let rows = sources.or(targets).map_or(input.rows(), <[u32]>::len);
        let [sources, targets] =
            [sources, targets].map(|list| list.map_or(0, |list| self.list(list)));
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

    pub fn blend_rows(&mut self, table: &Matrix, taps: &[Tap], count: usize, out: Values) {
        let arguments = words![values(table), self.list(taps), count, table.width(), out];
        self.launch(
            "blend_rows",
            [taps.len() / count, 1, 1],
            row_threads(table.width()),
            arguments,
        );
    }

    /// `rows` holds tokens or, if `drawn` is not null, places among the tokens there.
    pub fn lookup(
        &mut self,
        table: &Weights,
        rows: &[u32],
        drawn: Address,
        scale: f32,
        out: &Matrix,
    ) {
        let packed: &Packed = table.storage.get();
        let (kernel, of_table) = match packed.quantized_arguments() {
            None => ("look_up", words![packed.values.address, packed.terms]),
            Some(arguments) => (
                "look_up_quantized",
                [arguments, words![packed.order()]].concat(),
            ),
        };
        let of_rows = words![self.list(rows), drawn, table.inputs, scale, values(out)];
        self.launch(
            kernel,
            [rows.len(), 1, 1],
            row_threads(table.inputs),
            [of_table, of_rows].concat(),
        );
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
