//! The settings of a layer norm or an RMS norm, and the loading of its weights.

use std::ops::Range;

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

    pub fn load(self, loader: &Loader<'_>, name: &str, width: usize) -> Result<Norm> {
        self.load_rows(loader, name, &[width], 0..1)
    }

    /// Loads some rows of a norm of shape `[heads, size]`, in which each head has its own weights.
    pub fn load_rows(
        self,
        loader: &Loader<'_>,
        name: &str,
        shape: &[usize],
        rows: Range<usize>,
    ) -> Result<Norm> {
        let scope = loader.at(name);
        let width = shape[shape.len() - 1];
        let read = |name| -> Result<Vec<f32>> {
            let whole = scope.tensor(name, shape)?;
            Ok(whole.select_rows(rows.clone()).to_f32())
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
