//! Fits adapters to a model's layers: checks them, sizes them, and cuts each rank's terms from their tensors.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tapetum_kernels::{Backend, DType, LayerTerms, LowRank, Tensor};

use super::config::{ADVICE, AdapterConfig};
use super::files::AdapterFiles;
use super::frozen;
use super::loaded::Adapter;
use super::tensors::{AdapterTensors, Pair};
use crate::checkpoint::{Origin, Site, TensorFiles, TensorNames};

pub struct RankSites {
    pub backend: Arc<dyn Backend>,
    pub sites: Vec<Site>,
    /// The decoder's sites come first, and are this many. The rest are the vision encoder's.
    pub in_decoder: usize,
}

fn origins(sites: &[Site]) -> impl Iterator<Item = &Origin> {
    sites.iter().flat_map(|site| &site.origins)
}

/// Returns the term of the outputs that come from `origin`, with all its factors folded into `up`.
fn cut_term(pair: &Pair<'_>, scale: f32, origin: &Origin, first_output: usize) -> Result<LowRank> {
    let [_, inputs] = origin.shape;
    let mut down = Vec::new();
    for row in pair.down.values()?.chunks(inputs) {
        down.extend(origin.columns.iter().map(|column| row[column]));
    }
    let stored_up = pair.up.values()?;
    let mut up = Vec::new();
    for (index, row) in origin.rows.iter().enumerate() {
        let factor = scale * origin.scales.as_ref().map_or(1.0, |scales| scales[index]);
        let weights = &stored_up[row * pair.rank..][..pair.rank];
        up.extend(weights.iter().map(|weight| weight * factor));
    }
    Ok(LowRank {
        down: Tensor::from_f32(DType::F32, &down, origin.columns.count()),
        up: Tensor::from_f32(DType::F32, &up, pair.rank),
        first_output,
    })
}

impl RankSites {
    /// `rank_of` gives the rank of the adapter's term for some outputs, if it has one.
    fn bytes(&self, rank_of: impl Fn(&Origin) -> Option<usize>) -> usize {
        let dtype = self.backend.dtype();
        let bytes = |origin: &Origin| {
            let inputs = origin.columns.count();
            let outputs = origin.rows.count();
            Some(LowRank::packed_bytes(
                dtype,
                rank_of(origin)?,
                inputs,
                outputs,
            ))
        };
        origins(&self.sites).filter_map(bytes).sum()
    }

    fn cut(&self, tensors: &AdapterTensors<'_>, config: &AdapterConfig) -> Result<Vec<LayerTerms>> {
        let mut layers = Vec::new();
        for site in &self.sites {
            let mut terms = Vec::new();
            let mut first_output = 0;
            for origin in &site.origins {
                if let Some(pair) = tensors.pairs.get(&origin.layer) {
                    let scale = config.scale(pair.module, pair.rank)?;
                    terms.push(cut_term(pair, scale, origin, first_output)?);
                }
                first_output += origin.rows.count();
            }
            layers.push(LayerTerms {
                terms,
                gates: site.gates,
            });
        }
        Ok(layers)
    }
}

/// What an adapter takes, which is known from the shapes of its tensors.
pub struct AdapterNeeds {
    /// There is one size for each of the device's ranks.
    pub bytes: Vec<usize>,
    /// The highest rank among its pairs of matrices.
    pub lora_rank: usize,
}

/// All of a model's layers that an adapter may change.
pub struct AdaptableLayers {
    pub(crate) names: TensorNames,
    pub(crate) ranks: Vec<RankSites>,
}

impl AdaptableLayers {
    /// Returns the bytes, on each of the device's ranks, of an adapter that has `lora_rank` in every layer.
    pub fn most_bytes(&self, lora_rank: usize) -> Vec<usize> {
        let of_rank = |rank: &RankSites| rank.bytes(|_| Some(lora_rank));
        self.ranks.iter().map(of_rank).collect()
    }

    /// The names of the vision encoder's layers.
    pub(crate) fn picture_layers(&self) -> impl Iterator<Item = &str> {
        let first = &self.ranks[0];
        origins(&first.sites[first.in_decoder..]).map(|origin| origin.layer.as_str())
    }

    /// Checks every name and shape without reading a weight.
    pub fn measure(&self, adapter: &AdapterFiles) -> Result<AdapterNeeds> {
        let files = adapter.tensors().with_context(|| adapter.cannot_use())?;
        let tensors = self.fit(&files, &adapter.config);
        let pairs = tensors.with_context(|| adapter.cannot_use())?.pairs;
        let rank_of = |origin: &Origin| pairs.get(&origin.layer).map(|pair| pair.rank);
        Ok(AdapterNeeds {
            bytes: self.ranks.iter().map(|rank| rank.bytes(rank_of)).collect(),
            lora_rank: pairs.values().map(|pair| pair.rank).max().unwrap_or(0),
        })
    }

    /// `open_base` is called only for an adapter that has copies of the base's tables.
    pub(crate) fn load(
        &self,
        adapter: &Arc<AdapterFiles>,
        open_base: impl FnOnce() -> Result<TensorFiles>,
    ) -> Result<Adapter> {
        let files = adapter.tensors()?;
        let tensors = self.fit(&files, &adapter.config)?;
        if !tensors.tables.is_empty() {
            frozen::check_unchanged(&tensors.tables, &open_base()?, &self.names)?;
        }
        let mut packed = Vec::new();
        for rank in &self.ranks {
            let layers = rank.cut(&tensors, &adapter.config)?;
            packed.push(Arc::new(rank.backend.pack_adapter(&layers)?));
        }
        let changes_pictures = self
            .picture_layers()
            .any(|layer| tensors.pairs.contains_key(layer));
        Ok(Adapter::new(Arc::clone(adapter), changes_pictures, packed))
    }

    /// Returns the tensors, once each pair is known to have a layer of its shape.
    fn fit<'a>(
        &self,
        files: &'a TensorFiles,
        config: &AdapterConfig,
    ) -> Result<AdapterTensors<'a>> {
        let all_origins = self.ranks.iter().flat_map(|rank| origins(&rank.sites));
        let shapes: HashMap<&str, [usize; 2]> = all_origins
            .map(|origin| (origin.layer.as_str(), origin.shape))
            .collect();
        let mut tensors = AdapterTensors::sort(files, &self.names)?;
        // A checkpoint may have layers that change no answer, such as a tower's last, and `all-linear` takes them too.
        tensors.pairs.retain(|layer, _| {
            shapes.contains_key(layer.as_str()) || !self.names.ignores(&format!("{layer}weight"))
        });
        for (layer, pair) in &tensors.pairs {
            let name = pair.down.name;
            match shapes.get(layer.as_str()) {
                Some(&shape) => pair.check_shape(shape)?,
                None if layer.contains("expert") => bail!(
                    "it has the tensor {name}, but tapetum does not implement LoRA on experts; {ADVICE}"
                ),
                None => bail!(
                    "it has the tensor {name}, but this model has no such layer that takes an adapter; \
                     was it trained on another base?"
                ),
            }
            config.scale(pair.module, pair.rank)?;
        }
        ensure!(
            !tensors.pairs.is_empty(),
            "it changes none of the layers that this model runs"
        );
        Ok(tensors)
    }
}
