//! Unpacks one layer of GPTQ, AWQ, fp8 or compressed-tensors to a byte a weight, with a scale for each row and group.
//!
//! A group is a set of inputs that share a scale, and a band is a run of outputs that do. GPTQ and AWQ store their
//! tensors transposed, with the outputs on the last axis.

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use tapetum_kernels::{Code, Precision, Quantized, Scale, Tensor};

use super::scheme::{Method, Scheme};
use crate::checkpoint::catalog::TensorScope;
use crate::checkpoint::stored::Stored;

/// AWQ packs eight neighbouring outputs into a word, in these fields.
const AWQ_FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub fn is_quantized(layer: &TensorScope<'_>) -> bool {
    let names = [
        "qweight",
        "weight_packed",
        "weight_scale",
        "weight_scale_inv",
    ];
    names.iter().any(|name| layer.has(name))
}

pub fn read_layer(
    scope: &TensorScope<'_>,
    scheme: &Scheme,
    outputs: usize,
    inputs: usize,
) -> Result<Tensor> {
    let method = scheme.method.with_context(|| {
        format!(
            "{} is quantized, but the settings have no quantization_config",
            scope.describe()
        )
    })?;
    // If the layer has neither name, the error names the usual one.
    let either = |usual, other| {
        if !scope.has(usual) && scope.has(other) {
            other
        } else {
            usual
        }
    };
    let (codes, scales, zeros);
    if is_transposed(method) {
        codes = scope.get("qweight")?;
        let other_name = either("weight_scale", "weight_scale_inv");
        scales = scope.get(either("scales", other_name))?;
        zeros = scope.get("qzeros")?;
    } else {
        codes = scope.get(either("weight", "weight_packed"))?;
        scales = scope.get(either("weight_scale", "weight_scale_inv"))?;
        zeros = scope.get_optional("weight_zero_point")?;
    }
    let order = scope.get_optional(either("g_idx", "weight_g_idx"))?;
    let (Some(codes), Some(scales)) = (codes, scales) else {
        // An index gives only names, so any precision will do.
        let precision = Precision::Codes(Code::Int4, inputs);
        return Ok(Tensor::shape_only(precision, outputs, inputs));
    };
    let layer = Layer {
        scheme,
        method,
        is_transposed: is_transposed(method),
        outputs,
        inputs,
        codes,
        scales,
        zeros,
        order,
    };
    layer
        .read()
        .with_context(|| format!("could not read the quantized layer {}", scope.describe()))
}

/// One of the layers that a tensor has along its first axis, as experts are stored.
#[derive(Clone, Copy)]
pub struct StackEntry {
    pub index: usize,
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// Whether each layer is stored as `[inputs, outputs]`, and its scales likewise.
    pub is_transposed: bool,
}

/// Returns the name under which a stack in fp8 has its scales.
pub fn stack_scales(name: &str) -> String {
    format!("{name}_scale_inv")
}

pub fn read_stacked_layer(
    scope: &TensorScope<'_>,
    scheme: &Scheme,
    name: &str,
    entry: StackEntry,
) -> Result<Tensor> {
    let stored_name = scope.stored_name(name)?;
    ensure!(
        scheme.method == Some(Method::Fp8),
        "{stored_name} has scales, but the settings' quantization_config is not fp8"
    );
    let (Some(codes), Some(scales)) = (scope.get(name)?, scope.get(&stack_scales(name))?) else {
        let precision = Precision::Codes(Code::Fp8, entry.inputs);
        return Ok(Tensor::shape_only(precision, entry.outputs, entry.inputs));
    };
    ensure!(
        [codes, scales].map(|stack| stack.shape.first()) == [Some(&entry.count); 2],
        "{stored_name} and its scales do not have {} entries each",
        entry.count
    );
    let layer = Layer {
        scheme,
        method: Method::Fp8,
        is_transposed: entry.is_transposed,
        outputs: entry.outputs,
        inputs: entry.inputs,
        codes: &codes.entry(entry.index)?,
        scales: &scales.entry(entry.index)?,
        zeros: None,
        order: None,
    };
    layer
        .read()
        .with_context(|| format!("could not read the quantized stack {stored_name}"))
}

fn is_transposed(method: Method) -> bool {
    matches!(method, Method::Gptq | Method::Awq)
}

