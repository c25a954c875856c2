//! A model's adapters: those that are loaded with it, and the room for those that come later.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tapetum_models::{AdaptableLayers, Adapter, AdapterFiles, Footprint, ModelSpec, load_adapter};

/// By default there is room for this many later adapters, each of this rank in every layer.
const DEFAULT_COUNT: usize = 4;
const DEFAULT_RANK: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct AdapterOptions {
    /// Whether memory is set aside for adapters that are loaded while the model runs.
    pub takes_later_ones: bool,
    /// How many of those the memory holds at once.
    pub count: Option<usize>,
    /// It sizes that memory too. If it is given, any adapter of a higher rank is refused.
    pub rank: Option<usize>,
}

impl AdapterOptions {
    /// Returns the bytes that are set aside for later adapters, on each of the device's ranks.
    fn room(self, layers: &AdaptableLayers) -> Vec<usize> {
        let count = if self.takes_later_ones {
            self.count.unwrap_or(DEFAULT_COUNT)
        } else {
            0
        };
        let of_one = layers.most_bytes(self.rank.unwrap_or(DEFAULT_RANK));
        of_one.iter().map(|bytes| bytes * count).collect()
    }

    /// Checks an adapter, and returns its bytes on each of the device's ranks.
    fn measure(self, layers: &AdaptableLayers, files: &AdapterFiles) -> Result<Vec<usize>> {
        let needs = layers.measure(files)?;
        ensure!(
            needs.lora_rank <= self.rank.unwrap_or(usize::MAX),
            "the adapter {} has rank {}, which is above --max-lora-rank",
            files.checkpoint.name(),
            needs.lora_rank
        );
        Ok(needs.bytes)
    }
}

pub struct Adapters {
    spec: Arc<ModelSpec>,
    layers: AdaptableLayers,
    options: AdapterOptions,
    /// The bytes for later adapters, on all the ranks together.
    room: usize,
    listed: Vec<Arc<Adapter>>,
}

impl Adapters {
    /// Checks the model's own adapters against the `layers` of a dry run, and adds the memory of all
    /// adapters to each rank's footprint.
    pub(crate) fn plan(
        spec: &ModelSpec,
        layers: &AdaptableLayers,
        options: AdapterOptions,
        footprints: &mut [Footprint],
    ) -> Result<()> {
        let mut add = |sizes: Vec<usize>| {
            for (footprint, bytes) in footprints.iter_mut().zip(sizes) {
                footprint.adapters += bytes;
            }
        };
        add(options.room(layers));
        for files in &spec.adapters {
            add(options.measure(layers, files)?);
        }
        Ok(())
    }

    /// Loads the model's own adapters, for the `layers` that have its weights.
    pub(crate) fn load_listed(
        spec: &Arc<ModelSpec>,
        layers: AdaptableLayers,
        options: AdapterOptions,
    ) -> Result<Self> {
        let mut adapters = Self {
            spec: Arc::clone(spec),
            room: options.room(&layers).iter().sum(),
            layers,
            options,
            listed: Vec::new(),
        };
        for files in &spec.adapters {
            let adapter = adapters.load(files)?;
            adapters.listed.push(adapter);
        }
        Ok(adapters)
    }

    /// Those that were loaded with the model.
    pub fn listed(&self) -> &[Arc<Adapter>] {
        &self.listed
    }

    /// The bytes that later adapters may take together. It is 0 if the model takes none.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Checks an adapter, and returns how much of the room it would take. It downloads the weights
    /// if need be.
    pub fn measure(&self, files: &AdapterFiles) -> Result<usize> {
        Ok(self.options.measure(&self.layers, files)?.iter().sum())
    }

    /// Requests go on meanwhile. The caller keeps the later adapters that it holds within the room.
    pub fn load(&self, files: &Arc<AdapterFiles>) -> Result<Arc<Adapter>> {
        let adapter = load_adapter(&self.spec, &self.layers, files)?;
        tracing::info!("loaded the adapter {}", files.checkpoint.name());
        Ok(Arc::new(adapter))
    }
}
