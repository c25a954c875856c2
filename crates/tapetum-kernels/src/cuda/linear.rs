//! Linear layers: rounding the inputs, the product, and its epilogue.
//!
//! In bf16, inputs and outputs are usually of that type already, and the bias is part of the
//! product. In f16, whose range is too small for some models, they are f32, and each row of inputs
//! is scaled to fit while it is rounded.

use super::adapters::Terms;
use super::builder::Builder;
use super::libraries::{Address, NULL};
use super::memory::values;
use super::program::{Command, Product, Values, words};
use super::rows::{activation_number, row_threads};
use super::weights::Packed;
use crate::{Activation, DType, Finish, Matrix, Weights};

/// Up to this many rows, our own kernels multiply the weights as they stream by. With more,
/// cuBLASLt does.
const STREAMING_ROWS: usize = 16;
const STREAMING_THREADS: usize = 256;
const FINISHING_THREADS: usize = 128;

/// What happens to a product's sums: `out (+)= activation(sum * factor + bias)`. This mirrors
/// `EPILOGUE` in `kernels/linear.cuh`.
#[derive(Clone, Copy)]
struct Epilogue {
    /// The factor by which each row of inputs was divided to fit f16, or null.
    factors: Address,
    bias: Values,
    outputs: usize,
    gated: bool,
    activation: Option<Activation>,
    add: bool,
    out: Values,
}

impl Epilogue {
    fn arguments(&self) -> Vec<u64> {
        words![
            self.factors,
            self.bias,
            self.outputs,
            self.gated,
            activation_number(self.activation),
            self.add,
            self.out
        ]
    }

    /// The number of sums in a row.
    fn width(&self) -> usize {
        if self.gated {
            2 * self.outputs
        } else {
            self.outputs
        }
    }

    /// Whether the sums must wait outside `out` until they are finished.
    fn needs_scratch(&self) -> bool {
        self.gated || (self.add && self.factors != NULL)
    }

    /// Returns what comes before the activation and, if there is one, what is left. A gated layer's
    /// sums wait at `scratch` in between.
    fn split_at_activation(self, scratch: Address) -> (Self, Option<Self>) {
        let mut before = Self {
            outputs: self.width(),
            gated: false,
            activation: None,
            ..self
        };
        if self.gated {
            before.out.address = scratch;
        }
        let after = Self {
            factors: NULL,
            bias: Values::NULL,
            ..self
        };
        (before, self.activation.is_some().then_some(after))
    }
}

/// How a row of inputs becomes the terms of a product.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub width: usize,
    /// The column of each term, or null if the terms are the columns in their own order.
    pub order: Address,
    pub terms: usize,
}

impl Builder {
    /// Where [`Builder::round_inputs`] leaves the factor by which it has divided each row. It is
    /// null for a type that needs none.
    pub fn input_factors(&self) -> Address {
        match self.dtype {
            DType::F16 => self.scratch.factors.address,
            _ => NULL,
        }
    }

    /// Multiplies the rows in as many passes as the scratch buffers need.
    pub fn linear(
        &mut self,
        input: &Matrix,
        weights: &Weights,
        terms: Option<Terms>,
        finish: Finish,
        out: &Matrix,
    ) {
        let packed: &Packed = weights.storage.get();
        let source = values(input);
        let epilogue = Epilogue {
            factors: self.input_factors(),
            bias: packed.bias(false),
            outputs: weights.outputs,
            gated: weights.gated,
            activation: match finish {
                Finish::Activate(activation) => Some(activation),
                Finish::Store | Finish::Add => None,
            },
            add: finish == Finish::Add,
            out: values(out),
        };
        // The product reads the inputs where they are, unless they need rounding, padding or
        // reordering.
        let needs_rounding = source.dtype() != self.dtype
            || packed.terms != weights.inputs
            || packed.order() != NULL;
        let pass_rows = self.rows_per_pass(input.rows(), packed, needs_rounding, terms, epilogue);

        for first in (0..input.rows()).step_by(pass_rows) {
            let rows = pass_rows.min(input.rows() - first);
            let source = source.skip(first * weights.inputs);
            let inputs = if needs_rounding {
                let rounding = Rounding {
                    width: weights.inputs,
                    order: packed.order(),
                    terms: packed.terms,
                };
                self.round_inputs(source, rows, rounding)
            } else {
                source.address
            };
            let epilogue = Epilogue {
                out: epilogue.out.skip(first * weights.outputs),
                ..epilogue
            };
            let Some(terms) = terms else {
                self.multiply_pass(packed, inputs, rows, epilogue);
                continue;
            };
            let (before, after) = epilogue.split_at_activation(self.scratch.sums.address);
            self.multiply_pass(packed, inputs, rows, before);
            self.add_terms(terms.skip(first), weights, source, rows, before.out);
            if let Some(after) = after {
                self.finish_product(before.out, rows, after);
            }
        }
    }

    fn multiply_pass(&mut self, packed: &Packed, inputs: Address, rows: usize, epilogue: Epilogue) {
        if rows <= STREAMING_ROWS && packed.codes.is_none() && self.dtype != DType::F32 {
            self.multiply_streaming(packed, inputs, rows, epilogue);
        } else {
            self.multiply_and_finish(packed, inputs, rows, epilogue);
        }
    }

