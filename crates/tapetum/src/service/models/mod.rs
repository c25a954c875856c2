//! The models that are served, by their names. Each is loaded on first use.

mod later_adapters;
mod loader;
mod profile;
mod served;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::ensure;
use tapetum_engine::EngineOptions;
use tapetum_kernels::Device;
use tokio::sync::watch;

pub use self::later_adapters::AdapterRequest;
use self::later_adapters::LaterAdapters;
use self::loader::{Loader, ReadSpec};
pub use self::profile::Profile;
pub use self::served::{AdapterConfig, ModelConfig, Served};
use super::error::{Error, Kind, Result};
use super::runtime::load_apart;

/// The error for each name whose model is known, but is not served.
pub type Refusals = HashMap<String, Error>;

/// It holds `None` until the load has ended.
type Outcome = Option<Result<Arc<Served>>>;

/// The loads that tasks are waiting for, by the index of their model.
#[derive(Default)]
struct PendingLoads(Mutex<HashMap<usize, watch::Sender<Outcome>>>);

impl PendingLoads {
    fn lock(&self) -> MutexGuard<'_, HashMap<usize, watch::Sender<Outcome>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A later task then begins a load of its own.
    fn remove(&self, load: &watch::Sender<Outcome>) {
        self.lock().retain(|_, pending| !pending.same_channel(load));
    }

    /// Whether any task still waits for the load. Once none does, none can join it.
    fn is_awaited(&self, load: &watch::Sender<Outcome>) -> bool {
        let mut loads = self.lock();
        let is_abandoned = load.is_closed();
        if is_abandoned {
            loads.retain(|_, pending| !pending.same_channel(load));
        }
        !is_abandoned
    }
}

pub struct Models {
    loader: Arc<Loader>,
    pending: Arc<PendingLoads>,
    refusals: Refusals,
    /// They belong to the first model.
    later_adapters: LaterAdapters,
}

impl Models {
    pub fn new(
        configs: Vec<ModelConfig>,
        device: Device,
        options: EngineOptions,
        read_spec: Box<ReadSpec>,
    ) -> anyhow::Result<Self> {
        let mut seen = HashSet::new();
        for name in configs.iter().flat_map(ModelConfig::all_names) {
            ensure!(seen.insert(name), "two models are named {name:?}");
        }
        Ok(Self {
            loader: Arc::new(Loader::new(configs, device, options, read_spec)),
            pending: Arc::default(),
            refusals: Refusals::new(),
            later_adapters: LaterAdapters::default(),
        })
    }

    pub fn refusing(self, refusals: Refusals) -> Self {
        Self { refusals, ..self }
    }

    pub fn configs(&self) -> &[Arc<ModelConfig>] {
        &self.loader.configs
    }

    pub fn options(&self) -> &EngineOptions {
        &self.loader.options
    }

    pub fn is_on_gpu(&self) -> bool {
        self.loader.device.is_gpu()
    }

    pub fn loaded(&self) -> Vec<Arc<Served>> {
        self.loader.loaded().clone()
    }

