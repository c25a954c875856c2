//! The settings of a layer norm or an RMS norm, and the loading of its weights.

use anyhow::Result;
use tapetum_kernels::{Norm, NormKind};

use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub kind: NormKind,
    pub epsilon: f32,
    /// It is added to the stored weights. Gemma stores them as differences from 1.
    pub weight_offset: f32,
}

impl NormConfig {
    pub fn rms(epsilon: f32) -> Self {
        Self {
            kind: NormKind::Rms,
            epsilon,
            weight_offset: 0.0,
        }
    }

    pub fn layer(epsilon: f32) -> Self {
        Self {
            kind: NormKind::Layer,
            ..Self::rms(epsilon)
        }
    }

    /// Makes an RMS norm of these weights, which are not stored as a norm's.
    pub fn with_weights(self, loader: &Loader<'_>, weights: &[f32]) -> Result<Norm> {
        Ok(Norm {
            kind: NormKind::Rms,
            epsilon: self.epsilon,
            scale: loader.constant(weights, weights.len())?,
            shift: None,
        })
    }

    pub fn load(self, loader: &Loader<'_>, name: &str, width: usize) -> Result<Norm> {
        let all: Vec<usize> = (0..width).collect();
        self.load_values(loader, name, &[width], &all, width)
    }

    /// Loads the stored weights that have these indices, as rows of `width`.
    pub fn load_values(
        self,
        loader: &Loader<'_>,
        name: &str,
        shape: &[usize],
        indices: &[usize],
        width: usize,
    ) -> Result<Norm> {
        let scope = loader.at(name);
        let read = |name| -> Result<Vec<f32>> {
            let whole = scope.values(name, shape)?;
            Ok(indices.iter().map(|&index| whole[index]).collect())
        };
        let mut scale = read("weight")?;
        for weight in &mut scale {
            *weight += self.weight_offset;
        }
        let shift = match self.kind {
            NormKind::Layer => Some(loader.constant(&read("bias")?, width)?),
            NormKind::Rms => None,
        };
        Ok(Norm {
            kind: self.kind,
            epsilon: self.epsilon,
            scale: loader.constant(&scale, width)?,
            shift,
        })
    }
}
