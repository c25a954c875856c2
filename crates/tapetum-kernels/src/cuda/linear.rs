//! Linear layers: rounding the inputs, the product, and what finishes it.
//!
//! In bf16, inputs and outputs are usually of that type already, and the bias is part of the
//! product. In f16, whose range is too small for some models, they are f32, and each row of inputs
//! is scaled to fit while it is rounded.

use super::builder::Builder;
use super::libraries::Address;
use super::memory::values;
use super::program::{Command, Product, Values, words};
use super::rows::{activation_number, row_threads};
use super::weights::Packed;
use crate::{Activation, DType, Finish, Matrix, Weights};

/// Up to here, our own kernels multiply the weights as they stream by. Above, cuBLASLt does.
const STREAMING_ROWS: usize = 16;
const STREAMING_THREADS: usize = 256;
const FINISHING_THREADS: usize = 128;

/// What becomes of a product's sums. It is `ENDING` in `kernels/linear.cuh`.
#[derive(Clone, Copy)]
struct Ending {
    factors: Address,
    bias: Values,
    outputs: usize,
    gated: bool,
    activation: Option<Activation>,
    add: bool,
    out: Values,
}

impl Ending {
    fn arguments(&self) -> Vec<u64> {
        let Self {
            factors,
            bias,
            outputs,
            gated,
            activation,
            add,
            out,
        } = *self;
        words![
            factors,
            bias,
            outputs,
            gated,
            activation_number(activation),
            add,
            out
        ]
    }

    /// The sums in a row.
    fn width(&self) -> usize {
        if self.gated {
            2 * self.outputs
        } else {
            self.outputs
        }
    }

    /// Whether the sums must wait outside `out` until they are finished.
    fn needs_scratch(&self) -> bool {
        self.gated || self.add && self.factors != 0
    }
}

impl Builder {
    /// Rows go in as many parts as the scratch buffers need.
    pub fn linear(&mut self, input: &Matrix, weights: &Weights, finish: Finish, out: &Matrix) {
        let packed: &Packed = weights.storage.get();
        let source = values(input);
        let ending = Ending {
            factors: if self.dtype == DType::F16 {
                self.scratch.factors.address
            } else {
                0
            },
            bias: packed.bias(false),
            outputs: weights.outputs,
            gated: weights.gated,
            activation: if let Finish::Activate(activation) = finish {
                Some(activation)
            } else {
                None
            },
            add: finish == Finish::Add,
            out: values(out),
        };
        let is_rounded =
            source.dtype() == self.dtype && packed.terms == weights.inputs && packed.order() == 0;

        let mut most_rows = input.rows().max(1);
        if !is_rounded {
            most_rows =
                most_rows.min(self.scratch.rounded.bytes / (packed.terms * self.dtype.bytes()));
        }
        if ending.factors != 0 {
            most_rows = most_rows.min(self.scratch.factors.bytes / 4);
        }
        if ending.needs_scratch() {
            most_rows = most_rows
                .min(self.scratch.sums.bytes / (ending.width() * ending.out.dtype().bytes()));
        }
        let parts = input.rows().div_ceil(most_rows).max(1);
        let part_rows = input.rows().div_ceil(parts).max(1);

        for first in (0..input.rows()).step_by(part_rows) {
            let rows = part_rows.min(input.rows() - first);
            let source = source.skip(first * weights.inputs);
            let inputs = if is_rounded {
                source.address
            } else {
                self.scratch.rounded.address
            };
            if !is_rounded {
                let arguments = words![
                    source,
                    weights.inputs,
                    packed.order(),
                    packed.terms,
                    inputs,
                    ending.factors
                ];
                self.launch(
                    "round_inputs",
                    [rows, 1, 1],
                    row_threads(packed.terms),
                    arguments,
                );
            }
            let ending = Ending {
                out: ending.out.skip(first * weights.outputs),
                ..ending
            };
            if rows <= STREAMING_ROWS && packed.codes.is_none() && self.dtype != DType::F32 {
                self.multiply_streaming(packed, inputs, rows, ending);
            } else {
                self.multiply_and_finish(packed, inputs, rows, ending);
            }
        }
    }