    /// The names that requests may use, as a list in a sentence.
    pub fn names(&self) -> String {
        self.configs()
            .iter()
            .flat_map(|config| config.all_names())
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn has_adapter(&self, name: &str) -> bool {
        let mut adapters = self.configs().iter().flat_map(|config| &config.adapters);
        adapters.any(|adapter| adapter.name == name)
    }

    /// Whether a request has nothing to choose from: there is one model, and it has no adapter.
    pub fn has_no_choice(&self) -> bool {
        matches!(self.configs(), [only] if only.adapters.is_empty())
    }

    /// Whether the name is that of a model which is disabled, or whose file is bad.
    pub fn refuses(&self, name: &str) -> bool {
        self.refusals.contains_key(name)
    }

    fn index_of(&self, name: Option<&str>) -> Result<usize> {
        let Some(name) = name else {
            return Ok(0);
        };
        let has_name = |config: &Arc<ModelConfig>| config.all_names().any(|known| known == name);
        if let Some(index) = self.configs().iter().position(has_name) {
            return Ok(index);
        }
        Err(self.refusals.get(name).cloned().unwrap_or_else(|| {
            let message = format!("no model has that name; there are: {}", self.names());
            Error::new(Kind::NotFound, message)
        }))
    }

    /// The model of that name, or with no name the first, whether or not it is loaded.
    pub fn config(&self, name: Option<&str>) -> Result<&ModelConfig> {
        Ok(&self.configs()[self.index_of(name)?])
    }

    /// Whether a request may name it.
    pub fn has(&self, name: &str) -> bool {
        self.index_of(Some(name)).is_ok()
    }

    /// What the model of that name is. If it is not loaded, only its small files are read.
    pub async fn profile(&self, name: Option<&str>) -> Result<&Profile> {
        let index = self.index_of(name)?;
        let config = &self.configs()[index];
        let loader = Arc::clone(&self.loader);
        let read = async || {
            let profile = load_apart(move || loader.profile(index)).await?;
            profile.map_err(|error| {
                let message = format!("{} could not be read: {error:#}", config.names[0]);
                Error::new(Kind::Unavailable, message)
            })
        };
        config.profile.get_or_try_init(read).await
    }

    /// Blocks while the model loads, and gives the whole error.
    pub fn load(&self, index: usize) -> anyhow::Result<Arc<Served>> {
        self.loader.load(index, &|| true)
    }

    /// The model or the adapter of that name, or with no name the first model. Blocks while it loads.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Served>> {
        let index = self.index_of(name)?;
        let served = match self.loader.peek(index) {
            Some(served) => served,
            None => load_for_request(&self.loader, index, &|| true)?,
        };
        Ok(served.named(name))
    }

    /// The first model with an adapter that a request brings. Blocks while that loads or waits for room.
    pub fn with_adapter(&self, request: &AdapterRequest) -> Result<Arc<Served>> {
        self.later_adapters.get(&*self.get(None)?, request)
    }

    /// Like [`Models::get`], but all the tasks that wait for a model share one thread, and the outcome of one load. They
    /// also wait while their model is making room for another.
    pub async fn wait_for(&self, name: Option<&str>) -> Result<Arc<Served>> {
        let index = self.index_of(name)?;
        if let Some(served) = self.loader.find(index) {
            return Ok(served.named(name));
        }
        let mut load = self.join_load(index);
        let outcome = load.wait_for(Option::is_some).await;
        let outcome = outcome.ok().and_then(|outcome| outcome.clone());
        let stopping = || Error::new(Kind::Unavailable, "the server is stopping");
        Ok(outcome.ok_or_else(stopping)??.named(name))
    }

    /// Begins the load unless it is under way.
    fn join_load(&self, index: usize) -> watch::Receiver<Outcome> {
        let mut loads = self.pending.lock();
        if let Some(load) = loads.get(&index) {
            return load.subscribe();
        }
        let (load, receiver) = watch::channel(None);
        loads.insert(index, load.clone());
        let loader = Arc::clone(&self.loader);
        tokio::spawn(run_load(loader, index, Arc::clone(&self.pending), load));
        receiver
    }
}

async fn run_load(
    loader: Arc<Loader>,
    index: usize,
    pending: Arc<PendingLoads>,
    load: watch::Sender<Outcome>,
) {
    let is_awaited = {
        let pending = Arc::clone(&pending);
        let load = load.clone();
        move || pending.is_awaited(&load)
    };
    let work = move || load_for_request(&loader, index, &is_awaited);
    let outcome = load_apart(work).await.flatten();
    pending.remove(&load);
    load.send_replace(Some(outcome));
}

fn load_for_request(
    loader: &Loader,
    index: usize,
    is_awaited: &dyn Fn() -> bool,
) -> Result<Arc<Served>> {
    loader.load(index, is_awaited).map_err(|error| {
        let name = &loader.configs[index].names[0];
        let message = format!("{name} could not be loaded: {error:#}");
        tracing::error!("{message}");
        Error::new(Kind::Unavailable, message)
    })
}
