//! Unpacks one layer of GPTQ, AWQ, fp8 or compressed-tensors to a byte a weight, with a scale for each row and group.

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use tapetum_kernels::{Code, Precision, Quantized, Scale, Tensor};

use super::{Method, Scheme};
use crate::checkpoint::Loader;
use crate::checkpoint::tensors::Stored;

const SCALE_NAMES: [&str; 3] = ["scales", "weight_scale", "weight_scale_inv"];
/// The field of a word that each of AWQ's eight neighbours has.
const AWQ_FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub fn is_quantized(layer: &Loader<'_>) -> bool {
    [
        "qweight",
        "weight_packed",
        "weight_scale",
        "weight_scale_inv",
    ]
    .iter()
    .any(|name| layer.has(name))
}

/// The tensors of one layer of `[outputs, inputs]`.
struct Layer<'a> {
    scheme: &'a Scheme,
    outputs: usize,
    inputs: usize,
    codes: &'a Stored,
    scales: &'a Stored,
    zeros: Option<&'a Stored>,
    order: Option<&'a Stored>,
}

pub fn read_layer(
    layer: &Loader<'_>,
    scheme: &Scheme,
    outputs: usize,
    inputs: usize,
) -> Result<Tensor> {
    let method = scheme.method.with_context(|| {
        format!(
            "{} is quantized, but the settings have no quantization_config",
            layer.scope()
        )
    })?;
    let is_packed_by_column = matches!(method, Method::Gptq | Method::Awq);
    let first_of = |names: &[&'static str]| {
        names
            .iter()
            .copied()
            .find(|name| layer.has(name))
            .unwrap_or(names[0])
    };
    let optional = |name| {
        Ok::<_, anyhow::Error>(
            layer
                .has(name)
                .then(|| layer.stored(name))
                .transpose()?
                .flatten(),
        )
    };
    let codes = layer.stored(if is_packed_by_column {
        "qweight"
    } else {
        first_of(&["weight", "weight_packed"])
    })?;
    let scales = layer.stored(first_of(&SCALE_NAMES[usize::from(!is_packed_by_column)..]))?;
    let zeros = if is_packed_by_column {
        layer.stored("qzeros")?
    } else {
        optional("weight_zero_point")?
    };
    let order = optional(first_of(&["g_idx", "weight_g_idx"]))?;
    // An index gives only names.
    let Some((codes, scales)) = codes.zip(scales) else {
        return Ok(Tensor::shape_only(
            Precision::Codes(Code::Int4, inputs),
            outputs,
            inputs,
        ));
    };
    let tensors = Layer {
        scheme,
        outputs,
        inputs,
        codes,
        scales,
        zeros,
        order,
    };
    tensors
        .read(method)
        .with_context(|| format!("could not read the quantized layer {}", layer.scope()))
}

/// The `index`th field of words that hold `code`s from their low bits up.
fn field(words: &[u32], index: usize, code: Code) -> u8 {
    (words[index * code.bits() / 32] >> (index * code.bits() % 32) & ((1 << code.bits()) - 1)) as u8
}

fn words_for(count: usize, code: Code) -> usize {
    (count * code.bits()).div_ceil(32)
}