    /// `activation(left half) * right half`
    pub fn gate(&mut self, input: &Matrix, activation: Activation, out: &Matrix) {
        let ending = Ending {
            factors: 0,
            bias: Values::NULL,
            outputs: out.width(),
            gated: true,
            activation: Some(activation),
            add: false,
            out: values(out),
        };
        self.finish_product(values(input), out.rows(), ending);
    }

    fn multiply_streaming(
        &mut self,
        packed: &Packed,
        inputs: Address,
        rows: usize,
        ending: Ending,
    ) {
        let kernel = if rows <= 8 {
            "multiply_8_rows"
        } else {
            "multiply_16_rows"
        };
        let arguments = [
            words![packed.values.address, inputs, rows, packed.terms],
            ending.arguments(),
        ]
        .concat();
        self.launch(
            kernel,
            [ending.width().div_ceil(16), 1, 1],
            STREAMING_THREADS,
            arguments,
        );
    }

    /// The product does as much of the ending as it can, and one more kernel does any rest.
    fn multiply_and_finish(
        &mut self,
        packed: &Packed,
        inputs: Address,
        rows: usize,
        mut ending: Ending,
    ) {
        let sums = if ending.needs_scratch() {
            Values {
                address: self.scratch.sums.address,
                ..ending.out
            }
        } else {
            ending.out
        };
        let mut product = Product {
            dtype: self.dtype,
            inputs,
            weights: packed.values.address,
            bias: Values::NULL,
            out: sums,
            rows,
            terms: packed.terms,
            outputs: ending.width(),
            out_stride: ending.width(),
            add: false,
        };
        // The factors come before the bias and the addition.
        if ending.factors == 0 {
            product.bias = packed.bias(sums.is_narrow);
            product.add = std::mem::take(&mut ending.add);
            ending.bias = Values::NULL;
        }
        match packed.quantized_arguments() {
            None => self.push(Command::Product(product)),
            Some(codes) => self.multiply_quantized(&codes, product),
        }
        if ending.factors != 0 || ending.activation.is_some() {
            self.finish_product(sums, rows, ending);
        }
    }

    fn finish_product(&mut self, sums: Values, rows: usize, ending: Ending) {
        let grid = [rows, ending.outputs.div_ceil(8 * FINISHING_THREADS), 1];
        self.launch(
            "finish_product",
            grid,
            FINISHING_THREADS,
            [words![sums], ending.arguments()].concat(),
        );
    }

    /// With many rows, slabs of the weights are unpacked for cuBLASLt. `codes` are the arguments
    /// that describe them.
    fn multiply_quantized(&mut self, codes: &[u64], product: Product) {
        let Product {
            inputs,
            bias,
            out,
            rows,
            terms,
            outputs,
            add,
            ..
        } = product;
        if rows <= STREAMING_ROWS {
            let arguments = [
                codes.to_vec(),
                words![inputs, rows, outputs, bias, add, out],
            ]
            .concat();
            return self.launch(
                "multiply_quantized",
                [outputs.div_ceil(4), rows.div_ceil(4), 1],
                128,
                arguments,
            );
        }
        let slab = self.scratch.slab.address;
        // A multiple of 8 keeps each part of the output aligned.
        let fitting = self.scratch.slab.bytes / (terms * self.dtype.bytes());
        let slab_rows = if fitting < 8 {
            fitting
        } else {
            fitting / 8 * 8
        };
        for first in (0..outputs).step_by(slab_rows) {
            let outputs = slab_rows.min(outputs - first);
            self.launch(
                "unpack_slab",
                [outputs, 1, 1],
                256,
                [codes.to_vec(), words![first, slab]].concat(),
            );
            let part = Product {
                weights: slab,
                bias: bias.skip(first),
                out: out.skip(first),
                outputs,
                ..product
            };
            self.push(Command::Product(part));
        }
    }
}
