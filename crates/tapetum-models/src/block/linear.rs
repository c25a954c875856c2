//! A block's linear layer: some rows and columns of stored layers, perhaps with a LoRA for picture rows, or with
//! bounds.

use std::ops::Range;

use anyhow::Result;
use tapetum_kernels::{Backend, DType, Finish, Matrix, Tensor, Weights};

use super::clipped::Clipped;
use super::workspace::LinearSpace;
use crate::checkpoint::{Loader, Origin};

/// Some rows of a stored layer.
pub struct Source {
    name: &'static str,
    stored_rows: usize,
    rows: Vec<usize>,
}

impl Source {
    pub fn new(
        name: &'static str,
        stored_rows: usize,
        rows: impl IntoIterator<Item = usize>,
    ) -> Self {
        Self {
            name,
            stored_rows,
            rows: rows.into_iter().collect(),
        }
    }

    pub fn whole(name: &'static str, stored_rows: usize) -> Self {
        Self::new(name, stored_rows, 0..stored_rows)
    }

    /// Reads these rows and `columns` of the weight in `scope`, which has `stored_columns` in all.
    fn read(
        &self,
        scope: &Loader<'_>,
        stored_columns: usize,
        columns: Range<usize>,
    ) -> Result<Tensor> {
        let whole = scope.tensor("weight", &[self.stored_rows, stored_columns])?;
        let rows = self.rows.iter().copied();
        if columns.len() == stored_columns && rows.clone().eq(0..self.stored_rows) {
            return Ok(whole);
        }
        Ok(whole.select(rows, columns))
    }
}

/// Says how a [`Linear`] is put together from stored layers.
pub struct LinearPlan<'a> {
    /// Their rows are stacked in this order. A gated layer has two: the gate, then what it multiplies.
    pub sources: &'a [Source],
    pub gated: bool,
    pub stored_columns: usize,
    /// The inputs that this rank has.
    pub columns: Range<usize>,
    pub has_bias: bool,
    /// It is false where another rank adds the bias.
    pub adds_bias: bool,
    /// A factor for each output, which is folded into the weights. The layer must have one source.
    pub scales: Option<&'a [f32]>,
    /// Whether the weights are multiplied by zero, because another rank computes the same product.
    pub is_duplicate: bool,
    pub lora_rank: Option<usize>,
    /// Whether each source has bounds for its inputs and its outputs.
    pub is_clipped: bool,
}

impl<'a> LinearPlan<'a> {
    pub fn new(sources: &'a [Source], stored_columns: usize, has_bias: bool) -> Self {
        Self {
            sources,
            gated: false,
            stored_columns,
            columns: 0..stored_columns,
            has_bias,
            adds_bias: true,
            scales: None,
            is_duplicate: false,
            lora_rank: None,
            is_clipped: false,
        }
    }

    pub fn load(&self, loader: &Loader<'_>) -> Result<Linear> {
        if self.is_clipped {
            return Ok(Linear::Clipped(self.load_clipped(loader)?));
        }
        let weights = self.load_weights(loader)?;
        Ok(match self.lora_rank {
            Some(rank) => Linear::WithLora(weights, self.load_lora(loader, rank)?),
            None => Linear::Plain(weights),
        })
    }

    /// The sources' bounds differ, so they cannot run as one product.
    fn load_clipped(&self, loader: &Loader<'_>) -> Result<Clipped> {
        let mut clipped = Clipped::default();
        for source in self.sources {
            let alone = LinearPlan {
                sources: std::slice::from_ref(source),
                gated: false,
                columns: self.columns.clone(),
                ..*self
            };
            let weights = alone.load_weights(loader)?;
            clipped.push(&loader.at(source.name), weights, source.rows.len())?;
        }
        Ok(clipped)
    }

    /// Loads the one product, without a LoRA or bounds.
    pub fn load_weights(&self, loader: &Loader<'_>) -> Result<Weights> {
        let mut parts = Vec::new();
        for source in self.sources {
            let part = source.read(
                &loader.at(source.name),
                self.stored_columns,
                self.columns.clone(),
            )?;
            parts.push(self.scaled(part));
        }
        let bias = self.bias(loader)?;
        // A LoRA is added before the gate is applied, so the gate cannot then be fused into the product.
        let weights = if self.gated && self.lora_rank.is_none() {
            loader.pack_gated(&parts[0], &parts[1], bias.as_deref())?
        } else {
            loader.pack_all(&parts, bias.as_deref())?
        };
        // A duplicate adds nothing, whatever the adapter.
        if self.is_duplicate {
            return Ok(weights);
        }
        let origin = |source| self.origin(loader, source);
        Ok(loader.adaptable(weights, self.sources.iter().map(origin).collect()))
    }

