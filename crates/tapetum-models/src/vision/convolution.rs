//! A two-dimensional convolution, made of the backend's linear layers.
//!
//! A picture is a matrix with one row a pixel. A convolution is one product for each tap of its kernel, over shifted
//! rows.

use anyhow::Result;
use tapetum_kernels::{Backend, Finish, Matrix, Tensor, Weights, ZERO_ROW};
use tapetum_media::Size;

use crate::checkpoint::Loader;

pub struct Convolution {
    /// There are weights for each tap of the square kernel, in reading order. The first have the bias.
    taps: Vec<Weights>,
    side: usize,
    /// With a stride of 1 the picture is padded all round. With 2 it is padded on the right and below.
    stride: usize,
}

impl Convolution {
    pub fn load(loader: &Loader<'_>, outputs: usize, inputs: usize, side: usize) -> Result<Self> {
        let kernel = loader.tensor("weight", &[outputs, inputs, side, side])?;
        let bias = loader.values("bias", &[outputs])?;
        let values = kernel.to_f32();
        let mut taps = Vec::new();
        for tap in 0..side * side {
            let weights: Vec<f32> = values[tap..].iter().step_by(side * side).copied().collect();
            let weights = Tensor::from_f32(kernel.dtype(), &weights, inputs);
            let bias = if tap == 0 { Some(&bias[..]) } else { None };
            taps.push(loader.pack(&weights, bias)?);
        }
        Ok(Self {
            taps,
            side,
            stride: 1,
        })
    }

    /// Makes it halve both sides of a picture.
    pub fn downsampling(self) -> Self {
        Self { stride: 2, ..self }
    }

    pub fn output_size(&self, input: Size) -> Size {
        Size::new(input.width / self.stride, input.height / self.stride)
    }

    /// Returns the multiply-adds for an input of `size`.
    pub fn cost(&self, size: Size) -> usize {
        self.output_size(size).pixels() * self.taps.len() * self.taps[0].cost()
    }

    /// `input` is a picture of `size`, and `shifted` is scratch space for as many values.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        input: &Matrix,
        size: Size,
        finish: Finish,
        shifted: &mut Matrix,
        out: &mut Matrix,
    ) {
        for (tap, weights) in self.taps.iter().enumerate() {
            backend.gather_rows(input, &self.source_rows(size, tap), shifted);
            let finish = if tap == 0 { finish } else { Finish::Add };
            backend.linear(shifted, weights, finish, out);
        }
    }

    /// Returns the input pixel that a tap reads for each output pixel, or `ZERO_ROW` where it reads padding.
    fn source_rows(&self, size: Size, tap: usize) -> Vec<u32> {
        let padding = if self.stride == 1 { self.side / 2 } else { 0 };
        let source = |output: usize, offset: usize, length: usize| {
            let coordinate = (output * self.stride + offset).checked_sub(padding)?;
            (coordinate < length).then_some(coordinate)
        };
        let outputs = self.output_size(size);
        let mut rows = Vec::with_capacity(outputs.pixels());
        for output_y in 0..outputs.height {
            let y = source(output_y, tap / self.side, size.height);
            for output_x in 0..outputs.width {
                let x = source(output_x, tap % self.side, size.width);
                rows.push(match (y, x) {
                    (Some(y), Some(x)) => (y * size.width + x) as u32,
                    _ => ZERO_ROW,
                });
            }
        }
        rows
    }
}
