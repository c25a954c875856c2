//! A block's linear layer: some rows and columns of stored layers, and perhaps a low-rank update for picture rows.

use std::ops::Range;

use anyhow::Result;
use tapetum_kernels::{Backend, DType, Finish, Matrix, Tensor, Weights};

use crate::checkpoint::Loader;

/// Some outputs of a stored layer.
pub struct Source {
    pub name: &'static str,
    pub outputs: usize,
    pub rows: Vec<usize>,
}

impl Source {
    pub fn new(name: &'static str, outputs: usize, rows: impl IntoIterator<Item = usize>) -> Self {
        Self {
            name,
            outputs,
            rows: rows.into_iter().collect(),
        }
    }

    fn read(&self, scope: &Loader<'_>, inputs: usize, columns: &Range<usize>) -> Result<Tensor> {
        let whole = scope.tensor("weight", &[self.outputs, inputs])?;
        let is_whole = columns.len() == inputs && self.rows.iter().copied().eq(0..self.outputs);
        Ok(if is_whole {
            whole
        } else {
            whole.select(self.rows.iter().copied(), columns.clone())
        })
    }
}

pub struct LayerPlan<'a> {
    /// A gated layer has two.
    pub sources: &'a [Source],
    pub gated: bool,
    pub inputs: usize,
    pub columns: Range<usize>,
    pub has_bias: bool,
    /// False where another rank adds the bias.
    pub adds_bias: bool,
    /// One for each output, of a layer with one source.
    pub scales: Option<&'a [f32]>,
    /// Multiplies the weights by zero.
    pub is_spare: bool,
    pub picture_rank: Option<usize>,
}

impl<'a> LayerPlan<'a> {
    pub fn new(sources: &'a [Source], inputs: usize, has_bias: bool) -> Self {
        let (gated, is_spare, scales, picture_rank) = (false, false, None, None);
        Self {
            sources,
            gated,
            inputs,
            columns: 0..inputs,
            has_bias,
            adds_bias: true,
            scales,
            is_spare,
            picture_rank,
        }
    }

    fn scaled(&self, tensor: Tensor) -> Tensor {
        match self.scales {
            _ if self.is_spare => {
                let zeros = vec![0.0; tensor.rows()];
                tensor.scale_rows(&zeros)
            }
            Some(scales) => tensor.scale_rows(scales),
            None => tensor,
        }
    }

    fn bias(&self, loader: &Loader<'_>) -> Result<Option<Vec<f32>>> {
        let mut bias = Vec::new();
        for Source {
            name,
            outputs,
            rows,
        } in self.sources
        {
            let Some(stored) = loader.biases(&[(name, *outputs)], self.has_bias)? else {
                return Ok(None);
            };
            bias.extend(
                rows.iter()
                    .map(|&row| stored[row] * self.scales.map_or(1.0, |scales| scales[row])),
            );
        }
        Ok(self.adds_bias.then_some(bias))
    }

    /// The sources' first factors are stacked, so their second factors lie along a diagonal.
    fn update(&self, loader: &Loader<'_>, rank: usize) -> Result<[Weights; 2]> {
        let (mut down, mut up, width) = (Vec::new(), Vec::new(), rank * self.sources.len());
        for (index, source) in self.sources.iter().enumerate() {
            let scope = loader.at(source.name);
            down.push(Source::new("", rank, 0..rank).read(
                &scope.at("Plora_A"),
                self.inputs,
                &self.columns,
            )?);
            let factor = self.scaled(source.read(&scope.at("Plora_B"), rank, &(0..rank))?);
            let mut spread = vec![0.0; factor.rows() * width];
            spread
                .chunks_mut(width)
                .enumerate()
                .for_each(|(row, out)| factor.read_row(row, 0, &mut out[index * rank..][..rank]));
            up.push(Tensor::from_f32(
                if self.is_spare {
                    DType::F32
                } else {
                    factor.dtype()
                },
                &spread,
                width,
            ));
        }
        let pack = |parts: &[Tensor]| {
            loader
                .quantizing(None)
                .pack(&parts.iter().collect::<Vec<_>>(), None)
        };
        Ok([pack(&down)?, pack(&up)?])
    }

    pub fn load(&self, loader: &Loader<'_>) -> Result<Layer> {
        let read = |source: &Source| {
            Ok(self.scaled(source.read(&loader.at(source.name), self.inputs, &self.columns)?))
        };
        let (parts, bias) = (
            self.sources.iter().map(read).collect::<Result<Vec<_>>>()?,
            self.bias(loader)?,
        );
        // An update comes before the gate, which then cannot be part of the product.
        let weights = if self.gated && self.picture_rank.is_none() {
            loader.pack_gated(&parts[0], &parts[1], bias.as_deref())?
        } else {
            loader.pack(&parts.iter().collect::<Vec<_>>(), bias.as_deref())?
        };
        Ok(Layer {
            weights,
            update: self
                .picture_rank
                .map(|rank| self.update(loader, rank))
                .transpose()?,
        })
    }
}

/// Room for low-rank updates, and the rows that get them.
pub struct Updates {
    /// For each row, its own index if it is a picture's and `ZERO_ROW` if not. Empty if none is.
    pub rows: Vec<u32>,
    pub low: [Matrix; 2],
    /// Gates and what they multiply.
    pub gates: Matrix,
}

pub struct Layer {
    pub weights: Weights,
    update: Option<[Weights; 2]>,
}

impl Layer {
    pub fn apply(
        &self,
        backend: &dyn Backend,
        input: &Matrix,
        finish: Finish,
        updates: &mut Updates,
        out: &mut Matrix,
    ) {
        let Some([down, up]) = &self.update else {
            return backend.linear(input, &self.weights, finish, out);
        };
        let Updates {
            rows,
            low: [all, kept],
            gates,
        } = updates;
        let (sums, first_finish) = if let Finish::Activate(_) = finish {
            (&mut *gates, Finish::Store)
        } else {
            (&mut *out, finish)
        };
        backend.linear(input, &self.weights, first_finish, sums);
        if !rows.is_empty() {
            backend.linear(input, down, Finish::Store, all);
            backend.gather_rows(all, rows, kept);
            backend.linear(kept, up, Finish::Add, sums);
        }
        if let Finish::Activate(activation) = finish {
            backend.gate(gates, activation, out);
        }
    }
}