/// Returns the `index`th field of words that hold codes from their low bits up.
fn field(words: &[u32], index: usize, code: Code) -> u8 {
    let first_bit = index * code.bits();
    let mask = (1 << code.bits()) - 1;
    ((words[first_bit / 32] >> (first_bit % 32)) & mask) as u8
}

fn words_for(count: usize, code: Code) -> usize {
    (count * code.bits()).div_ceil(32)
}

/// Returns the size of `count` parts that cover `total`: the listed size if it fits, and otherwise an even share.
fn part_size(total: usize, count: usize, listed: Option<usize>) -> Option<usize> {
    let even = total / count.max(1);
    let fits = |&size: &usize| size > 0 && total.div_ceil(size) == count;
    listed.into_iter().chain([even]).find(fits)
}

/// How a layer's scales and zero points cover its weights.
#[derive(Clone, Copy)]
struct ScaleGrid {
    bands: usize,
    band_size: usize,
    groups: usize,
    group_size: usize,
}

/// The stored tensors of one layer of shape `[outputs, inputs]`.
struct Layer<'a> {
    scheme: &'a Scheme,
    method: Method,
    /// Whether the outputs are on the last axis of its tensors.
    is_transposed: bool,
    outputs: usize,
    inputs: usize,
    codes: &'a Stored,
    scales: &'a Stored,
    zeros: Option<&'a Stored>,
    /// The group of each input, for a layer in act-order.
    order: Option<&'a Stored>,
}