    fn origin(&self, loader: &Loader<'_>, source: &Source) -> Origin {
        Origin {
            rows: source.rows.iter().copied().collect(),
            columns: self.columns.clone().collect(),
            scales: self.scales.map(<[f32]>::to_vec),
            ..loader.origin(source.name, source.stored_rows, self.stored_columns)
        }
    }

    fn scaled(&self, tensor: Tensor) -> Tensor {
        if self.is_duplicate {
            let zeros = vec![0.0; tensor.rows()];
            return tensor.scale_rows(&zeros);
        }
        match self.scales {
            Some(scales) => tensor.scale_rows(scales),
            None => tensor,
        }
    }

    fn bias(&self, loader: &Loader<'_>) -> Result<Option<Vec<f32>>> {
        let mut bias = Vec::new();
        for source in self.sources {
            let Some(stored) =
                loader.biases(&[(source.name, source.stored_rows)], self.has_bias)?
            else {
                return Ok(None);
            };
            for &row in &source.rows {
                let scale = self.scales.map_or(1.0, |scales| scales[row]);
                bias.push(stored[row] * scale);
            }
        }
        Ok(self.adds_bias.then_some(bias))
    }

    /// The sources' A matrices are stacked, so their B matrices lie along a diagonal.
    fn load_lora(&self, loader: &Loader<'_>, rank: usize) -> Result<Lora> {
        let stacked_rank = rank * self.sources.len();
        let mut a_parts = Vec::new();
        let mut b_parts = Vec::new();
        for (index, source) in self.sources.iter().enumerate() {
            let scope = loader.at(source.name);
            let all_rows = Source::whole(source.name, rank);
            a_parts.push(all_rows.read(
                &scope.at("Plora_A"),
                self.stored_columns,
                self.columns.clone(),
            )?);

            let b = self.scaled(source.read(&scope.at("Plora_B"), rank, 0..rank)?);
            let mut padded = vec![0.0; b.rows() * stacked_rank];
            for (row, values) in padded.chunks_mut(stacked_rank).enumerate() {
                b.read_row(row, 0, &mut values[index * rank..][..rank]);
            }
            let dtype = if self.is_duplicate {
                DType::F32
            } else {
                b.dtype()
            };
            b_parts.push(Tensor::from_f32(dtype, &padded, stacked_rank));
        }
        let loader = loader.quantizing(None);
        Ok(Lora {
            a: loader.pack_all(&a_parts, None)?,
            b: loader.pack_all(&b_parts, None)?,
        })
    }
}

/// Adds `b(a(input))` to a layer's output.
pub struct Lora {
    a: Weights,
    b: Weights,
}

impl Lora {
    fn apply(
        &self,
        backend: &dyn Backend,
        weights: &Weights,
        input: &Matrix,
        finish: Finish,
        space: &mut LinearSpace,
        out: &mut Matrix,
    ) {
        let (sums, first_finish) = match finish {
            Finish::Activate(_) => (&mut space.gate_and_up, Finish::Store),
            _ => (&mut *out, finish),
        };
        backend.linear(input, weights, first_finish, sums);
        if !space.picture_rows.is_empty() {
            backend.linear(input, &self.a, Finish::Store, &mut space.reduced);
            backend.gather_rows(&space.reduced, &space.picture_rows, &mut space.masked);
            backend.linear(&space.masked, &self.b, Finish::Add, sums);
        }
        if let Finish::Activate(activation) = finish {
            backend.gate(&space.gate_and_up, activation, out);
        }
    }
}

pub enum Linear {
    Plain(Weights),
    WithLora(Weights, Lora),
    Clipped(Clipped),
}

impl Linear {
    /// Returns the weights of a layer that needs no workspace.
    pub fn plain(&self) -> &Weights {
        match self {
            Self::Plain(weights) => weights,
            _ => panic!("the layer is more than one product"),
        }
    }

    /// Returns the multiply-adds for one row.
    pub fn cost(&self) -> usize {
        match self {
            Self::Plain(weights) | Self::WithLora(weights, _) => weights.cost(),
            Self::Clipped(clipped) => clipped.cost(),
        }
    }

    pub fn apply(
        &self,
        backend: &dyn Backend,
        input: &Matrix,
        finish: Finish,
        space: &mut LinearSpace,
        out: &mut Matrix,
    ) {
        match self {
            Self::Plain(weights) => backend.linear(input, weights, finish, out),
            Self::WithLora(weights, lora) => {
                lora.apply(backend, weights, input, finish, space, out)
            }
            Self::Clipped(clipped) => clipped.apply(backend, input, finish, space, out),
        }
    }
}