    /// Divides `rows` evenly among the fewest passes that each fit the scratch buffers.
    fn rows_per_pass(
        &self,
        rows: usize,
        packed: &Packed,
        needs_rounding: bool,
        terms: Option<Terms>,
        epilogue: Epilogue,
    ) -> usize {
        let mut max_rows = rows.max(1);
        if needs_rounding {
            let row_bytes = packed.terms * self.dtype.bytes();
            max_rows = max_rows.min(self.scratch.rounded.bytes / row_bytes);
        }
        if epilogue.factors != NULL {
            max_rows = max_rows.min(self.scratch.factors.bytes / size_of::<f32>());
        }
        if let Some(terms) = terms {
            max_rows = max_rows.min(self.scratch.slab.bytes / terms.row_bytes());
        }
        if epilogue.needs_scratch() {
            let row_bytes = epilogue.width() * epilogue.out.dtype().bytes();
            max_rows = max_rows.min(self.scratch.sums.bytes / row_bytes);
        }
        let passes = rows.div_ceil(max_rows).max(1);
        rows.div_ceil(passes).max(1)
    }

    /// Writes rows of inputs to scratch memory, in the type and the order of the weights' terms.
    /// Returns their address.
    pub fn round_inputs(&mut self, source: Values, rows: usize, rounding: Rounding) -> Address {
        let rounded = self.scratch.rounded.address;
        let arguments = words![
            source,
            rounding.width,
            rounding.order,
            rounding.terms,
            rounded,
            self.input_factors()
        ];
        let threads = row_threads(rounding.terms);
        self.launch("round_inputs", [rows, 1, 1], threads, arguments);
        rounded
    }

    /// Computes `activation(left half) * right half` of each row.
    pub fn gate(&mut self, input: &Matrix, activation: Activation, out: &Matrix) {
        let epilogue = Epilogue {
            factors: NULL,
            bias: Values::NULL,
            outputs: out.width(),
            gated: true,
            activation: Some(activation),
            add: false,
            out: values(out),
        };
        self.finish_product(values(input), out.rows(), epilogue);
    }

    fn multiply_streaming(
        &mut self,
        packed: &Packed,
        inputs: Address,
        rows: usize,
        epilogue: Epilogue,
    ) {
        let kernel = if rows <= 8 {
            "multiply_8_rows"
        } else {
            "multiply_16_rows"
        };
        let mut arguments = words![packed.values.address, inputs, rows, packed.terms];
        arguments.extend(epilogue.arguments());
        // A block takes 16 rows of weights.
        let grid = [epilogue.width().div_ceil(16), 1, 1];
        self.launch(kernel, grid, STREAMING_THREADS, arguments);
    }

    /// The product does as much of the epilogue as it can, and one more kernel does the rest.
    fn multiply_and_finish(
        &mut self,
        packed: &Packed,
        inputs: Address,
        rows: usize,
        mut epilogue: Epilogue,
    ) {
        let sums = if epilogue.needs_scratch() {
            Values {
                address: self.scratch.sums.address,
                ..epilogue.out
            }
        } else {
            epilogue.out
        };
        let mut product = Product {
            dtype: self.dtype,
            inputs,
            weights: packed.values.address,
            bias: Values::NULL,
            out: sums,
            rows,
            terms: packed.terms,
            outputs: epilogue.width(),
            out_stride: epilogue.width(),
            add: false,
        };
        // The factors must be applied before the bias and the addition, so the product can do those
        // only without factors.
        if epilogue.factors == NULL {
            product.bias = packed.bias(sums.is_bf16);
            product.add = std::mem::take(&mut epilogue.add);
            epilogue.bias = Values::NULL;
        }
        match packed.quantized_arguments() {
            None => self.push(Command::Product(product)),
            Some(codes) if rows <= STREAMING_ROWS => self.multiply_quantized(&codes, product),
            Some(codes) => self.multiply_in_slabs(&codes, product),
        }
        if epilogue.factors != NULL || epilogue.activation.is_some() {
            self.finish_product(sums, rows, epilogue);
        }
    }

    fn finish_product(&mut self, sums: Values, rows: usize, epilogue: Epilogue) {
        let grid = [rows, epilogue.outputs.div_ceil(8 * FINISHING_THREADS), 1];
        let mut arguments = words![sums];
        arguments.extend(epilogue.arguments());
        self.launch("finish_product", grid, FINISHING_THREADS, arguments);
    }

    /// Multiplies few rows by codes, which the kernel unpacks in registers. `codes` are the
    /// arguments that describe the weights.
    fn multiply_quantized(&mut self, codes: &[u64], product: Product) {
        let Product {
            inputs,
            bias,
            out,
            rows,
            outputs,
            add,
            ..
        } = product;
        let mut arguments = codes.to_vec();
        arguments.extend(words![inputs, rows, outputs, bias, add, out]);
        let grid = [outputs.div_ceil(4), rows.div_ceil(4), 1];
        self.launch("multiply_quantized", grid, 128, arguments);
    }

    /// Multiplies many rows by codes, which are unpacked for cuBLASLt one slab of outputs at a
    /// time.
    fn multiply_in_slabs(&mut self, codes: &[u64], product: Product) {
        let Product {
            bias,
            out,
            terms,
            outputs,
            ..
        } = product;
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
            let mut arguments = codes.to_vec();
            arguments.extend(words![first, slab]);
            self.launch("unpack_slab", [outputs, 1, 1], 256, arguments);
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