impl Layer<'_> {
    fn read(&self) -> Result<Tensor> {
        let code = self.code()?;
        let grid = self.scale_grid()?;
        self.check_against_settings(code, grid)?;
        self.check_zeros(code, grid)?;
        self.check_order()?;
        if !self.codes.has_values() {
            let precision = Precision::Codes(code, grid.group_size);
            return Ok(Tensor::shape_only(precision, self.outputs, self.inputs));
        }
        let quantized = Quantized {
            code,
            scales: self.read_scales(code, grid)?,
            groups: self.read_groups(grid)?,
            codes: self.read_codes(code)?,
            group_count: grid.groups,
            byte_inputs: false,
        };
        Ok(quantized.into())
    }

    /// Finds the kind of the codes from their tensor's type and shape.
    fn code(&self) -> Result<Code> {
        let Self {
            outputs,
            inputs,
            codes,
            ..
        } = *self;
        let packed_shape = |code| match self.method {
            Method::Gptq => [words_for(inputs, code), outputs],
            Method::Awq => [inputs, words_for(outputs, Code::Int4)],
            Method::Fp8 | Method::CompressedTensors => [outputs, words_for(inputs, code)],
        };
        let is_unpacked = if self.is_transposed {
            codes.shape == [inputs, outputs]
        } else {
            codes.shape == [outputs, inputs]
        };
        match codes.dtype {
            Dtype::I32 if codes.shape == packed_shape(Code::Int4) => Ok(Code::Int4),
            Dtype::I32 if codes.shape == packed_shape(Code::Int8) => Ok(Code::Int8),
            Dtype::I8 if is_unpacked => Ok(Code::Int8),
            Dtype::F8_E4M3 if is_unpacked => Ok(Code::Fp8),
            Dtype::I32 | Dtype::I8 | Dtype::F8_E4M3 => bail!(
                "its weights have shape {:?}, which is not {outputs}x{inputs} in 4 or 8 bits",
                codes.shape
            ),
            other => bail!("its weights are stored as {other}, which tapetum does not implement"),
        }
    }

    fn scale_grid(&self) -> Result<ScaleGrid> {
        let Self {
            outputs, inputs, ..
        } = *self;
        let misfit = || {
            format!(
                "its scales have shape {:?}, which does not fit {outputs}x{inputs}",
                self.scales.shape
            )
        };
        let (bands, groups) = match self.scales.shape[..] {
            [groups, bands] if self.is_transposed => (bands, groups),
            [bands, groups] => (bands, groups),
            [bands] => (bands, 1),
            [] => (1, 1),
            _ => bail!(misfit()),
        };
        let (listed_band_size, listed_group_size) = match self.scheme.block {
            Some([rows, columns]) => (Some(rows), Some(columns)),
            None => (None, self.scheme.group),
        };
        Ok(ScaleGrid {
            bands,
            band_size: part_size(outputs, bands, listed_band_size).with_context(misfit)?,
            groups,
            group_size: part_size(inputs, groups, listed_group_size).with_context(misfit)?,
        })
    }

    fn check_against_settings(&self, code: Code, grid: ScaleGrid) -> Result<()> {
        if let Some(listed_bits) = self.scheme.uniform_bits {
            let listed_groups = self
                .inputs
                .div_ceil(self.scheme.group.unwrap_or(self.inputs));
            ensure!(
                code.bits() == listed_bits && grid.groups == listed_groups,
                "it has {} bits and {} group(s), and the settings say otherwise",
                code.bits(),
                grid.groups
            );
        }
        self.scales
            .float_type()
            .context("its tensor of scales cannot be read")?;
        let lacks_zeros = self.scheme.needs_zeros && self.zeros.is_none() && code != Code::Fp8;
        ensure!(
            !lacks_zeros,
            "the settings say that it is not symmetric, but it has no weight_zero_point"
        );
        let lacks_order = self.scheme.needs_order && self.order.is_none() && grid.groups > 1;
        ensure!(
            !lacks_order,
            "the settings say that it is in act-order, but it has no g_idx"
        );
        Ok(())
    }

    fn check_zeros(&self, code: Code, grid: ScaleGrid) -> Result<()> {
        let Some(Stored { dtype, shape, .. }) = self.zeros else {
            return Ok(());
        };
        // Floats have no zero point, so whatever is stored for them is not read.
        if code == Code::Fp8 {
            return Ok(());
        }
        let band_words = words_for(grid.bands, code);
        let fits = match dtype {
            Dtype::I32 if self.is_transposed => *shape == [grid.groups, band_words],
            Dtype::I32 => *shape == [band_words, grid.groups],
            Dtype::I8 if !self.is_transposed => {
                shape.iter().product::<usize>() == grid.bands * grid.groups
            }
            _ => false,
        };
        ensure!(
            fits,
            "its zeros are {dtype} {shape:?}, which does not fit scales of {:?}",
            self.scales.shape
        );
        Ok(())
    }

    fn check_order(&self) -> Result<()> {
        if let Some(Stored { dtype, shape, .. }) = self.order {
            let inputs = self.inputs;
            ensure!(
                *dtype == Dtype::I32 && *shape == [inputs],
                "its g_idx is {dtype} {shape:?}, not I32 [{inputs}]"
            );
        }
        Ok(())
    }

    /// Returns `[outputs, inputs]` codes, with integers unsigned.
    fn read_codes(&self, code: Code) -> Result<Vec<u8>> {
        let mut codes = vec![0; self.outputs * self.inputs];
        if self.codes.dtype != Dtype::I32 {
            self.codes.read_into(&mut codes)?;
            if self.is_transposed {
                let of_output = |output: usize| codes[output..].iter().step_by(self.outputs);
                codes = (0..self.outputs).flat_map(of_output).copied().collect();
            }
            if code == Code::Int8 {
                // Flipping the sign bit adds 128.
                for value in &mut codes {
                    *value ^= 0x80;
                }
            }
            return Ok(codes);
        }
        let words = self.codes.words(&self.codes.shape)?;
        for (output, row) in codes.chunks_mut(self.inputs).enumerate() {
            self.unpack_row(&words, output, code, row);
        }
        Ok(codes)
    }

    fn unpack_row(&self, words: &[u32], output: usize, code: Code, row: &mut [u8]) {
        let stride = self.codes.shape[1];
        match self.method {
            // An output's words form a column, and each holds neighbouring inputs.
            Method::Gptq => {
                let column = words[output..].iter().step_by(stride);
                for (neighbours, &word) in row.chunks_mut(32 / code.bits()).zip(column) {
                    for (index, value) in neighbours.iter_mut().enumerate() {
                        *value = field(&[word], index, code);
                    }
                }
            }
            // Eight outputs share a column, which has one word for each input.
            Method::Awq => {
                let column = words[output / 8..].iter().step_by(stride);
                for (value, &word) in row.iter_mut().zip(column) {
                    *value = field(&[word], AWQ_FIELDS[output % 8], code);
                }
            }
            Method::Fp8 | Method::CompressedTensors => {
                let row_words = &words[output * stride..];
                for (input, value) in row.iter_mut().enumerate() {
                    *value = field(row_words, input, code);
                }
            }
        }
    }

    /// Returns `[outputs, groups]` scales.
    fn read_scales(&self, code: Code, grid: ScaleGrid) -> Result<Vec<Scale>> {
        let factors = self.scales.floats(1, grid.bands * grid.groups)?.to_f32();
        let zeros = self.read_zeros(code, grid)?;
        let mut scales = Vec::with_capacity(self.outputs * grid.groups);
        for output in 0..self.outputs {
            let band = output / grid.band_size;
            for group in 0..grid.groups {
                let factor = if self.is_transposed {
                    factors[group * grid.bands + band]
                } else {
                    factors[band * grid.groups + group]
                };
                let zero = f32::from(zeros[band * grid.groups + group]);
                scales.push(Scale { factor, zero });
            }
        }
        Ok(scales)
    }

    /// Returns `[bands, groups]` zero points, as unsigned codes.
    fn read_zeros(&self, code: Code, grid: ScaleGrid) -> Result<Vec<u8>> {
        let count = grid.bands * grid.groups;
        if code == Code::Fp8 {
            return Ok(vec![0; count]);
        }
        let midpoint: u8 = 1 << (code.bits() - 1);
        let Some(stored) = self.zeros else {
            return Ok(vec![midpoint; count]);
        };
        if self.is_transposed {
            return self.unpack_transposed_zeros(stored, code, grid);
        }
        if stored.dtype == Dtype::I32 {
            return unpack_zeros(stored, code, grid);
        }
        let mut signed = vec![0; count];
        stored.read_into(&mut signed)?;
        Ok(signed
            .into_iter()
            .map(|zero| zero.wrapping_add(midpoint))
            .collect())
    }

    /// GPTQ and AWQ have one row of words for each group.
    fn unpack_transposed_zeros(
        &self,
        stored: &Stored,
        code: Code,
        grid: ScaleGrid,
    ) -> Result<Vec<u8>> {
        let stride = words_for(grid.bands, code);
        let mut words = stored.words(&[grid.groups, stride])?;
        if self.scheme.zeros_are_lowered {
            // They were lowered as whole words, so a zero point of 0 has borrowed from its neighbour.
            let one_in_each_field = match code {
                Code::Int4 => 0x1111_1111,
                _ => 0x0101_0101,
            };
            for word in &mut words {
                *word = word.wrapping_add(one_in_each_field);
            }
        }
        let mut zeros = Vec::with_capacity(grid.bands * grid.groups);
        for band in 0..grid.bands {
            let index = match self.method {
                Method::Awq => band / 8 * 8 + AWQ_FIELDS[band % 8],
                _ => band,
            };
            for group in 0..grid.groups {
                zeros.push(field(&words[group * stride..], index, code));
            }
        }
        Ok(zeros)
    }

    /// Returns the group of each input.
    fn read_groups(&self, grid: ScaleGrid) -> Result<Vec<u32>> {
        let mut groups: Vec<u32> = (0..self.inputs)
            .map(|input| (input / grid.group_size) as u32)
            .collect();
        if let Some(order) = self.order {
            let listed = order.words(&[self.inputs])?;
            // compressed-tensors writes -1 where it has no order.
            if !listed.contains(&u32::MAX) {
                groups = listed;
            }
        }
        ensure!(
            groups.iter().all(|&group| (group as usize) < grid.groups),
            "its g_idx names a group past the {} that it has",
            grid.groups
        );
        Ok(groups)
    }
}

/// compressed-tensors has one column of words for each group, and each word holds neighbouring bands.
fn unpack_zeros(stored: &Stored, code: Code, grid: ScaleGrid) -> Result<Vec<u8>> {
    let words = stored.words(&[words_for(grid.bands, code), grid.groups])?;
    let per_word = 32 / code.bits();
    let mut zeros = Vec::with_capacity(grid.bands * grid.groups);
    for band in 0..grid.bands {
        for group in 0..grid.groups {
            let word = words[band / per_word * grid.groups + group];
            zeros.push(field(&[word], band % per_word, code));
        }
    }
    Ok(zeros)
}