impl Layer<'_> {
    fn code(&self, method: Method) -> Result<Code> {
        let Self {
            outputs,
            inputs,
            codes,
            ..
        } = *self;
        let shape = |code| match method {
            Method::Gptq => [words_for(inputs, code), outputs],
            Method::Awq => [inputs, words_for(outputs, Code::Int4)],
            _ => [outputs, words_for(inputs, code)],
        };
        let code = match codes.dtype {
            Dtype::I32 => [Code::Int4, Code::Int8]
                .into_iter()
                .find(|&code| codes.shape == shape(code)),
            Dtype::I8 => (codes.shape == [outputs, inputs]).then_some(Code::Int8),
            Dtype::F8_E4M3 => (codes.shape == [outputs, inputs]).then_some(Code::Fp8),
            other => bail!("its weights are stored as {other}, which tapetum does not implement"),
        };
        code.with_context(|| {
            format!(
                "its weights have shape {:?}, which is not {outputs}x{inputs} in 4 or 8 bits",
                codes.shape
            )
        })
    }

    fn read(&self, method: Method) -> Result<Tensor> {
        let (
            &Self {
                outputs, inputs, ..
            },
            code,
        ) = (self, self.code(method)?);
        let by_column = matches!(method, Method::Gptq | Method::Awq);
        // The scales' extent along the outputs and along the inputs.
        let (bands, group_count) = match self.scales.shape[..] {
            [groups, bands] if by_column => (bands, groups),
            [] => (1, 1),
            [bands] => (bands, 1),
            [bands, groups] => (bands, groups),
            _ => (0, 0),
        };
        let span = |total: usize, count: usize, listed: Option<usize>| {
            let spans = listed.into_iter().chain([total / count.max(1)]);
            spans
                .into_iter()
                .find(|&span| span > 0 && total.div_ceil(span) == count)
        };
        let [listed_band, listed_group] =
            [0, 1].map(|axis| self.scheme.block.map(|block| block[axis]));
        let spans = span(outputs, bands, listed_band).zip(span(
            inputs,
            group_count,
            listed_group.or(self.scheme.group),
        ));
        let (band, group) = spans.with_context(|| {
            format!(
                "its scales have shape {:?}, which does not fit {outputs}x{inputs}",
                self.scales.shape
            )
        })?;
        let listed = self
            .scheme
            .uniform_bits
            .map(|bits| (bits, inputs.div_ceil(self.scheme.group.unwrap_or(inputs))));
        let bits = code.bits();
        ensure!(
            listed.is_none_or(|listed| listed == (bits, group_count)),
            "it has {bits} bits and {group_count} group(s), and the settings say otherwise"
        );
        self.check_types_and_shapes(by_column, code, bands, group_count)?;
        if !self.codes.has_values() {
            return Ok(Tensor::shape_only(
                Precision::Codes(code, group),
                outputs,
                inputs,
            ));
        }

        let (factors, zeros) = (
            self.scales.floats(1, bands * group_count)?.to_f32(),
            self.zeros(method, code, bands, group_count)?,
        );
        let scale = |at: usize| {
            let (band, group) = (at / group_count / band, at % group_count);
            let factor = factors[if by_column {
                group * bands + band
            } else {
                band * group_count + group
            }];
            Scale {
                factor,
                zero: f32::from(zeros[band * group_count + group]),
            }
        };
        let (scales, groups) = (
            (0..outputs * group_count).map(scale).collect(),
            self.groups(group, group_count)?,
        );
        Ok(Quantized {
            code,
            codes: self.codes(method, code)?,
            groups,
            scales,
            group_count,
            byte_inputs: false,
        }
        .into())
    }

    /// Of the scales, the zeros and the order.
    fn check_types_and_shapes(
        &self,
        by_column: bool,
        code: Code,
        bands: usize,
        groups: usize,
    ) -> Result<()> {
        self.scales
            .float_type()
            .context("its tensor of scales cannot be read")?;
        let lacks_zeros = self.scheme.needs_zeros && self.zeros.is_none() && code != Code::Fp8;
        ensure!(
            !lacks_zeros,
            "the settings say that it is not symmetric, but it has no weight_zero_point"
        );
        let lacks_order = self.scheme.needs_order && self.order.is_none() && groups > 1;
        ensure!(
            !lacks_order,
            "the settings say that it is in act-order, but it has no g_idx"
        );
        if let Some(Stored { dtype, shape, .. }) = self.zeros.filter(|_| code != Code::Fp8) {
            let fits = match dtype {
                Dtype::I32 if by_column => *shape == [groups, words_for(bands, code)],
                Dtype::I32 => *shape == [words_for(bands, code), groups],
                Dtype::I8 => !by_column && shape.iter().product::<usize>() == bands * groups,
                _ => false,
            };
            ensure!(
                fits,
                "its zeros are {dtype} {shape:?}, which does not fit scales of {:?}",
                self.scales.shape
            );
        }
        if let Some(Stored { dtype, shape, .. }) = self.order {
            let inputs = self.inputs;
            ensure!(
                *dtype == Dtype::I32 && *shape == [inputs],
                "its g_idx is {dtype} {shape:?}, not I32 [{inputs}]"
            );
        }
        Ok(())
    }

    fn codes(&self, method: Method, code: Code) -> Result<Vec<u8>> {
        let Self {
            outputs,
            inputs,
            codes: stored,
            ..
        } = *self;
        let mut codes = vec![0; outputs * inputs];
        if stored.dtype != Dtype::I32 {
            stored.read_into(&mut codes)?;
            codes
                .iter_mut()
                .filter(|_| code == Code::Int8)
                .for_each(|code| *code ^= 0x80);
            return Ok(codes);
        }
        let (words, stride, per_word) = (
            stored.words(&stored.shape)?,
            stored.shape[1],
            32 / code.bits(),
        );
        for (row, codes) in codes.chunks_mut(inputs).enumerate() {
            match method {
                Method::Gptq => {
                    for (codes, word) in codes
                        .chunks_mut(per_word)
                        .zip(words[row..].iter().step_by(stride))
                    {
                        codes
                            .iter_mut()
                            .enumerate()
                            .for_each(|(at, out)| *out = field(&[*word], at, code));
                    }
                }
                Method::Awq => {
                    let words = words[row / 8..].iter().step_by(stride);
                    codes
                        .iter_mut()
                        .zip(words)
                        .for_each(|(out, word)| *out = field(&[*word], AWQ_FIELDS[row % 8], code));
                }
                _ => codes
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, out)| *out = field(&words[row * stride..], at, code)),
            }
        }
        Ok(codes)
    }

    /// `[bands, groups]`, as unsigned codes.
    fn zeros(&self, method: Method, code: Code, bands: usize, groups: usize) -> Result<Vec<u8>> {
        let midpoint = if code == Code::Fp8 {
            0
        } else {
            1 << (code.bits() - 1)
        };
        let Some(stored) = self.zeros.filter(|_| code != Code::Fp8) else {
            return Ok(vec![midpoint; bands * groups]);
        };
        let (places, stride) = (
            (0..bands).flat_map(|band| (0..groups).map(move |group| (band, group))),
            words_for(bands, code),
        );
        Ok(match method {
            Method::Gptq | Method::Awq => {
                let mut words = stored.words(&[groups, stride])?;
                // They were lowered as whole words, so a zero of 0 has borrowed from its neighbour.
                let ones = if code == Code::Int4 {
                    0x1111_1111
                } else {
                    0x0101_0101
                };
                words
                    .iter_mut()
                    .filter(|_| self.scheme.zeros_are_lowered)
                    .for_each(|word| *word = word.wrapping_add(ones));
                let index = |band: usize| {
                    if method == Method::Awq {
                        band / 8 * 8 + AWQ_FIELDS[band % 8]
                    } else {
                        band
                    }
                };
                places
                    .map(|(band, group)| field(&words[group * stride..], index(band), code))
                    .collect()
            }
            _ if stored.dtype == Dtype::I32 => {
                let (words, per_word) = (stored.words(&[stride, groups])?, 32 / code.bits());
                places
                    .map(|(band, group)| {
                        field(
                            &[words[band / per_word * groups + group]],
                            band % per_word,
                            code,
                        )
                    })
                    .collect()
            }
            _ => {
                let mut signed = vec![0; bands * groups];
                stored.read_into(&mut signed)?;
                signed
                    .into_iter()
                    .map(|zero| zero.wrapping_add(midpoint))
                    .collect()
            }
        })
    }

    /// The group of each column. compressed-tensors writes -1 where it has no order.
    fn groups(&self, size: usize, count: usize) -> Result<Vec<u32>> {
        let listed = self
            .order
            .map(|order| order.words(&[self.inputs]))
            .transpose()?
            .filter(|groups| !groups.contains(&u32::MAX));
        let groups = listed.unwrap_or_else(|| {
            (0..self.inputs)
                .map(|column| (column / size) as u32)
                .collect()
        });
        ensure!(
            groups.iter().all(|&group| (group as usize) < count),
            "its g_idx names a group past the {count} that it has"
        );
        Ok(groups)
    }
}
