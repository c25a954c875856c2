//! Sorts an adapter's tensors into the pair of matrices that each of its modules has.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::config::ADVICE;
use crate::checkpoint::{Stored, TensorFiles, TensorNames};

/// PEFT's two wrappers put this before the name of each of a model's modules.
const WRAPPERS: &str = "base_model.model.";
const DOWN: &str = ".lora_A.weight";
const UP: &str = ".lora_B.weight";
/// PEFT saves these tables whole if it may have changed them, though most often it has not.
const TABLES: [&str; 2] = ["lm_head.weight", "embed_tokens.weight"];

/// A tensor, with its name in the adapter's file.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub name: &'a str,
    pub stored: &'a Stored,
}

impl Named<'_> {
    /// Returns its rows and the values in each. Only a convolution's tensors have more than two axes.
    fn matrix_shape(self) -> Option<[usize; 2]> {
        match self.stored.shape[..] {
            [rows, ref rest @ ..] if !rest.is_empty() => Some([rows, rest.iter().product()]),
            _ => None,
        }
    }

    pub fn values(self) -> Result<Vec<f32>> {
        let name = self.name;
        let tensor = self.stored.floats(1, self.stored.shape.iter().product());
        let values = tensor
            .with_context(|| format!("could not read tensor {name}"))?
            .to_f32();
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "tensor {name} holds a value that is not finite"
        );
        Ok(values)
    }
}

pub struct Pair<'a> {
    /// Its module's name, which the patterns of the settings are matched with.
    pub module: &'a str,
    /// `[rank, inputs]`
    pub down: Named<'a>,
    /// `[outputs, rank]`
    pub up: Named<'a>,
    pub rank: usize,
}

impl Pair<'_> {
    /// `shape` is that of the layer which it changes.
    pub fn check_shape(&self, [outputs, inputs]: [usize; 2]) -> Result<()> {
        let rank = self.rank;
        for (tensor, needed) in [(self.down, [rank, inputs]), (self.up, [outputs, rank])] {
            ensure!(
                tensor.matrix_shape() == Some(needed),
                "tensor {} has shape {:?}, but this model needs {needed:?}; was the adapter trained on another base?",
                tensor.name,
                tensor.stored.shape
            );
        }
        Ok(())
    }
}

pub struct AdapterTensors<'a> {
    /// They are listed by their layers' canonical names, each with a dot at its end.
    pub pairs: BTreeMap<String, Pair<'a>>,
    /// Whole tables of the base, with their canonical names.
    pub tables: Vec<(String, Named<'a>)>,
}

/// Says what a tensor is, if it is not one of a pair.
fn kind_of(name: &str) -> &'static str {
    if name.contains("lora_magnitude_vector") {
        "DoRA"
    } else if name.contains("lora_embedding_") {
        "LoRA on an embedding table"
    } else if name.ends_with(".bias") {
        "trained biases"
    } else {
        "tensors other than lora_A and lora_B, such as those of modules_to_save"
    }
}

impl<'a> AdapterTensors<'a> {
    pub fn sort(files: &'a TensorFiles, names: &TensorNames) -> Result<Self> {
        let named = |name: &'a str| files.get(name).map(|stored| Named { name, stored });
        let partner = |tensor: Named<'_>, own_end: &str, other_end: &str| {
            let stem = tensor.name.strip_suffix(own_end).unwrap_or(tensor.name);
            let wanted = format!("{stem}{other_end}");
            let found = files.entry(&wanted);
            let (name, stored) = found.with_context(|| format!("it has no tensor {wanted}"))?;
            anyhow::Ok(Named { name, stored })
        };
        let mut sorted = Self {
            pairs: BTreeMap::new(),
            tables: Vec::new(),
        };
        for tensor in files.names().filter_map(named) {
            let name = tensor.name.strip_prefix(WRAPPERS).unwrap_or(tensor.name);
            if let Some(module) = name.strip_suffix(DOWN) {
                let layer = names.canonical(&format!("{module}."));
                sorted.add_pair(layer, module, tensor, partner(tensor, DOWN, UP)?)?;
            } else if name.ends_with(UP) {
                partner(tensor, UP, DOWN)?;
            } else {
                let canonical = names.canonical(&name.replace(".base_layer.", "."));
                ensure!(
                    TABLES.contains(&canonical.as_str()),
                    "it has the tensor {}, but tapetum does not implement {}; {ADVICE}",
                    tensor.name,
                    kind_of(name)
                );
                sorted.tables.push((canonical, tensor));
            }
        }
        Ok(sorted)
    }

    fn add_pair(
        &mut self,
        layer: String,
        module: &'a str,
        down: Named<'a>,
        up: Named<'a>,
    ) -> Result<()> {
        let Some([rank @ (1..), _]) = down.matrix_shape() else {
            bail!(
                "tensor {} has shape {:?}, which is no matrix",
                down.name,
                down.stored.shape
            );
        };
        let pair = Pair {
            module,
            down,
            up,
            rank,
        };
        match self.pairs.insert(layer, pair) {
            Some(other) => bail!("{module} and {} are names of one layer", other.module),
            None => Ok(()),
        }
    }
}
